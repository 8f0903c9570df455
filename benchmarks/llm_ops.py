"""The ops that large language models spend their time in, generated from plain PyTorch.

    python benchmarks/llm_ops.py [NAME ...] [--budget N] [--out DIR]

With no GPU, times are estimated for an H100, and Inductor's figures stand beside ours. With a GPU, each op
is timed beside its peers. Each part of each op runs in a process of its own, under a time limit. With --out, the same
command goes on where it was stopped. The exit status is 1 if an op has no verified kernel.
"""

import argparse
import json
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from llm import peers
from llm.timing import OURS, timed_beside

from kernelpro.agents.settings import Limits, Objective, Settings
from kernelpro.api.optimize import optimize_file
from kernelpro.problem import Problem, load_problem
from kernelpro.problem.blame import first_line

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
COMPILE = "torch.compile"
COMPILE_SECONDS = "compile_seconds"  # a file of its own, so that a search which is cut off still has the figure
Figures = dict[str, Any]


@dataclass(frozen=True)
class Op:
    file: str
    small: dict[str, int]  # the sizes of a rehearsal
    others: dict[str, peers.Peer] = field(default_factory=dict)  # beside eager and torch.compile
    backward: bool = False
    sizes: dict[str, int] = field(default_factory=dict)
    objective: Objective = "time"

    def settings(self, small: bool) -> Settings:
        sizes = {name: str(size) for name, size in (self.small if small else self.sizes).items()}
        return Settings(sizes=sizes, knowledge="off", backward=self.backward, objective=self.objective)

    def problem(self, small: bool) -> Problem:
        return load_problem(EXAMPLES / self.file, self.settings(small).sizes, self.backward)


LOSS = {"Liger": peers.liger_cross_entropy, "F.linear_cross_entropy": peers.linear_cross_entropy}
GRAPHS = {"torch.compile with CUDA graphs": peers.compiled_with_graphs}
OPS = {
    "causal_attention": Op(
        "llm/causal_attention.py",
        {"BATCH": 2, "HEADS": 2, "TOKENS": 128, "DIM": 32},
        {"SDPA by cuDNN": peers.cudnn_attention, "FlexAttention": peers.flex_causal},
        backward=True,
    ),
    "linear_cross_entropy_8k": Op(
        "llm/linear_cross_entropy.py",
        {"TOKENS": 32, "HIDDEN": 64, "VOCAB": 512},
        LOSS,
        backward=True,
        objective="memory",
    ),
    "linear_cross_entropy_32k": Op(
        "llm/linear_cross_entropy.py",
        {"TOKENS": 128, "HIDDEN": 64, "VOCAB": 512},
        LOSS,
        True,
        {"TOKENS": 32768},
        "memory",
    ),
    "moe_weight_gradient": Op(
        "moe_weight_gradient.py",
        {"EXPERTS": 4, "ROWS": 96, "IN_FEATURES": 32, "OUT_FEATURES": 64},
        {"_grouped_mm": peers.grouped_weight_gradient},
    ),
    "moe_grouped_mm": Op("llm/moe_grouped_mm.py", {"TOKENS": 32, "HIDDEN": 64, "FFN": 32, "EXPERTS": 8, "TOP": 2}),
    "moe_expert_loop": Op(
        "llm/moe_expert_loop.py",
        {"T": 32, "D": 64, "H": 32, "E": 4, "TOP_K": 2},
        {"_grouped_mm": peers.grouped_experts, "_grouped_mm, compiled": peers.grouped_experts_compiled},
    ),
    "selective_scan": Op("llm/selective_scan.py", {"BATCH": 2, "STEPS": 8, "WIDTH": 32}),
    "paged_decode": Op(
        "llm/paged_decode.py",
        {"BATCH": 2, "HEADS": 4, "KV_HEADS": 2, "DIM": 32, "PAGES_EACH": 8, "POOL": 32},
        {"FlexAttention": peers.flex_paged},
    ),
    "gqa_decode": Op(
        "llm/gqa_decode.py",
        {"BATCH": 2, "HEADS": 4, "KV_HEADS": 2, "LENGTH": 128, "DIM": 32},
        {"SDPA": peers.sdpa_decode, "FlexAttention": peers.flex_decode},
    ),
    "decode_mlp": Op("llm/decode_mlp.py", {"HIDDEN": 64, "FFN": 128}, {"Liger": peers.liger_mlp, **GRAPHS}),
    "int4_matmul": Op("int4_matmul.py", {"IN_FEATURES": 256, "OUT_FEATURES": 64}, GRAPHS),
    "fp8_linear": Op("llm/fp8_linear.py", {"M": 32, "K": 64, "N": 128}),
    "top_k_top_p": Op("llm/top_k_top_p.py", {"BATCH": 4, "VOCAB": 512}, GRAPHS),
}


