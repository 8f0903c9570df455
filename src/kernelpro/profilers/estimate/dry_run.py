"""Run a call on fake tensors: its kernels are compiled for the target, nothing runs, and its time is estimated."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch

from kernelpro.hardware import Target
from kernelpro.intercept.errors import CudaBuildError
from kernelpro.intercept.fake_gpu import fake_gpu
from kernelpro.intercept.internals import FakeTensor, below_autograd
from kernelpro.intercept.torch_calls import CallRecorder, LibraryCall
from kernelpro.intercept.triton_launches import Launch, compiling_only, tensor_of
from kernelpro.problem.blame import first_line
from kernelpro.profilers.estimate.allocations import Allocations
from kernelpro.profilers.estimate.call_cost import Recording, Work, estimate
from kernelpro.profilers.estimate.cuda_cost import ROOFLINE_ONLY, CudaWork, costing
from kernelpro.profilers.estimate.cuda_sample import Sampler
from kernelpro.profilers.estimate.kernel_cost import kernel_cost
from kernelpro.profilers.estimate.value_log import ValueLog
from kernelpro.profilers.estimate.values import Values, on_real_tensors
from kernelpro.records import PARTIAL_ESTIMATE, Finding, Precision, Step

MEASURE_IT = "Run on a GPU for a time that can be relied on."


def dry_run(
    call: Callable[[], Any], target: Target, precision: Precision = "match", values: Values | None = None
) -> tuple[Step, ...]:
    """The estimated steps of `call`, whose times add up to its own. Call it inside the tensors' fake mode."""
    return estimate(record(call, target, values=values), target, precision)


def record(
    call: Callable[[], Any],
    target: Target,
    binaries: bool = True,
    time_of: Callable[[Launch], float] | None = None,
    values: Values | None = None,
) -> Recording:
    """What `call` would launch on `target`. Without `binaries`, compiling stops at Triton IR.

    An autotuner picks the configuration of least `time_of`, by default the estimate. `values` has those of the inputs.
    """
    attempts = []
    for truth in (True, False):
        log = _Log(values or Values(), time_of or (lambda launch: kernel_cost(launch, target).time_ms))
        recorder = CallRecorder(log.add, truth)
        try:
            with (
                fake_gpu(target),
                compiling_only(target, binaries, log.add, log.time_of),
                costing(target, log.add, FakeTensor, run=False, sampler=log.sampler),
                torch.no_grad(),
                below_autograd(),
                log.listening(),
                recorder,
            ):
                output = call()
        except Exception as error:
            from_compiler = type(error).__module__.startswith("triton") or isinstance(error, CudaBuildError)
            if from_compiler or not (recorder.guessed or ".numpy()" in str(error)):
                raise
            cause = f"only the work before {first_line(error)} is counted"
            attempts.append(log.recording(None, [_partial(recorder.guessed, cause)]))
        else:
            cause = "numbers were taken as 1, and selections as keeping half"
            findings = [_partial(recorder.guessed, cause)] if recorder.guessed else []
            if log.writes.assumed and not findings:
                findings = [_partial(log.writes.assumed, "the floats that they come from were taken as random")]
            findings += [ROOFLINE_ONLY] * any(isinstance(x, CudaWork) and x.is_roofline_only for x in log.work)
            return log.recording(output, findings)
    return max(attempts, key=lambda attempt: len(attempt.work))


def guesses_in(steps: Sequence[Step]) -> tuple[Finding, ...]:
    message = (
        "A loop or a branch in line {} of {} depends on values that the estimate does not have. An integer was taken "
        "from random floats where it could be, and otherwise a loop as 16 steps or 1,024 elements, and a branch as "
        "its longer side."
    )
    return tuple(
        Finding(PARTIAL_ESTIMATE, "info", message.format(step.guessed_lines[0], step.name), MEASURE_IT, step.name)
        for step in steps
        if step.guessed_lines
    )


class _Log:
    """The work of one call, each piece with the values that its operands had."""

    def __init__(self, values: Values, time_of: Callable[[Launch], float]) -> None:
        self.work: list[Work] = []
        self._values, self._time_of = values, time_of
        self.writes, self._allocations = ValueLog(values), Allocations()
        self.sampler = Sampler(self._allocations.released, values.contents)

    @contextmanager
    def listening(self) -> Iterator[None]:
        by_element = FakeTensor.tolist

        def tolist(tensor: FakeTensor) -> Any:
            """A fake tensor would read each element by itself, and so wait for the GPU each time."""
            if (real := self.writes.read("tolist", tensor)) is None:
                return by_element(tensor)
            if tensor.is_cuda:
                self.add(LibraryCall("aten._local_scalar_dense", {"self": tensor}, None, waits=True))
            with on_real_tensors():
                return real.tolist()

        with patch.object(FakeTensor, "tolist", tolist), self._allocations, self.writes:
            yield

    def time_of(self, launch: Launch) -> float:
        return self._time_of(self._kept(launch))

    def add(self, piece: Work) -> None:
        if isinstance(piece, Launch):
            self.work.append(kept := self._kept(piece))
            self.writes.note_launch(piece, kept)
        elif isinstance(piece, LibraryCall):
            arguments, result = self._allocations.released((piece.arguments, piece.result))
            contents = self._values.contents(piece.inputs)
            self.work.append(replace(piece, arguments=arguments, result=result, contents=contents))
        else:
            self.work.append(piece)
            self._values.forget_all_written()

    def _kept(self, launch: Launch) -> Launch:
        arguments, passed = self._allocations.released((launch.arguments, launch.values))
        tensors = [tensor for tensor in map(tensor_of, launch.values) if tensor is not None]
        return replace(launch, arguments=arguments, values=passed, contents=self._values.contents(tensors))

    def recording(self, output: Any, findings: Sequence[Finding]) -> Recording:
        memory = self._allocations
        return Recording(
            tuple(self.work), output, tuple(findings), self.writes.was_read, memory.peak_bytes, memory.made
        )


def _partial(guessed: list[str], consequence: str) -> Finding:
    ops = ", ".join(dict.fromkeys(guessed)) or "NumPy"
    message = f"The work depends on tensor values ({ops}), which an estimate does not have: {consequence}."
    return Finding(PARTIAL_ESTIMATE, "info", message, MEASURE_IT)
