"""Write some of KernelBench's problems at small sizes, for a rehearsal on the stand-in card.

python benchmarks/shrink_problems.py KERNELBENCH OUT ID...
"""

import sys
from pathlib import Path

from kernelpro.kernelbench.problems import find_ops
from kernelpro.problem import load_problem, reduced_problems

if __name__ == "__main__":
    checkout, out, *ids = sys.argv[1:]
    for op, path in find_ops(Path(checkout), ["1", "2"], ids).items():
        if not (small := Path(out, f"level{op.level}", path.name)).exists():
            small.parent.mkdir(parents=True, exist_ok=True)
            small.write_text(reduced_problems(load_problem(path))[0].source)
