"""The worker that runs a candidate at full size on fake tensors: its kernels are compiled, and nothing is executed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import chdir, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import torch

from kernelpro.intercept.cpu_as_cuda import CudaIsCpu, autocast_on_cpu, cuda_for_candidate
from kernelpro.intercept.fake_gpu import fake_cuda_tensors, fake_gpu
from kernelpro.intercept.internals import FakeTensor, without_dispatch_modes
from kernelpro.intercept.torch_calls import LibraryCall, storage_id
from kernelpro.intercept.triton_launches import Launch
from kernelpro.problem import Instance
from kernelpro.problem.autocast import autocasting
from kernelpro.problem.described import described_inputs
from kernelpro.problem.shrink import with_fewer_steps
from kernelpro.problem.step import Stepper
from kernelpro.profilers import roofline
from kernelpro.profilers.estimate import footprint
from kernelpro.profilers.estimate.call_cost import Recording, Work, estimate
from kernelpro.profilers.estimate.dry_run import record
from kernelpro.profilers.estimate.given_values import given_values
from kernelpro.profilers.estimate.least_work import LeastWork, least_work
from kernelpro.profilers.estimate.touched import lines_in_branches, repeated_loops
from kernelpro.profilers.listings import listings
from kernelpro.records import CompileEstimate, Finding, Listing, Precision, Step
from kernelpro.sandbox import interpreter
from kernelpro.sandbox.verify.coverage import Gap, gaps, unread
from kernelpro.sandbox.verify.launch_log import LaunchLog
from kernelpro.sandbox.verify.leaves import named, state_of
from kernelpro.sandbox.verify.model_runner import Setup, gradient_bytes
from kernelpro.sandbox.verify.monitor import WorkingLines
from kernelpro.sandbox.workers.loading import import_candidate
from kernelpro.tools.prediction import predict

INTERPRETED_STEPS = 200_000
SHORT_SCAN = 64  # steps
RECORDER = "record_launches"  # a kernel file has this function if it replays its launches


@dataclass(frozen=True)
class DryRun:
    steps: tuple[Step, ...]
    essential_bytes: int
    switches: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    gaps: tuple[Gap, ...] = ()
    lines_in_branches: tuple[int, ...] = ()
    repeated_loops: tuple[str, ...] = ()
    working_lines: tuple[int, ...] = ()
    host_reads: bool = False
    peak_bytes: int = 0
    gradient_bytes: int = 0
    least: LeastWork | None = None  # of the op itself, unless some of its work was guessed


class DryRunWorker:
    def __init__(self, setup: Setup, reads_everything: bool = False) -> None:
        self.setup, self.reads_everything = setup, reads_everything
        self._work: Sequence[Work] = ()  # of the latest dry run
        # Kernels that were captured under the CPU's autocast may cover no other.
        is_on_cpu = setup.declared.backward or (setup.declared.autocast and setup.device == "cpu")
        self.device = "cpu" if is_on_cpu else "cuda"

    def reference(self, precision: Precision) -> DryRun:
        """Each op takes over a millisecond on fake tensors, so a long scan is worked out from two short ones."""
        with chdir(self.setup.directory):
            shortened = with_fewer_steps(self.setup.declared, SHORT_SCAN)
        if shortened:
            *problems, length = shortened
            short, longer = (DryRunWorker(replace(self.setup, declared=x)).reference(precision) for x in problems)
            if [step.name for step in short.steps] == [step.name for step in longer.steps]:
                return _extrapolated(short, longer, length)
        with fake_cuda_tensors():
            return self._dry_run(self._instance(None), precision, is_reference=True)

    def compiled(self) -> CompileEstimate:
        from kernelpro.profilers.estimate.compiled import NotEstimated, record_compiled  # importing Inductor takes 2 s

        target, precision = self.setup.target, self.setup.terms.precision
        try:
            with chdir(self.setup.directory):
                recording = record_compiled(self.setup.declared, target, precision)
        except NotEstimated as reason:
            return CompileEstimate(reason=str(reason))
        time_ms = sum(step.time_ms for step in estimate(recording, target, precision))
        return CompileEstimate(max(time_ms, target.launch_us / 1e3))

    def candidate(self, source: str) -> DryRun:
        with fake_gpu(self.setup.target):
            with CudaIsCpu():
                module = import_candidate(source, self.setup.declared)
            instance = self._instance(_built_on_cpu(module.ModelNew))
            return self._dry_run(instance, self.setup.terms.precision, replays=hasattr(module, RECORDER))

    def listings(self, source: str, kind: Listing) -> dict[str, str]:
        self.candidate(source)
        return listings(self._work, kind, self.setup.target)

    def inputs(self) -> tuple[str, ...]:
        with chdir(self.setup.directory):
            return described_inputs(self.setup.declared, self.setup.terms.seed)

    def _instance(self, model_class: type | None) -> Instance:
        with chdir(self.setup.directory):
            return self.setup.declared.unallocated(self.device, model_class)

    def _dry_run(
        self, instance: Instance, precision: Precision, is_reference: bool = False, replays: bool = False
    ) -> DryRun:
        target, log, working = self.setup.target, LaunchLog(), WorkingLines()
        dtype = self.setup.declared.autocast_dtype
        with chdir(self.setup.directory):
            step = _FakeStepper(self.setup.declared, self.device).of(instance.model)
        values = given_values(self.setup.declared, instance, self.setup.directory, _interpreter, self.setup.terms.seed)

        def call() -> Any:
            log.launches = []
            with log.install(), working:
                return step(*instance.inputs)

        with (
            instance.fake_mode or nullcontext(),
            _passing_for_cuda() if self.device == "cpu" else nullcontext(),
            _under_cuda_autocast(dtype) if dtype and self.device != self.setup.device else nullcontext(),
        ):
            if self.setup.terms.frozen_weights:  # the first call repacks them
                record(call, target, binaries=False, values=values)
            recording, steps, findings = predict(call, target, precision, values, replays)
            self._work = recording.work
            essential = roofline.essential_bytes(instance.model, instance.inputs, recording.output)
            is_whole = is_reference and not recording.findings and not recording.launches
            least = least_work(recording, target, precision) if is_whole else None
        switches = tuple(sorted({switch for launch in log.launches for switch in launch.switches}))
        distinct = {(launch.name, launch.grid, launch.ttir): launch for launch in recording.launches}.values()
        findings = (*findings, *_overflows(distinct))
        dry = DryRun(
            steps,
            essential,
            switches,
            findings,
            host_reads=recording.host_reads,
            peak_bytes=recording.peak_bytes,
            gradient_bytes=gradient_bytes(recording.output) if self.setup.declared.backward else 0,
            least=least,
        )
        if self.setup.device == "cuda":  # which runs the full size
            return dry
        lines = tuple({line for launch in distinct for line in lines_in_branches(launch)})
        found = (*_rounded_offsets(distinct), *_gaps(instance, recording, self.reads_everything))
        loops = {f"line {line}" for launch in distinct for line in repeated_loops(launch)}
        loops.update(loop for launch in log.launches for loop in launch.loops)
        return replace(
            dry,
            gaps=found,
            lines_in_branches=lines,
            repeated_loops=tuple(sorted(loops)),
            working_lines=tuple(sorted(working.lines)),
        )


def _extrapolated(first: Any, second: Any, length: float) -> Any:
    """Every number in a record, on the line through its values at the lengths 1 and 2."""
    if first == second or type(second) is bool:
        return second
    if isinstance(second, int | float):
        return type(second)(first + (second - first) * (length - 1))
    if isinstance(second, DryRun | LeastWork | Step):
        return type(second)(*_extrapolated(tuple(vars(first).values()), tuple(vars(second).values()), length))
    if isinstance(second, tuple) and len(first) == len(second):
        return tuple(_extrapolated(*pair, length) for pair in zip(first, second, strict=True))
    return second


class _FakeStepper(Stepper):
    def _seed_for(self, place: int, output: torch.Tensor) -> torch.Tensor:
        """The gradients of the outputs are given, as the inputs are, so the call's memory leaves them out."""
        with without_dispatch_modes(), getattr(output, "fake_mode", nullcontext()):
            return super()._seed_for(place, output)


