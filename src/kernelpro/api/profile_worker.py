"""What `profile` runs in the sandbox: in a worker, or as a program under a profiler, with its job in its folder."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from kernelpro.hardware import Target
from kernelpro.intercept.fake_gpu import fake_cuda_tensors
from kernelpro.problem import Problem
from kernelpro.problem.blame import blaming
from kernelpro.problem.step import Stepper
from kernelpro.profilers import observe
from kernelpro.profilers.ceilings import with_measured_ceilings
from kernelpro.profilers.estimate.dry_run import record
from kernelpro.profilers.estimate.given_values import given_values
from kernelpro.records import Finding, InputError, Precision, Step
from kernelpro.sandbox.timing.clock import start_device
from kernelpro.tools.prediction import predict

JOB, TRACE = "job.json", "trace.json"
PATIENCE_S = 300
TIMELINE_CALLS = 10


@dataclass(frozen=True)
class ProfileJob:
    problem: Problem
    candidate: str | None  # a file in the folder; without one, the op itself is profiled
    target: Target
    precision: Precision


@dataclass(frozen=True)
class Answer:
    steps: tuple[Step, ...] = ()
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class ProfileWorker:
    job: ProfileJob

    def estimated(self) -> Answer:
        with _naming_the_compilers_complaint():
            return _estimate(self.job)

    def start(self) -> None:
        start_device("cuda")

    def observed(self) -> Answer:
        with _naming_the_compilers_complaint():
            return _observe(self.job)


def one_call() -> None:
    _under_profiler(1)


def several_calls() -> None:
    _under_profiler(TIMELINE_CALLS)


@contextmanager
def _naming_the_compilers_complaint() -> Iterator[None]:
    """Triton puts it at the end of a chain of errors."""
    try:
        yield
    except InputError as error:
        if type(cause := error.__cause__).__name__ != "CompilationError":
            raise
        while type(cause).__module__.startswith("triton") and cause and cause.__cause__:
            cause = cause.__cause__
        raise InputError(f"{error} {str(cause).strip().splitlines()[-1]}") from None


def _blaming(job: ProfileJob, doing: str) -> AbstractContextManager[None]:
    return blaming(Path(job.candidate).absolute() if job.candidate else job.problem.path, doing, PATIENCE_S)


def _model_class(job: ProfileJob) -> type | None:
    if job.candidate is None:
        return None
    sizes = job.problem.model_globals()
    sys.path.append(str(job.problem.path.parent))
    spec = importlib.util.spec_from_file_location("kernelpro_candidate", Path(job.candidate).absolute())
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with _blaming(job, "running the file"):
        spec.loader.exec_module(module)
    if not isinstance(getattr(module, "ModelNew", None), type):
        raise InputError(f"{job.candidate} has no `ModelNew`: define `class ModelNew(nn.Module)`")
    vars(module).update({name: size for name, size in sizes.items() if name in vars(module)})
    return module.ModelNew


def _estimate(job: ProfileJob) -> Answer:
    model_class = _model_class(job)
    with fake_cuda_tensors(), _blaming(job, "the constructor"):
        instance = job.problem.unallocated("cuda", model_class)
    values = given_values(job.problem, instance)

    def call() -> Any:
        return instance.model(*instance.inputs)

    with instance.fake_mode or nullcontext(), _blaming(job, "forward(), on tensors without values,"):
        # What only a first call does, such as filling a cache, is left out.
        record(call, job.target, binaries=False, values=values)
        return Answer(*predict(call, job.target, job.precision, values)[1:])


def _new_call(job: ProfileJob, model_class: type | None) -> Callable[[], Any]:
    torch.set_grad_enabled(False)
    precision = job.precision if model_class is None else "match"  # a candidate sets its own, as under the clock
    torch.backends.cuda.matmul.allow_tf32 = precision != "match"
    with _blaming(job, "the constructor"):
        model, inputs = job.problem.model("cuda", model_class=model_class), job.problem.inputs("cuda")
    step = Stepper(job.problem, "cuda").of(model)

    def call() -> Any:
        with torch.autocast("cuda", enabled=precision == "half"):
            return step(*inputs)

    return call


def _warmed_up(job: ProfileJob, model_class: type | None) -> Callable[[], Any]:
    call = _new_call(job, model_class)
    with _blaming(job, "forward()"):
        for _ in range(3):  # compiling, autotuning and capturing a graph
            call()
        torch.cuda.synchronize()
    return call


def _observe(job: ProfileJob) -> Answer:
    target = with_measured_ceilings(job.target)
    call = _warmed_up(job, model_class := _model_class(job))
    with _blaming(job, "forward()"):
        Path(TRACE).write_text(observe.trace(call, TIMELINE_CALLS))
        return Answer(observe.observe(call, target, job.precision, partial(_new_call, job, model_class)))


def _under_profiler(calls: int) -> None:
    job = TypeAdapter(ProfileJob).validate_json(Path(JOB).read_bytes())
    call = _warmed_up(job, _model_class(job))
    with torch.cuda.profiler.profile():
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
