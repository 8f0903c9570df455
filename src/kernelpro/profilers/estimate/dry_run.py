"""Run a call on fake tensors: its kernels are compiled for the target, nothing runs, and its time is estimated."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kernelpro.hardware import Target
from kernelpro.intercept.errors import CudaBuildError
from kernelpro.intercept.fake_gpu import fake_gpu
from kernelpro.intercept.internals import FakeTensor, below_autograd
from kernelpro.intercept.torch_calls import CallRecorder
from kernelpro.intercept.triton_launches import Launch, compiling_only
from kernelpro.problem.blame import first_line
from kernelpro.profilers.estimate.call_cost import Recording, Work, estimate
from kernelpro.profilers.estimate.cuda_cost import ROOFLINE_ONLY, CudaWork, costing
from kernelpro.profilers.estimate.kernel_cost import kernel_cost
from kernelpro.records import Finding, Precision, Step


def dry_run(call: Callable[[], Any], target: Target, precision: Precision = "match") -> tuple[Step, ...]:
    """The estimated steps of `call`, whose times add up to its own. Call it inside the tensors' fake mode."""
    return estimate(record(call, target), target, precision)


def record(
    call: Callable[[], Any], target: Target, binaries: bool = True, time_of: Callable[[Launch], float] | None = None
) -> Recording:
    """What `call` would launch on `target`. Without `binaries`, compiling stops at Triton IR.

    An autotuner picks the configuration of least `time_of`, by default the estimate.
    """

    def estimated_ms(launch: Launch) -> float:
        return kernel_cost(launch, target).time_ms

    attempts = []
    for truth in (True, False):
        work: list[Work] = []
        recorder = CallRecorder(work.append, truth)
        launches = compiling_only(target, binaries, work.append, time_of or estimated_ms)
        try:
            with (
                fake_gpu(target),
                launches,
                costing(target, work.append, FakeTensor, run=False),
                torch.no_grad(),
                below_autograd(),
                recorder,
            ):
                output = call()
        except Exception as error:
            from_compiler = type(error).__module__.startswith("triton") or isinstance(error, CudaBuildError)
            if from_compiler or not (recorder.guessed or ".numpy()" in str(error)):
                raise
            cause = f"only the work before {first_line(error)} is counted"
            attempts.append(Recording(tuple(work), None, (_partial(recorder.guessed, cause),)))
        else:
            cause = "numbers were taken as 1, and selections as keeping half"
            findings = [_partial(recorder.guessed, cause)] if recorder.guessed else []
            findings += [ROOFLINE_ONLY] if any(isinstance(piece, CudaWork) for piece in work) else []
            return Recording(tuple(work), output, tuple(findings))
    return max(attempts, key=lambda attempt: len(attempt.work))


def _partial(guessed: list[str], consequence: str) -> Finding:
    ops = ", ".join(dict.fromkeys(guessed)) or "NumPy"
    message = f"The work depends on tensor values ({ops}), which an estimate does not have: {consequence}."
    return Finding("partial-estimate", "info", message, "Run on a GPU for a time that can be relied on.")
