"""One CSV row for each problem of some batches, to be kept beside this file.

python benchmarks/kernelbench_table.py BATCH_FOLDER... > benchmarks/results/NAME.csv
"""

import csv
import json
import sys
from pathlib import Path


def row(problem):
    """A problem that ended in an error has no machine and no figures."""
    machine, baselines = problem["machine"], problem["baselines_ms"]
    figures = {key: problem[key] for key in ("time_ms", "floor_ms", "protocol_speedup")}
    figures |= {f"{name}_ms": baselines.get(name) for name in ("eager_default", "eager", "compile")}
    return {
        **{key: problem[key] for key in ("level", "problem", "status", "verified_on", "timing", "generated_kernels")},
        **{key: figure and round(figure, 4) for key, figure in figures.items()},
        "is_constant": "yes" * any(finding["rule"] == "constant-output" for finding in problem["findings"]),
        "candidates": problem["candidates"],
        "launches": sum(step["launches"] for step in problem["steps"]),
        "moved_mb": round(sum(step["bytes_moved"] for step in problem["steps"]) / 1e6),
        "generated_share": round(problem["largest_generated_share"] or 0, 2),
        "library_calls": " ".join(problem["library_calls"]),
        "peak_host_gb": round((problem["peak_host_bytes"] or 0) / 1e9, 2),
        "gpu": machine["gpu"],
        "versions": " ".join(f"{name}={at}" for name, at in machine["versions"].items() if name in ("torch", "triton")),
    }


def main():
    summaries = (json.loads(Path(folder, "summary.json").read_text()) for folder in sys.argv[1:])
    rows = [row(problem) for summary in summaries for problem in summary["problems"]]
    writer = csv.DictWriter(sys.stdout, rows[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)


if __name__ == "__main__":
    main()
