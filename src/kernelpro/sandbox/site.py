"""What this machine lets us confine, and the jobs that follow from it."""

from __future__ import annotations

import ast
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch
import triton
import triton.language as tl

from kernelpro.problem import Problem
from kernelpro.problem.source import parse
from kernelpro.sandbox.isolation import ALL_MEANS, Confinement, Means
from kernelpro.sandbox.launcher import Job, Process, environment, python_command, python_path
from kernelpro.sandbox.turns import turn
from kernelpro.sandbox.workers import Failure, Worker

EXTRA_MEMORY_BYTES = 3 << 30  # what a candidate may add to its worker when it runs at reduced sizes
SCRATCH_VARIABLES = (
    "HOME",
    "TMPDIR",
    "XDG_CACHE_HOME",
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "CUDA_CACHE_PATH",
)
TRITON_CACHE = "triton-cache"


@dataclass(frozen=True)
class Needs:
    """What a process must be given in order to run an op file."""

    files: tuple[Path, ...] = ()
    words: frozenset[str] = frozenset()  # an op that reads an environment variable names it

    @staticmethod
    def of(problem: Problem) -> Needs:
        siblings = problem.siblings()
        nodes = (node for text in (problem.source, *siblings.values()) for node in ast.walk(parse(text)))
        constants = [node.value for node in nodes if isinstance(node, ast.Constant)]
        return Needs(
            (problem.path, *(problem.path.parent / f"{name.replace('.', '/')}.py" for name in siblings)),
            frozenset(value for value in constants if isinstance(value, str) and value.isidentifier()),
        )


@dataclass(frozen=True)
class Site:
    """The strongest confinement under which a worker can use this machine's GPU, or start at all."""

    means: tuple[Means, ...]
    forked: bool = True  # False where CUDA does not survive the fork server's imports

    def job(self, folder: Path, needs: Needs, gpu: bool, readable: Iterable[Path] = ()) -> Job:
        """For untrusted code, which may read the op's files but nothing else of the user's."""
        files = {*readable, *needs.files}
        confinement = Confinement(
            folder,
            self.means,
            readable=(*_installed_software(), *files),
            listable=(*map(Path, python_path()), *{file.parent for file in files}),
            resident_bytes=max(2 * EXTRA_MEMORY_BYTES, psutil.virtual_memory().total // 2 if gpu else 0),
            extra_address_bytes=None if gpu or not self.forked else EXTRA_MEMORY_BYTES,
        )
        variables = environment(needs.words) | dict.fromkeys(SCRATCH_VARIABLES, str(folder))
        variables |= {"TRITON_CACHE_DIR": str(folder / TRITON_CACHE)} | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
        command = () if self.forked else python_command("kernelpro.sandbox.workers", "answer_calls")
        return Job(confinement, variables, python_path(), command)

    def trusted_job(self, folder: Path, needs: Needs, gpu: bool) -> Job:
        """For the user's own op, which only has to be kept from taking the run down with it."""
        job = self.job(folder, needs, gpu)
        return replace(job, confinement=replace(job.confinement, means=()))


def _installed_software() -> list[Path]:
    packages = [Path(entry) for entry in python_path() if any(Path(entry).glob("*.dist-info"))]
    programs = [Path(found).resolve().parent for name in ("gcc", "nvcc") if (found := shutil.which(name))]
    variables = [os.environ.get(name, "") for name in ("LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "CUTLASS_PATH")]
    named = [Path(entry) for value in variables for entry in value.split(os.pathsep) if entry.startswith("/")]
    roots = [
        Path(sys.prefix),
        Path(sys.base_prefix),
        Path(__file__).parents[1],
        Path(torch.__file__).parent,
        *packages,
        *programs,
        *named,
    ]
    return [root for root in roots if not Path.home().is_relative_to(root)]


def _double(pointer) -> None:  # type: ignore[no-untyped-def]
    tl.store(pointer, 2 * tl.load(pointer))


class _Canary:
    def sing(self, gpu: bool) -> bool:
        Path("written").write_text("")
        if not gpu:
            return True
        value = torch.ones(1, 8, device="cuda") @ torch.ones(8, 1, device="cuda")
        triton.jit(_double)[(1,)](value)
        return value.item() == 16


_site: Site | None = None
_finding_site = threading.Lock()


def this_site() -> Site:
    global _site
    with _finding_site:
        _site = _site or _strongest_site(torch.cuda.is_available())
        return _site


def _strongest_site(gpu: bool) -> Site:
    """Which means a driver tolerates depends on its version and on the container, so we try."""
    fewer_and_fewer = [ALL_MEANS[dropped:] for dropped in range(len(ALL_MEANS) + 1)]
    for site in (Site(means, forked) for forked in (True, False) for means in fewer_and_fewer):
        with (
            tempfile.TemporaryDirectory(prefix="kernelpro-") as folder,
            Worker(site.job(Path(folder), Needs(), gpu), _Canary) as canary,
        ):
            try:
                if canary.call(60, _Canary.sing, gpu):
                    return replace(site, means=tuple(means for means in site.means if means in canary.in_force))
            except Failure as failure:
                last = failure.message
    raise OSError(f"no worker process can be started on this machine: the last one {last}")


def protections() -> dict[str, bool]:
    """Which protections are in force for candidates on this machine."""
    tries_the_gpu = _site is None and torch.cuda.is_available()  # which another run may be timing on, or have filled
    with turn(False, lambda: None) if tries_the_gpu else nullcontext():
        means = this_site().means
    return {
        "no network": "network-namespace" in means or "seccomp" in means,
        "no access to the user's files": "landlock" in means,
        "no keys in the environment": True,
        "separate process tree": "pid-namespace" in means,
        "time and memory limits": True,
    }


def run_confined(
    command: Sequence[str], problem: Problem | None, folder: Path, timeout_s: float, readable: Iterable[Path] = ()
) -> subprocess.CompletedProcess[str]:
    """Run a profiler or another tool over a candidate, in `folder`. Raises `subprocess.TimeoutExpired`."""
    program = Path(shutil.which(command[0]) or command[0]).resolve()
    needs = Needs.of(problem) if problem else Needs()
    job = this_site().job(folder.absolute(), needs, True, [program.parent, *map(Path, readable)])
    process = Process(Job(replace(job.confinement, profiling=True), job.environment, (), tuple(map(str, command))))
    try:
        ending = process.wait(timeout_s)
        if ending is None:
            raise subprocess.TimeoutExpired(command, timeout_s, process.output(1), process.output(2))
        status = int(ending) if ending.lstrip("-").isdigit() else -9
        return subprocess.CompletedProcess(command, status, process.output(1), process.output(2))
    finally:
        process.close()
