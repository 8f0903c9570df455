"""Whether each op's first plan compiles and fits on each target, at full size. It needs no GPU, and times nothing.

python benchmarks/targets.py [OP.py ...] [--targets b200,t4] [--precision match] [--verbose]
"""

import argparse
import tempfile
from contextlib import chdir
from pathlib import Path

import triton

from kernelpro.compiler import Compiler
from kernelpro.hardware import load_target
from kernelpro.problem import load_problem
from kernelpro.problem.blame import first_line
from kernelpro.records import Terms
from kernelpro.sandbox.verify.model_runner import Setup
from kernelpro.sandbox.workers.full_size import DryRunWorker

SAMPLES = Path(__file__).parent.parent / "tests" / "fixtures" / "ops"
TARGETS = "b200,rtx5090,rtx3090,a10g,t4"
HEAVY_SPILL_BYTES = 256  # a thread; a quarter of its register file
REASONS = {"fp8": "fp8 in PyTorch", "triton_mma": "matmuls in the libraries"}


def cell(problem, target, terms, verbose):
    """The text of the table's cell, and whether the plan fits."""
    coder = Compiler(problem, (problem,), target, terms)
    reasons = "".join(f"; {REASONS[feature]}" for feature in coder.lacking)
    if not (seeds := coder.seeds()):
        return f"no kernel{reasons}", True
    setup = Setup([problem], problem, "cpu", target, terms, Path.cwd())
    try:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            steps = DryRunWorker(setup).candidate(seeds[0].source).steps
    except Exception as error:  # exceeding shared or tensor memory raises, as a launch would
        return f"**fails**: {first_line(error)}", False
    binaries = [step.binary for step in steps if step.binary]
    if verbose:
        print(seeds[0].plan, [(x.registers, x.spill_bytes, x.shared_bytes) for x in binaries], sep="\n")
    shared, spilled = (max(getattr(x, name) for x in binaries) for name in ("shared_bytes", "spill_bytes"))
    fits = spilled <= HEAVY_SPILL_BYTES
    spills = f", {'' if fits else '**heavy** '}spills {spilled} B" if spilled else ""
    return f"{len(binaries)}, {-(-shared // 1024)} KiB{spills}{reasons}", fits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", type=Path, default=sorted(SAMPLES.glob("[!_]*.py")))
    parser.add_argument("--targets", default=TARGETS)
    parser.add_argument("--precision", default="match", choices=("match", "tf32", "half"))
    parser.add_argument("--verbose", action="store_true", help="show each plan, and each kernel's resources")
    arguments = parser.parse_args()
    targets = [load_target(name) for name in arguments.targets.split(",")]
    print(
        f"Triton {triton.__version__}. A cell has the number of kernels, and the most shared memory that one takes.\n"
    )
    print(f"| Op | {' | '.join(target.name for target in targets)} |\n" + "|---" * (len(targets) + 1) + "|")
    failures = 0
    for problem in map(load_problem, arguments.ops):
        cells = [cell(problem, target, Terms(arguments.precision), arguments.verbose) for target in targets]
        print(f"| {problem.name} | {' | '.join(text for text, _ in cells)} |", flush=True)
        failures += sum(not fits for _, fits in cells)
    raise SystemExit(f"{failures} do not fit" if failures else 0)


if __name__ == "__main__":
    main()
