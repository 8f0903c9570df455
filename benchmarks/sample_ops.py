"""Speed on the sample ops: each beside eager and torch.compile, and each streaming kernel beside a plain copy.

python benchmarks/sample_ops.py [FOLDER] [--budget N] [--out DIR]
"""

import argparse
import statistics
from pathlib import Path

import torch

from kernelpro import Limits, Settings, optimize_file
from kernelpro.hardware import default_target
from kernelpro.profilers.ceilings import with_measured_ceilings

SAMPLES = Path(__file__).parent.parent / "tests" / "fixtures" / "ops"
STREAMING_BYTES = 100e6


def row(result, copy_tbps):
    """A step's bytes count a long row once for each time that it is read."""
    streaming = [x for x in result.steps if x.generated and x.time_ms and not x.flops]
    streaming = [x for x in streaming if x.bytes_moved >= STREAMING_BYTES]
    shares = [f"{x.bytes_moved / (x.time_ms - x.idle_ms) / 1e9 / copy_tbps:.0%}" for x in streaming]
    gains = [f"{gain:.2f}x" if (gain := result.speedup.get(name)) else "-" for name in ("eager", "compile")]
    time = f"{result.time_ms:.3f}" if result.time_ms else "-"
    return f"| {result.problem} | {result.status} | {time} | {' | '.join(gains)} | {', '.join(shares) or '-'} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=SAMPLES)
    parser.add_argument("--budget", type=int, default=30)
    parser.add_argument("--out", type=Path, default=Path("runs/sample-ops"))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("not measured: this benchmark needs a GPU")
    copy_tbps = with_measured_ceilings(default_target()).copy_tbps
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, copy {copy_tbps:.2f} TB/s\n")
    print("| Op | Status | ms | Over eager | Over `torch.compile` | Share of copy bandwidth |\n" + "|---" * 6 + "|")
    gains = []
    for op in sorted(arguments.folder.glob("[!_]*.py")):
        result, _ = optimize_file(
            op, Settings(knowledge="off"), Limits(budget=arguments.budget), arguments.out / op.stem
        )
        print(row(result, copy_tbps), flush=True)
        gains.append(result.speedup.get("compile"))
    if not (timed := list(filter(None, gains))):
        raise SystemExit("No op has a time beside torch.compile's.")
    print(f"\nGeomean over torch.compile: {statistics.geometric_mean(timed):.2f}x, on {len(timed)} of {len(gains)} ops")


if __name__ == "__main__":
    main()
