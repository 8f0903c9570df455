"""What this machine lets us confine, and the jobs that follow from it."""

from __future__ import annotations

import ast
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch
import triton
import triton.language as tl

from kernelpro.problem import Problem
from kernelpro.problem.source import parse
from kernelpro.records import InputError, MachineError
from kernelpro.sandbox.process.gpu_lock import turn
from kernelpro.sandbox.process.isolation import ALL_MEANS, Confinement, Means
from kernelpro.sandbox.process.rpc import Failure, Held, Worker
from kernelpro.sandbox.process.spawn import Process, ProcessSpec, environment, python_command, python_path
from kernelpro.sandbox.process.toolchain import installed_software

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
NO_NETWORK, NO_FILES = "no network", "no access to the user's files"
CARD_UNAVAILABLE = (
    "CUDA cannot be started on the GPU: another process may have filled it, or hold it in exclusive mode "
    "(`nvidia-smi` shows both; CUDA_VISIBLE_DEVICES picks another card)"
)
NO_TOOLCHAIN = (
    "Triton cannot build and launch a kernel on this machine. It needs a C compiler and Python.h "
    "(on Debian: gcc and python3-dev), or a compiler named in CC"
)
NO_SECOND_CONTEXT = (
    "the GPU refuses a second process, and the reference and each candidate need one of their own: it is nearly full, "
    "or in the EXCLUSIVE_PROCESS compute mode (ask for the default mode, or start CUDA's MPS)"
)


@dataclass(frozen=True)
class Needs:
    """What a process must be given in order to run an op file."""

    files: tuple[Path, ...] = ()
    words: frozenset[str] = frozenset()  # an op that reads an environment variable names it

    @staticmethod
    def of(problem: Problem) -> Needs:
        files = problem.files()
        nodes = (node for text in (problem.source, *files.values()) for node in ast.walk(parse(text)))
        constants = [node.value for node in nodes if isinstance(node, ast.Constant)]
        return Needs(
            (problem.path, *files),
            frozenset(value for value in constants if isinstance(value, str) and value.isidentifier()),
        )


