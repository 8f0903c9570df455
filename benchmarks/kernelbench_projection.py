"""Set a table's estimated times against the times that KernelBench's authors measured on an H100. It needs no GPU.

    python benchmarks/kernelbench_projection.py benchmarks/results/coverage_no_gpu.csv KERNELBENCH

Every figure is an estimate. A loss counts as 1.0, and so does a problem that lacks a verified kernel or a baseline.
"""

import argparse
import csv
import json
from pathlib import Path
from statistics import geometric_mean, median

from published.kernelbench import TABLES


def published_ms(checkout, kind):
    levels = json.loads((checkout / "results/timing/H100_Modal" / TABLES[kind]).read_text())
    return {
        (level.removeprefix("level"), name.removesuffix(".py")): times["mean"]
        for level, problems in levels.items()
        for name, times in problems.items()
        if times
    }


def gain(row, baseline_ms):
    return max(1, baseline_ms / float(row["time_ms"])) if row["verified_on"] and row["time_ms"] else 1


def figures(rows, eager, compiled):
    """No time was published with TF32 matmuls, so `strict` is estimated; or it is a published time that is shorter."""
    over_eager, over_strict, over_any = [], [], []
    scored = [row for row in rows if not row["is_constant"]]
    for row in scored:
        key = row["level"], row["problem"]
        strict = min(float(row[name] or 0) for name in ("eager_ms", "compile_ms"))
        over_eager.append(gain(row, eager[key]))
        over_strict.append(gain(row, strict))
        over_any.append(gain(row, min(strict, eager[key], compiled.get(key, strict))))
    timed = [row for row in scored if row["time_ms"]]
    return {
        "Verified": f"{sum(bool(row['verified_on']) for row in rows)} of {len(rows)}",
        "Over published eager": f"{geometric_mean(over_eager):.2f}x",
        "Over `strict`, as the batch estimates it": f"{geometric_mean(over_strict):.2f}x",
        "Over the fastest of those and published `torch.compile`": f"{geometric_mean(over_any):.2f}x",
        "Time over the floor": f"{geometric_mean(float(row['time_ms']) / float(row['floor_ms']) for row in timed):.2f}",
        "Median launches": f"{median(int(row['launches']) for row in timed):g}",
        "Without an estimate of `torch.compile`": str(sum(not row["compile_ms"] for row in timed)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path, help="from kernelbench_table.py")
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--ending", default="", help="take only the problems whose number ends so")
    arguments = parser.parse_args()
    rows = csv.DictReader(arguments.table.read_text().splitlines())
    rows = [row for row in rows if row["problem"].partition("_")[0].endswith(arguments.ending)]
    eager, compiled = (published_ms(arguments.checkout, kind) for kind in TABLES)
    levels = sorted({row["level"] for row in rows})
    columns = [figures([row for row in rows if row["level"] == level], eager, compiled) for level in levels]
    print(f"| Estimated | {' | '.join(f'Level {level}' for level in levels)} |\n{'|---' * (len(levels) + 1)}|")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(column[name] for column in columns)} |")


if __name__ == "__main__":
    main()