def search(op: Op, folder: Path, options: argparse.Namespace) -> Figures:
    """The compile time runs from loading the op until its first candidate is written."""
    began, clock = time.monotonic(), folder / COMPILE_SECONDS

    def watch(progress: Any) -> None:
        if progress.stage.startswith("verifying") and not clock.exists():
            clock.write_text(str(time.monotonic() - began))

    limits = Limits(options.budget, options.time_limit / 2, options.jobs)
    result, _ = optimize_file(EXAMPLES / op.file, op.settings(options.small), limits, folder / "run", watch=watch)
    if result.ending == "interrupted":
        raise KeyboardInterrupt
    kept = ("status", "verified_on", "time_ms", "floor_ms", "peak_bytes", "gradient_bytes", "baselines_ms")
    return {name: getattr(result, name) for name in kept} | {
        "launches": sum(step.launches for step in result.steps),
        "bytes": sum(step.bytes_moved for step in result.steps),
        "eager_peak_bytes": result.baseline_peak_bytes.get("eager"),
        "is_guessed": any(finding.rule == "partial-estimate" for finding in result.findings),
    }


def inductor(op: Op, folder: Path, options: argparse.Namespace) -> Figures:
    from kernelpro.hardware import load_target
    from kernelpro.profilers.estimate.call_cost import estimate
    from kernelpro.profilers.estimate.compiled import NotEstimated, record_compiled

    target, precision = load_target("h100"), op.settings(options.small).precision
    try:
        steps = estimate(record_compiled(op.problem(options.small), target, precision), target, precision)
    except NotEstimated as reason:
        return {"failure": str(reason)}
    totals = {"launches": "launches", "bytes": "bytes_moved", "time_ms": "time_ms"}
    return {name: sum(getattr(step, field) for step in steps) for name, field in totals.items()}


def race(op: Op, folder: Path, options: argparse.Namespace) -> Figures:
    run = folder / "run" if (folder / "run/kernel.py").exists() else None
    arms = {"eager": peers.eager, COMPILE: peers.compiled, **op.others}
    times, skipped = timed_beside(op.problem(options.small), run, arms, options.peer_limit)
    return {"ms": times, "skipped": skipped}


PARTS = {part.__name__: part for part in (search, inductor, race)}


def figures_of(name: str, part: str, out: Path, limit_s: float) -> Figures:
    """From a process of its own, unless an earlier command has stored them."""
    path = out / name / f"{part}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".log").open("w") as log:
            command = [sys.executable, *sys.argv, f"--out={out}", "--part", name, part]
            process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            failure = f"its process ended with status {process.wait(limit_s)}"
        except subprocess.TimeoutExpired:
            failure = f"not done in {limit_s:.0f} s"
        finally:
            _stop(process)
        if not path.exists():
            path.write_text(json.dumps({"failure": failure}))
    return json.loads(path.read_text())


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(8)
    except subprocess.TimeoutExpired:
        process.kill()


def number(value: float | None, form: str, unit: float = 1) -> str:
    return "-" if value is None else format(value / unit, form)


def our_cells(ours: Figures) -> list[str]:
    verdict = f"verified ({ours['verified_on']})" if ours.get("verified_on") else ours.get("status", "no result")
    cells = [verdict, number(ours.get("compile_s"), ".0f")]
    if not ours.get("time_ms"):
        return cells + ["-"] * 7
    peaks = (ours["peak_bytes"], ours["eager_peak_bytes"])
    return [
        *cells,
        f"{ours['time_ms']:.4g}{'*' * ours['is_guessed']}",
        f"{ours['floor_ms']:.4g}",
        f"{ours['time_ms'] / ours['floor_ms']:.2f}",
        str(ours["launches"]),
        number(ours["bytes"], ",.0f", 1e6),
        *(number(peak and max(0, peak - ours["gradient_bytes"]), ",.0f", 1e6) for peak in peaks),
    ]


