"""Write each op's first plan and estimate its time, to show what a change to the compiler does. It needs no GPU.

python benchmarks/first_plans.py before/ OP.py ...                     # before the change
python benchmarks/first_plans.py after/ OP.py ... --against before/    # after it; fails if an estimate is 3% worse
"""

import argparse
import json
import tempfile
from contextlib import chdir
from pathlib import Path
from statistics import geometric_mean

from kernelpro.compiler import Compiler
from kernelpro.hardware import load_target
from kernelpro.problem import load_problem
from kernelpro.problem.blame import first_line
from kernelpro.records import Terms
from kernelpro.sandbox.verify.model_runner import Setup
from kernelpro.sandbox.workers.full_size import DryRunWorker

WORSE = 1.03


def first_plan(path, target, backward, kernel_file):
    """The estimated milliseconds, or why there are none."""
    problem = load_problem(path, backward=backward)
    if not (candidate := Compiler(problem, (problem,), target, Terms()).first()):
        return "no kernel"
    kernel_file.write_text(candidate.source)
    setup = Setup([problem], problem, "cpu", target, Terms(), Path.cwd())
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        return sum(step.time_ms for step in DryRunWorker(setup).candidate(candidate.source).steps)


def compare(times, earlier):
    """Prints what changed. Returns how many ops are worse."""
    ratios, worse = [], 0
    for name in sorted(times.keys() & earlier.keys()):
        now, before = times[name], earlier[name]
        if isinstance(now, float) and isinstance(before, float):
            ratios.append(now / before)
            worse += now / before > WORSE
            if abs(now / before - 1) > 0.005:
                print(f"{name}: {before:.4f} ms -> {now:.4f} ms, {now / before - 1:+.1%}")
        elif now != before:
            worse += isinstance(before, float)
            print(f"{name}: {before} -> {now}")
    spread = f"from {min(ratios):.3f} to {max(ratios):.3f}"
    print(f"{len(ratios)} estimates: after / before is {geometric_mean(ratios):.3f} (geomean), {spread}")
    return worse


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a folder for the kernel files and estimates.json")
    parser.add_argument("ops", nargs="+", type=Path)
    parser.add_argument("--against", type=Path, help="the folder of an earlier run")
    parser.add_argument("--target", default="h100")
    parser.add_argument("--backward", action="store_true")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    target, times = load_target(arguments.target), {}
    for path in arguments.ops:
        name = f"{path.parent.name}_{path.stem}"
        try:
            times[name] = first_plan(path, target, arguments.backward, arguments.out.absolute() / f"{name}.py")
        except Exception as error:
            times[name] = f"fails: {first_line(error)}"
        (arguments.out / "estimates.json").write_text(json.dumps(times, indent=1))
    if arguments.against and (worse := compare(times, json.loads((arguments.against / "estimates.json").read_text()))):
        raise SystemExit(f"{worse} are worse")


if __name__ == "__main__":
    main()