@contextmanager
def _interpreter() -> Iterator[None]:
    """For a kernel whose integers a later one reads."""
    try:
        with interpreter.install(in_batches=True), interpreter.interpreting(steps=INTERPRETED_STEPS):
            yield
    except (interpreter.OutOfSteps, interpreter.NotInterpretable, interpreter.IllegalAccess) as error:
        raise RuntimeError("its values cannot be worked out") from error


@contextmanager
def _passing_for_cuda() -> Iterator[None]:
    """Autograd's engine asks the driver for the streams of a CUDA tensor, even a fake one, so these are on the CPU."""
    with patch.multiple(FakeTensor, is_cuda=True, is_cpu=False, create=True), CudaIsCpu(), autocast_on_cpu():
        yield


@contextmanager
def _under_cuda_autocast(dtype: torch.dtype) -> Iterator[None]:
    """For the guard of kernels that were captured on a GPU, and may cover only its autocast."""
    with patch.object(FakeTensor, "device", cuda_for_candidate(FakeTensor.device)), autocasting("cuda", dtype):
        yield


def _built_on_cpu(model_class: type) -> Any:
    def build(*arguments: Any) -> Any:
        with CudaIsCpu():
            return model_class(*arguments)

    return build


def _gaps(instance: Instance, recording: Recording, reads_everything: bool) -> tuple[Gap, ...]:
    operands = dict(named(instance.inputs, "input")) | state_of(instance.model)
    leaves = operands | dict(named(recording.output, "output"))
    tensors = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor) and leaf.is_cuda}
    given = {name: tensor for name, tensor in tensors.items() if name in operands}
    has_kernels = not all(isinstance(piece, LibraryCall) for piece in recording.work)
    unwritten = gaps(recording, tensors, set(map(storage_id, given.values()))) if has_kernels else ()
    return (*unwritten, *unread(recording, given if reads_everything else {}))


def _rounded_offsets(launches: Iterable[Launch]) -> Iterator[Gap]:
    for launch in launches:
        for line in footprint.rounding_lines(launch):
            message = f"line {line} of {launch.name} takes an offset through float32, which rounds it past 2^24"
            yield Gap("", message, "likely", False)


def _overflows(launches: Iterable[Launch]) -> list[Finding]:
    lines = {(launch.name, line) for launch in launches for line in footprint.overflowing_lines(launch)}
    return [
        Finding(
            "offset-overflow",
            "error",
            f"At full size, an offset in line {line} of {name} passes the limit of its integer type and wraps around.",
            "Cast the program id, the row or the loaded index to tl.int64 before multiplying it by a stride.",
            name,
        )
        for name, line in sorted(lines)
    ]