def peer_cells(times: dict[str, float]) -> list[str]:
    fastest = min((name for name in times if name != OURS), key=times.__getitem__, default=None)
    gains = [times[name] / times[OURS] if name in times and OURS in times else None for name in (fastest, COMPILE)]
    shown = [number(times.get(OURS), ".4g"), fastest or "-", number(times.get(fastest or ""), ".4g")]
    return shown + [number(gain, ".2f") for gain in gains]


def print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def table(names: Sequence[str], out: Path, options: argparse.Namespace) -> int:
    on_gpu = torch.cuda.is_available()
    head = ["Op", "Verdict", "Compile s", f"ms ({'measured' if on_gpu else 'estimated'})", "Floor ms", "Over floor"]
    head += ["Launches", "MB moved", "Peak MB", "Eager's peak MB"]
    beside = ["ms beside peers", "Fastest peer", "Its ms", "Speed-up over it", f"Over {COMPILE}"]
    print_row(head := head + (beside if on_gpu else ["Inductor's ms", "Its launches", "Its MB"]))
    print("|---" * len(head) + "|")
    notes, gains, unverified = [], [], 0
    for name in names:
        ours = figures_of(name, "search", out, options.time_limit)
        if (clock := out / name / COMPILE_SECONDS).exists():
            ours["compile_s"] = float(clock.read_text())
        if on_gpu:
            other = figures_of(name, "race", out, options.time_limit)
            cells = peer_cells(times := other.get("ms", {}))
            gains += [times[COMPILE] / times[OURS]] if {COMPILE, OURS} <= set(times) else []
            notes += [f"{name}, {peer}: {why}" for peer, why in other.get("skipped", {}).items()]
        else:
            other = figures_of(name, "inductor", out, options.peer_limit)
            cells = [number(other.get("time_ms"), ".4g"), number(other.get("launches"), ".0f")]
            cells += [number(other.get("bytes"), ",.0f", 1e6)]
        print_row([name, *our_cells(ours), *cells])
        for part, found in {OURS: ours, "the peers" if on_gpu else "Inductor": other}.items():
            notes += [f"{name}, {part}: {found['failure']}"] if "failure" in found else []
        notes += [f"{name}: * some of its loops or branches were guessed"] if ours.get("is_guessed") else []
        unverified += not ours.get("verified_on") or (on_gpu and "failure" in other)
    where = f"Measured on {torch.cuda.get_device_name()}" if on_gpu else "Times and peaks are estimated for an H100"
    print(f"\n{where}, with torch {torch.__version__} and a budget of {options.budget}.")
    print("Peaks leave out the inputs, the weights and their gradients.", *notes, sep="\n")
    if gains:
        print(
            f"Geomean over {COMPILE}: {statistics.geometric_mean(gains):.2f}x, on the {len(gains)} ops where both ran."
        )
    return int(unverified > 0)


def run_part(name: str, part: str, options: argparse.Namespace) -> int:
    folder = options.out / name
    try:
        figures = PARTS[part](OPS[name], folder, options)
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        figures = {"failure": first_line(error)}
    (folder / f"{part}.json").write_text(json.dumps(figures))
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(OPS)}")
    parser.add_argument("--budget", type=int, default=8, help="candidates for each op (default: 8)")
    parser.add_argument("--jobs", type=int, help="candidates in flight (default: one a core, up to four)")
    parser.add_argument("--out", type=Path, help="keep the runs, the logs and the figures in this folder")
    parser.add_argument("--time-limit", type=int, default=1200, help="seconds for each op, of which it searches half")
    parser.add_argument("--peer-limit", type=int, default=120, help="seconds for Inductor, or another peer, to compile")
    parser.add_argument("--small", action="store_true", help="rehearse at small sizes")
    parser.add_argument("--part", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in OPS]:
        parser.error(f"there is no op {unknown[0]}; choose from {', '.join(OPS)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if options.part:
        return run_part(*options.part, options)
    with tempfile.TemporaryDirectory() as scratch:
        return table(options.names or list(OPS), (options.out or Path(scratch)).absolute(), options)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
