"""Hold the estimate against times measured on GPUs. It needs no GPU itself.

    python benchmarks/estimate.py eager KERNELBENCH [TIMES.jsonl] [--keep FOLDER]
    python benchmarks/estimate.py compile KERNELBENCH [TIMES.jsonl] [--keep FOLDER]
    python benchmarks/estimate.py tritonbench TRITONBENCH
    python benchmarks/estimate.py liger LIGER_CLONE
    python benchmarks/estimate.py schedules SWEEP.py SWEEP.jsonl

`eager` and `compile` use every table that the checkout has for a known card, or a recording of an H200. The modules
in published/ say which times are taken from each source. Liger's are held out, so their errors are never listed one by
one. `schedules` takes a script whose `WORK` lists generators of (label, call), each after one reference value, and the
times that it wrote, a line for each call.
"""

import argparse
import json
import math
import runpy
import statistics
from collections import Counter, defaultdict
from pathlib import Path

from published import kernelbench, liger, tritonbench
from rich.progress import track
from scipy.stats import spearmanr
from torch._subclasses.fake_tensor import FakeTensorMode

from kernelpro.hardware import load_target
from kernelpro.intercept.fake_gpu import fake_cuda_tensors
from kernelpro.profilers.estimate.dry_run import dry_run


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def summary(name, ratios):
    errors = [abs(math.log(ratio)) for ratio in ratios]
    within = [f"{sum(error <= math.log(factor) for error in errors) / len(errors):.0%}" for factor in (2, 1.5, 1.25)]
    bias = statistics.geometric_mean(ratios)
    return f"| {name} | {len(ratios)} | {' | '.join(within)} | {math.exp(statistics.median(errors)):.2f} | {bias:.2f} |"


def print_summaries(groups):
    print("| | Count | Within 2x | 1.5x | 1.25x | Median error | Estimate / time |\n" + "|---" * 7 + "|")
    for name, ratios in groups.items():
        print(summary(name, ratios))
    print(summary("all", [ratio for ratios in groups.values() for ratio in ratios]))


def score(cases, listed):
    """Each case is printed as it is done, since a whole source takes minutes."""
    groups, cards, missing = defaultdict(list), defaultdict(list), Counter()
    for case in cases:
        card = case.group.partition(", level")[0]
        if isinstance(case.estimated, str):
            missing[card] += 1
            print(f"{case.group}: {case.name}: no estimate: {case.estimated}", flush=True)
            continue
        groups[case.group].append(ratio := case.estimated / case.measured_ms)
        cards[card].append(ratio)
        if listed:
            print(f"{case.group}: {case.name}: {ratio:.3f} of {case.measured_ms:.4g} ms", flush=True)
    print_summaries(dict(sorted(groups.items())))
    if len(cards) < len(groups):
        print(*(summary(card, ratios) for card, ratios in cards.items()), sep="\n")
    print("With no estimate:", dict(missing) or "none")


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
    parser.add_argument("against", choices=["eager", "compile", "tritonbench", "liger", "schedules"])
    parser.add_argument("source", type=Path, help="a checkout, or the sweep's script")
    parser.add_argument("times", type=Path, nargs="?", help="times recorded on an H200")
    parser.add_argument("--only", default="", help="a regular expression for the names to take")
    parser.add_argument("--keep", type=Path, help="a folder for KernelBench's dry runs, to cost them again later")
    arguments = parser.parse_args()
    source, times, only = arguments.source, arguments.times, arguments.only
    if arguments.against in ("eager", "compile"):
        score(kernelbench.cases(arguments.against, source, only, arguments.keep, times), listed=True)
    elif arguments.against == "tritonbench":
        score(tritonbench.cases(source, only), listed=True)
    elif arguments.against == "liger":
        score(liger.cases(source, only), listed=False)
    elif times:
        schedules(source, times, load_target("h200"))
    else:
        parser.error("schedules needs the sweep's times")
