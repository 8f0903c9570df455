"""Run Nsight Compute and Nsight Systems over a program. Neither changes the card's clocks or settings."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from kernelpro.profilers.readers.evidence import Gathered
from kernelpro.profilers.readers.saved import NO_COUNTERS, read_saved
from kernelpro.records import InputError

Run = Callable[[Sequence[str]], subprocess.CompletedProcess[str]]
MOST_LAUNCHES = 48  # ncu replays each one many times, at a second or more a launch


class Unavailable(Exception):
    """A profiler gave nothing. The message says why, and the caller goes on with what is left."""


def find_program(name: str) -> Path | None:
    """CUDA's installers often leave its folder off the PATH."""
    folders = [os.environ.get("PATH", ""), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    found = shutil.which(name, path=os.pathsep.join(folders))
    return Path(found) if found else None


def installation(name: str) -> list[Path]:
    """The folders that a profiler reads: its launcher is a script or a link into a tree of libraries."""
    program = find_program(name)
    if program is None:
        return []
    roots = {program.parent.parent, program.resolve().parent.parent, Path("/opt/nvidia")}
    return [root for root in roots if root.is_dir() and not Path.home().is_relative_to(root)]


def run_ncu(program: Sequence[str], counters: Sequence[str], folder: Path, run: Run) -> Gathered:
    """Profile the kernels that `program` launches between cudaProfilerStart and cudaProfilerStop."""
    options = ["--clock-control", "none", "--profile-from-start", "off", "--launch-count", str(MOST_LAUNCHES)]
    options += ["--force-overwrite", "--export", "counters"]
    asked = ",".join(counter for counter in counters if not counter.startswith("derived__"))  # sections define those
    report = folder / "counters.ncu-rep"
    for selection in (["--metrics", asked], ["--set", "full"]):  # some versions refuse a counter that a chip lacks
        output = _run("ncu", [*options, *selection, *program], run)
        if NO_COUNTERS in output:
            raise Unavailable(f"this GPU denies access to its counters ({NO_COUNTERS})")
        if report.exists():
            return _read(report)
        if "metric" not in output.lower():
            break
    raise Unavailable(f"ncu wrote no report: {_last_line(output)}")


def run_nsys(program: Sequence[str], folder: Path, run: Run) -> Gathered:
    options = ["--trace=cuda,nvtx", "--capture-range=cudaProfilerApi", "--cuda-graph-trace=node", "--export=sqlite"]
    options += ["--sample=none", "--cpuctxsw=none"]  # CPU samples make gigabytes in a second
    output = _run("nsys", ["profile", *options, "--force-overwrite=true", "--output=timeline", *program], run)
    if not (export := folder / "timeline.sqlite").exists():
        raise Unavailable(f"nsys wrote no export: {_last_line(output)}")
    return _read(export)


def _run(name: str, arguments: Sequence[str], run: Run) -> str:
    if (path := find_program(name)) is None:
        raise Unavailable(f"{name} is not installed")
    try:
        done = run([str(path), *arguments])
    except subprocess.TimeoutExpired as expired:
        raise Unavailable(f"{name} did not finish within {expired.timeout:g} s") from None
    return f"{done.stdout}\n{done.stderr}"


def _read(path: Path) -> Gathered:
    if path.is_symlink():  # the profiled program could have pointed it at a file that it may not read itself
        raise Unavailable(f"{path.name} is a link")
    try:
        return read_saved(path)
    except InputError as error:
        raise Unavailable(str(error)) from None


def _last_line(output: str) -> str:
    lines = output.strip().splitlines() or ["it printed nothing"]
    return next((line for line in reversed(lines) if "error" in line.lower()), lines[-1]).strip()[:300]