@dataclass(frozen=True)
class Capabilities:
    """The strongest confinement under which a worker can use this machine's GPU, or start at all."""

    means: tuple[Means, ...]
    forked: bool = True  # False where CUDA does not survive the fork server's imports

    def job(self, folder: Path, needs: Needs, gpu: bool, readable: Iterable[Path] = ()) -> ProcessSpec:
        """For untrusted code, which may read the op's files but nothing else of the user's."""
        files = {*readable, *needs.files}
        confinement = Confinement(
            folder,
            self.means,
            readable=(*installed_software(), *files),
            listable=(*map(Path, python_path()), *{file.parent for file in files}),
            resident_bytes=max(2 * EXTRA_MEMORY_BYTES, psutil.virtual_memory().total // 2 if gpu else 0),
            extra_address_bytes=None if gpu or not self.forked else EXTRA_MEMORY_BYTES,
        )
        variables = environment(needs.words) | dict.fromkeys(SCRATCH_VARIABLES, str(folder))
        variables |= {"TRITON_CACHE_DIR": str(folder / TRITON_CACHE)} | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
        command = () if self.forked else python_command("kernelpro.sandbox.process.rpc", "answer_calls")
        return ProcessSpec(confinement, variables, python_path(), command)

    def trusted_job(self, folder: Path, needs: Needs, gpu: bool) -> ProcessSpec:
        """For the user's own op, which only has to be kept from taking the run down with it."""
        job = self.job(folder, needs, gpu)
        return replace(job, confinement=replace(job.confinement, means=()))


def _double(pointer) -> None:  # type: ignore[no-untyped-def]
    tl.store(pointer, 2 * tl.load(pointer))


class _Canary:
    def write(self) -> None:
        Path("written").write_text("")

    def start_cuda(self) -> None:
        torch.ones(1, device="cuda").item()

    def launch(self) -> None:
        value = torch.ones(1, 8, device="cuda") @ torch.ones(8, 1, device="cuda")
        triton.jit(_double)[(1,)](value)
        if value.item() != 16:
            raise RuntimeError(f"a kernel that doubles 8 gave {value.item()}")


_site: Capabilities | None = None
_finding_site = threading.Lock()


def this_site() -> Capabilities:
    global _site
    with _finding_site:
        _site = _site or _strongest_site(torch.cuda.is_available())
        return _site


def _strongest_site(gpu: bool) -> Capabilities:
    """Which means a driver tolerates depends on its version and on the container, so we try."""
    with suppress(MachineError):
        return _tried(Capabilities(ALL_MEANS), gpu)
    try:
        site = _tried(Capabilities(()), gpu)
    except MachineError:
        site = _tried(Capabilities((), forked=False), gpu)  # if this fails too, no protection is the cause
    for means in reversed(ALL_MEANS):
        with suppress(MachineError):
            site = _tried(replace(site, means=(means, *site.means)), gpu)
    return site


def _tried(site: Capabilities, gpu: bool) -> Capabilities:
    """`site` with the means that came into force. Like a run, this has two workers on the card at once."""
    with tempfile.TemporaryDirectory(prefix="kernelpro-") as folder, ExitStack() as workers:
        job = site.job(Path(folder), Needs(), gpu)
        first = workers.enter_context(Worker(job, _Canary))
        require(first, _Canary.write, "no worker process can be started on this machine")
        if gpu:
            require(first, _Canary.start_cuda, CARD_UNAVAILABLE)
            require(first, _Canary.launch, NO_TOOLCHAIN)
            require(workers.enter_context(Worker(job, _Canary)), _Canary.start_cuda, NO_SECOND_CONTEXT)
        return replace(site, means=tuple(means for means in site.means if means in first.in_force))


def require(worker: Worker[Held], step: Callable[[Held], None], complaint: str) -> None:
    """For a step that runs nobody's code but ours."""
    try:
        worker.call(60, step)
    except Failure as failure:
        raise machine_error(complaint, failure, worker) from None


def machine_error(complaint: str, failure: Failure, worker: Worker[Any]) -> MachineError:
    """A compiler says what it lacks on standard error."""
    printed = "\n".join(worker.standard_error().strip().splitlines()[-8:])
    return MachineError(f"{complaint}. A worker {failure.message}" + (f"\nIt printed:\n{printed}" if printed else ""))


def protections() -> dict[str, bool]:
    """Which protections are in force for candidates on this machine."""
    tries_the_gpu = _site is None and torch.cuda.is_available()  # which another run may be timing on, or have filled
    with turn(False, lambda: None) if tries_the_gpu else nullcontext():
        means = this_site().means
    return {
        NO_NETWORK: "network-namespace" in means or "seccomp" in means,
        NO_FILES: "landlock" in means,
        "no keys in the environment": True,
        "separate process tree": "pid-namespace" in means,
        "time and memory limits": True,
    }


def require_confinement() -> None:
    """Before a language model's code runs, unless the user has waived it."""
    in_force = protections()
    if lacking := [name for name in (NO_FILES, NO_NETWORK) if not in_force[name]]:
        raise InputError(
            f"a language model's code is not run here, because the sandbox cannot ensure {' and '.join(lacking)}. "
            "On a machine that holds nothing of value, such as a throw-away container, pass --unconfined"
        )


def run_confined(
    command: Sequence[str], problem: Problem | None, folder: Path, timeout_s: float, readable: Iterable[Path] = ()
) -> subprocess.CompletedProcess[str]:
    """Run a profiler or another tool over a candidate, in `folder`. Raises `subprocess.TimeoutExpired`."""
    program = Path(shutil.which(command[0]) or command[0]).resolve()
    needs = Needs.of(problem) if problem else Needs()
    job = this_site().job(folder.absolute(), needs, True, [program.parent, *map(Path, readable)])
    process = Process(
        ProcessSpec(replace(job.confinement, profiling=True), job.environment, (), tuple(map(str, command)))
    )
    try:
        ending = process.wait(timeout_s)
        if ending is None:
            raise subprocess.TimeoutExpired(command, timeout_s, process.output(1), process.output(2))
        status = int(ending) if ending.lstrip("-").isdigit() else -9
        return subprocess.CompletedProcess(command, status, process.output(1), process.output(2))
    finally:
        process.close()
