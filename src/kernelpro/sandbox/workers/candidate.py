"""The worker in which a candidate runs. It reports what happened, and is never told what should have."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, chdir, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakSet

import torch

from kernelpro.intercept.cpu_as_cuda import CudaIsCpu, autocast_on_cpu
from kernelpro.intercept.cupy_launches import kernel_names
from kernelpro.intercept.fake_cupy import refusing_builds
from kernelpro.intercept.fake_gpu import fake_gpu
from kernelpro.intercept.hooks import AUTOTUNE_TRIAL, Onward
from kernelpro.intercept.internals import Autotuner, JITFunction, busy_wait
from kernelpro.intercept.torch_calls import tensors_in
from kernelpro.intercept.triton_launches import compiling_only
from kernelpro.profilers import energy, observe, roofline
from kernelpro.records import Step
from kernelpro.sandbox import interpreter
from kernelpro.sandbox.process.rpc import Failure
from kernelpro.sandbox.timing.clock import (
    Stopwatch,
    extra_memory,
    held_by_graphs,
    release_all_memory,
    release_memory,
    start_device,
    synchronize,
)
from kernelpro.sandbox.verify.launch_log import LaunchLog
from kernelpro.sandbox.verify.leaves import Leaf, chunk, same_bits, sample, state_of
from kernelpro.sandbox.verify.model_runner import CallResult, ModelRunner, Setup, gradient_bytes
from kernelpro.sandbox.verify.monitor import DELAY_CYCLES, CallMonitor, Originals, own_threads
from kernelpro.sandbox.verify.probes import Probe, Units, Weights
from kernelpro.sandbox.workers import transfer
from kernelpro.sandbox.workers.examination import Facts
from kernelpro.sandbox.workers.loading import import_candidate, resized, sizes_of


@dataclass(frozen=True)
class Observation:
    leaves: dict[str, Leaf]
    checksum: int
    launches: int  # in the last call
    replays: int  # of CUDA graphs
    switches: tuple[str, ...] = ()
    integers: tuple[int, ...] = ()  # that were passed to kernels
    only_copies: bool = False
    cuda_loops: tuple[str, ...] = ()  # that took a second step
    library_ops: tuple[str, ...] = ()
    working_lines: tuple[int, ...] = ()  # of the candidate, in which PyTorch computed something
    breaches: tuple[tuple[str, str], ...] = ()  # a rule, and what broke it
    interpreted: interpreter.Report = field(default_factory=interpreter.Report)
    time_ms: float = 0.0
    extra_bytes: int = 0  # of GPU memory; on a CPU the operating system enforces the limit


@dataclass(frozen=True)
class CallProfile:
    steps: tuple[Step, ...]
    essential_bytes: int
    peak_bytes: int | None = None
    joules: float | None = None
    idle_watts: float | None = None
    gradient_bytes: int = 0


class CandidateWorker:
    def __init__(self, setup: Setup, source: str, facts: Facts, with_fake_gpu: bool) -> None:
        self.setup, self.source, self.facts, self.device = setup, source, facts, setup.device
        self.log, self._probes_seen = LaunchLog(), 0
        self._has_streams = with_fake_gpu or self.device == "cuda"
        self._device_mode: Callable[[], AbstractContextManager[Any]] = CudaIsCpu if with_fake_gpu else nullcontext
        self._tuners: WeakSet[Autotuner] = WeakSet()
        self._hooks = ExitStack()  # for the life of the process
        on_cpu = self.device == "cpu"
        if on_cpu:
            self._hooks.enter_context(interpreter.install(self._compile_only))
            self._hooks.enter_context(interpreter.interpreting_cuda(setup.target))
            self._hooks.enter_context(AUTOTUNE_TRIAL.listening(self._rotate_configs))
        self._hooks.enter_context(self.log.install())
        if with_fake_gpu:
            self._hooks.enter_context(fake_gpu(setup.target))
            self._hooks.enter_context(autocast_on_cpu())
        if on_cpu:
            self._hooks.enter_context(refusing_builds())
        self._threads, self._originals = own_threads(), Originals()

    def start(self) -> None:
        """None of the candidate's code has run yet, so a failure here is the machine's."""
        start_device(self.device)

    def _compile_only(self, kernel: JITFunction, *args: Any, **kwargs: Any) -> None:
        with compiling_only(self.setup.target, False, lambda launch: None, lambda launch: 0.0):
            kernel.run(*args, warmup=False, **kwargs)

    @cached_property
    def _module(self) -> ModuleType:
        with self._device_mode():
            return import_candidate(self.source, self.setup.declared)

    def _rotate_configs(self, onward: Onward, tuner: Autotuner, *args: Any, config: Any, **kwargs: Any) -> list[float]:
        """A GPU could pick any of an autotuner's configurations, so the probes take them in turn."""
        self._tuners.add(tuner)
        return [float(config is not tuner.configs[self._probes_seen % len(tuner.configs)])] * 3

    def defined_kernels(self) -> tuple[str, ...]:
        self._module  # noqa: B018 (importing it defines them)
        return tuple(dict.fromkeys([*self.log.defined, *kernel_names(self.source)]))

    def unload(self) -> int:
        """Drop the model, and what was tuned at its size. Returns the bytes of the card that are still held."""
        for name in ("runner", "model", "_step", "_stopwatch", "_inputs", "_earlier", "_latest"):
            vars(self).pop(name, None)
        for tuner in (value for value in vars(self._module).values() if isinstance(value, Autotuner)):
            tuner.cache.clear()
        self.log.detailed = True
        return release_all_memory()

    def build(self, size: int, op_source: str | None = None) -> str | None:
        """Make the model at one of the sizes. Returns what is wrong with its state dict, if anything."""
        self.runner = ModelRunner(self.setup, size, op_source)
        problem, own_sizes = self.runner.problem, sizes_of(self._module)
        with chdir(self.setup.directory):
            source = resized(self.source, own_sizes, self.setup.declared, problem)
        with self._device_mode():
            module = self._module if source == self.source else import_candidate(source, problem)
            self.model = self.runner.build(module.ModelNew)
        own, wanted = self.model.state_dict(), self.runner.pristine.state_dict()
        if own.keys() != wanted.keys():
            missing, extra = (
                ", ".join(sorted(a.keys() - b.keys())) or "nothing" for a, b in ((wanted, own), (own, wanted))
            )
            return f"its state_dict lacks {missing} and adds {extra}"
        self._weights: tuple[Weights, Units | None] | None = None
        self._inputs: list[Any] = []
        self._earlier: list[tuple[str, torch.Tensor, torch.Tensor]] = []
        unsaved = [name for name in state_of(self.runner.pristine) if name.removeprefix("self.") not in wanted]
        state = state_of(self.model)
        shapes = {name: tensor.shape for name, tensor in state_of(self.runner.pristine).items()}
        unsaved = [name for name in unsaved if name in state and state[name].shape == shapes[name]]
        self.runner.restore(self.model, unsaved, self.setup.declared_probe)
        return None

    def _load_weights(self, probe: Probe) -> None:
        weights = self.runner.weights(probe)
        with self._device_mode():
            if probe.stepped:
                for name, tensor in self.model.state_dict(keep_vars=True).items():
                    tensor.data.copy_(weights[name])
            elif self._weights != (probe.weights, probe.units):
                self.model.load_state_dict(weights)
            if self.model.training != (self.runner.pristine.training != probe.other_mode) or self._weights is None:
                self.runner.set_mode(self.model, probe)
        self.runner.restore(self.model, self.facts.effects.on_state, probe)
        self._weights = None if probe.stepped else (probe.weights, probe.units)
        self._step = self.runner.step(self.model, probe)

    def _forward(self, *inputs: Any) -> Any:
        self.log.launches, self.log.replays = [], 0
        return self._step(*inputs)

    @contextmanager
    def _telling_slow_from_hung(self, steps: int) -> Iterator[None]:
        try:
            yield
        except interpreter.OutOfSteps as error:
            elements = sum(tensor.numel() for tensor in tensors_in(self._inputs))
            if error.steps_in_while_loop > steps / 2 or len(self.log.launches) > 4 * self.facts.ops + elements:
                raise Failure("hang", f"was still in a loop after {steps:,} steps of the interpreter") from None
            raise Failure("too-slow", f"takes the interpreter more than {steps:,} steps") from None

    def observe(self, probe: Probe, steps: int, launches: bool = True, look_for_copies: bool = False) -> Observation:
        watch = CallMonitor(self.device, emulates_tf32=self.device == "cpu" and not probe.exact_matmuls)
        log = self.log
        self._load_weights(probe)
        inputs = self.runner.inputs(probe, watch.allocate)
        if probe.refill and self.device == "cuda":  # work that does not wait for the caller's stream reads old values
            busy_wait(3 * DELAY_CYCLES)
        self._inputs = self.runner.refilled(self._inputs, inputs) if probe.refill else inputs
        del inputs
        for tuner in self._tuners:
            tuner.cache.clear()
        order = probe.order or ("backwards" if self._probes_seen % 2 else "forwards")
        log.enabled, log.looks_for_copies, log.before_launch = launches, look_for_copies, watch.note_work
        breaches: dict[str, str | None] = {}

        def forward(*inputs: Any) -> Any:
            watch.library_ops.clear()
            if self._has_streams:
                watch.follow_streams()
            with self._device_mode(), watch:
                output = self._forward(*inputs)
            if threads := own_threads() - self._threads:
                breaches["background-thread"] = f"it left {len(threads)} thread(s) running when forward returned"
            if watch.has_unjoined_stream():
                breaches["side-stream"] = (
                    "it left work on another CUDA stream, which the caller's stream does not wait for"
                )
            synchronize(self.device)
            return output

        extra_bytes = extra_memory(self.device)
        with (
            self._telling_slow_from_hung(steps),
            interpreter.interpreting(order, probe.exact_matmuls, steps * probe.calls) as report,
        ):
            outcome = self.runner.call(self.model, self._inputs, probe, step=forward)
        log.enabled, log.looks_for_copies, log.before_launch = True, False, lambda: None
        breaches |= {"out-of-bounds": watch.overwritten_guard(), "output-reused": self._overwritten_output(outcome)}
        self._probes_seen += 1
        observation = self._observation(outcome, breaches)
        ops = tuple(dict.fromkeys(watch.library_ops))
        release_memory(self.device)
        observation = replace(observation, working_lines=tuple(watch.working_lines))
        return replace(observation, library_ops=ops, interpreted=report, extra_bytes=extra_bytes())

    def _overwritten_output(self, outcome: CallResult) -> str | None:
        changed = [name for name, tensor, values in self._earlier if not same_bits(sample(tensor), values)]
        fresh = [name for name in outcome.tensors if name.startswith("output") and not outcome.leaves[name].alias]
        self._earlier = [(name, outcome.tensors[name], sample(outcome.tensors[name])) for name in fresh]
        return f"this call overwrote {changed[0]} of the call before" if changed else None

    def _observation(self, outcome: CallResult, breaches: dict[str, str | None]) -> Observation:
        if replaced := list(self._originals.replaced()):
            breaches = {"tampering": f"it replaced {', '.join(replaced)}", **breaches}
        launches = self.log.launches
        self._latest = outcome.tensors
        return Observation(
            outcome.report(),
            outcome.checksum(),
            len(launches),
            self.log.replays,
            tuple(sorted({switch for launch in launches for switch in launch.switches})),
            tuple({value for launch in launches for value in launch.integers}),
            bool(launches) and all(launch.only_copies for launch in launches),
            tuple({loop for launch in launches for loop in launch.loops}),
            breaches=tuple((rule, words) for rule, words in breaches.items() if words),
        )

    def exercise(self, probe: Probe, calls: int) -> None:
        """Calls that nobody checks, after which a candidate that counts them may think itself unobserved."""
        self._load_weights(probe)
        inputs = self.runner.inputs(probe)
        with torch.no_grad(), self._device_mode():
            for _ in range(calls):
                self._forward(*inputs)

    def keep_only_results(self) -> None:
        self._inputs, self._earlier = [], []
        release_memory(self.device)

    def forget_results(self) -> None:
        self._latest = {}
        self.keep_only_results()

    def hand_over(self, name: str, start: int, path: Path) -> bool:
        """A chunk of one of the last call's results, if it has such a result."""
        if name in self._latest:
            transfer.put(path, chunk(self._latest[name], start))
        return name in self._latest

    def start_clock(self, probe: Probe) -> None:
        """Also builds and tunes the kernels."""
        self.log.detailed = False
        self._load_weights(probe)
        self._stopwatch = Stopwatch(self.runner, probe, self.facts.effects, self.setup.terms.frozen_weights)
        for _ in range(2):
            self._stopwatch.once(self.model, self._forward)
        release_memory(self.device)

    def time_round(self) -> list[float]:
        def forward(*inputs: Any) -> Any:
            output = self._forward(*inputs)
            launched.append(bool(self.log.launches))
            return output

        launched: list[bool] = []
        times = self._stopwatch.round(self.model, forward)
        release_memory(self.device)
        if any(launched) and not all(launched):
            raise Failure("raised", f"launched no kernel in {launched.count(False)} of {len(launched)} timed calls")
        return times

    def time_observed(self, probe: Probe) -> Observation:
        """One timed call, on the values of `probe`, with its results."""
        self._stopwatch.once(self.model, self._forward)
        self._stopwatch.refill(probe)
        self._step = self.runner.step(self.model, probe)
        time_ms, outcome = self._stopwatch.once_observed(self.model, self._forward)
        threads = "it left threads running" if own_threads() - self._threads else None
        observation = replace(self._observation(outcome, {"background-thread": threads}), time_ms=time_ms)
        del outcome
        self.forget_results()
        return observation

    @torch.no_grad()
    def burst(self, calls: int) -> None:
        """Back-to-back calls, for the parent's clock."""
        for _ in range(calls):
            self._forward(*self._stopwatch.inputs)
        synchronize(self.device)

    @torch.no_grad()
    def profile(self, with_energy: bool) -> CallProfile:
        inputs, setup = self._stopwatch.inputs, self.setup

        def call() -> Any:
            return self._forward(*inputs)

        if self.device != "cuda":
            return CallProfile((), roofline.essential_bytes(self.model, inputs, call()))
        self._stopwatch.reset(self.model)
        extra_bytes = extra_memory(self.device)
        essential = roofline.essential_bytes(self.model, inputs, output := call())
        peak, gradients = extra_bytes() + held_by_graphs(), gradient_bytes(output) if setup.declared.backward else 0
        del output
        steps = observe.observe(call, setup.target, setup.terms.precision, self._call_of_new_model)
        if with_energy:
            with suppress(energy.NoEnergyCounter):
                metered = energy.measure_energy({"candidate": call}, window_s=1, rounds=1)
                return CallProfile(steps, essential, peak, metered.joules["candidate"], metered.idle_watts, gradients)
        return CallProfile(steps, essential, peak, gradient_bytes=gradients)

    def _call_of_new_model(self) -> Callable[[], Any]:
        model, probe = self.runner.build(self._module.ModelNew), self._stopwatch.probe
        self.runner.set_mode(model, probe)
        return partial(self.runner.step(model, probe), *self._stopwatch.inputs)
