"""Hold the estimate against times measured on GPUs. It needs no GPU itself.

    python benchmarks/estimate.py eager KERNELBENCH [--timings FILE.jsonl --target h200]
    python benchmarks/estimate.py schedules SWEEP.py SWEEP.jsonl

`eager` uses the checkout's published H100 times, or a file with a line for each problem that holds `level`, `problem`
and either `eager_ms` or `eager: {ms}`. `schedules` takes a script whose `WORK` lists generators of (label, call), each
after one reference value, and the times that it wrote, a line for each call.
"""

import argparse
import json
import math
import runpy
import statistics
from collections import defaultdict
from pathlib import Path

from rich.progress import track
from scipy.stats import spearmanr
from torch._subclasses.fake_tensor import FakeTensorMode

from kernelpro.hardware import load_target
from kernelpro.intercept.fake_gpu import fake_cuda_tensors
from kernelpro.problem import load_problem
from kernelpro.profilers.estimate.dry_run import dry_run
from kernelpro.records import InputError

PUBLISHED = "results/timing/H100_Modal/baseline_time_torch.json"


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def eager_times(checkout, timings):
    if timings:
        return {(row["level"], row["problem"]): row.get("eager_ms") or row["eager"]["ms"] for row in lines_of(timings)}
    published = json.loads((checkout / PUBLISHED).read_text())
    return {
        (int(level.removeprefix("level")), name.removesuffix(".py")): times["mean"]
        for level, problems in published.items()
        for name, times in problems.items()
        if times
    }


def summary(name, ratios):
    """A ratio of None is a problem with no estimate, which counts as a miss."""
    errors = [abs(math.log(ratio)) if ratio else math.inf for ratio in ratios]
    within = [f"{sum(error <= math.log(factor) for error in errors) / len(errors):.0%}" for factor in (2, 1.5, 1.25)]
    bias = statistics.geometric_mean(filter(None, ratios))
    return f"| {name} | {len(ratios)} | {' | '.join(within)} | {math.exp(statistics.median(errors)):.2f} | {bias:.2f} |"


def print_summaries(groups):
    print("| | Count | Within 2x | 1.5x | 1.25x | Median error | Estimate / time |\n" + "|---" * 7 + "|")
    for name, ratios in groups.items():
        print(summary(name, ratios))
    print(summary("all", [ratio for ratios in groups.values() for ratio in ratios]))


def eager(checkout, timings, target):
    levels, misses = defaultdict(list), []
    for (level, name), measured_ms in track(eager_times(checkout, timings).items(), transient=True):
        path = next(path for path in checkout.glob(f"**/level{level}/*.py") if path.stem == name)
        try:
            with fake_cuda_tensors():
                instance = load_problem(path).unallocated("cuda")
            with instance.fake_mode:
                steps = dry_run(lambda instance=instance: instance.model(*instance.inputs), target)
            ratio = sum(step.time_ms for step in steps) / measured_ms
        except InputError as error:
            print(error)
            ratio = None
        levels[f"level {level}"].append(ratio)
        if ratio and not 0.5 <= ratio <= 2:
            misses.append(f"level {level} {name}: {ratio:.2f} of {measured_ms} ms")
    print_summaries(levels)
    print("", *misses, sep="\n")


def schedules(script, timings, target):
    rows, families, sizes = iter(lines_of(timings)), defaultdict(list), defaultdict(list)
    with fake_cuda_tensors(), FakeTensorMode(allow_non_fake_inputs=True):
        for family, *shape in track(runpy.run_path(str(script))["WORK"], transient=True):
            for (label, call), row in zip(after_reference(family(*shape)), rows, strict=False):
                if "ms" not in row:  # the card refused it
                    continue
                steps = dry_run(call, target, "tf32" if label["variant"] == "torch_tf32" else "match")
                estimated_ms = sum(step.time_ms for step in steps)
                generated = any(step.generated for step in steps)
                families[family.__name__ if generated else "PyTorch"].append(estimated_ms / row["ms"])
                if generated:  # schedules compete only with others of the same precision and layout
                    kind = label.get("MODE") or (label["variant"] if "NHWC" in label else "")
                    sizes[family.__name__, tuple(shape), kind].append((estimated_ms, row["ms"]))
    print_summaries(families)
    regrets = [min(pairs, key=lambda pair: pair[0])[1] / min(ms for _, ms in pairs) for pairs in sizes.values()]
    ranks = [spearmanr(pairs).statistic for pairs in sizes.values()]
    print(f"\nOver {len(sizes)} sets of schedules, median rank correlation {statistics.median(ranks):.2f}.")
    print(f"The pick is {statistics.geometric_mean(regrets) - 1:.1%} behind the best; at most {max(regrets) - 1:.0%}.")


def after_reference(jobs):
    next(jobs)  # the reference value
    return jobs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("against", choices=["eager", "schedules"])
    parser.add_argument("source", type=Path, help="a KernelBench checkout, or the sweep's script")
    parser.add_argument("times", type=Path, nargs="?", help="the sweep's times")
    parser.add_argument("--timings", type=Path, help="eager times in place of the published ones")
    parser.add_argument("--target", help="default: h100 for eager, h200 for schedules")
    arguments = parser.parse_args()
    if arguments.against == "eager":
        eager(arguments.source, arguments.timings, load_target(arguments.target or "h100"))
    elif arguments.times:
        schedules(arguments.source, arguments.times, load_target(arguments.target or "h200"))
    else:
        parser.error("schedules needs the sweep's times")
