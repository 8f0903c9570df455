"""Eager PyTorch and `torch.compile`, which are timed in the reference's process."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from typing import Any

import torch

from kernelpro.intercept.inductor import compile_only, without_benchmarks
from kernelpro.problem.blame import first_line
from kernelpro.problem.step import Stepper
from kernelpro.sandbox.timing.clock import Effects, Stopwatch, release_memory, synchronize
from kernelpro.sandbox.verify.model_runner import ModelRunner, Setup
from kernelpro.sandbox.verify.probes import Probe


class Baselines:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.peak_bytes: dict[str, int] = {}  # of each baseline that has been timed on a GPU
        self._stopwatch: Stopwatch | None = None
        self._models: dict[str, tuple[torch.nn.Module, Callable[..., Any]]] = {}

    def precompile(self) -> None:
        """Fill Inductor's cache from fake tensors, which does not need the card. Its autotuning is left to the timing.

        Whatever cannot be compiled this way is compiled by the first timed call, which also reports any error.
        """
        problem = self.setup.declared
        with suppress(Exception), chdir(self.setup.directory), self._at_precision("compile"), without_benchmarks():
            instance = problem.unallocated("cuda")
            step = Stepper(problem, "cuda").of(instance.model, torch.compile(instance.model, backend=compile_only))
            with torch.no_grad(), instance.fake_mode or ExitStack():
                step(*instance.inputs)
        torch.compiler.reset()  # or these frames would count against the limit on recompiling

    def time_round(self, name: str, runner: ModelRunner, probe: Probe, effects: Effects) -> list[float] | str:
        """One round of "eager", "compile" or "eager_default"; or why it cannot run. Compiled code is kept."""
        self._stopwatch = self._stopwatch or Stopwatch(runner, probe, effects, self.setup.terms.frozen_weights)
        if name not in self._models:
            model = runner.reference(probe)
            self._models[name] = model, torch.compile(model) if name == "compile" else model
        model, forward = self._models[name]
        try:
            with self._at_precision(name):
                times = self._stopwatch.round(model, step := runner.step(model, probe, forward))
                if name not in self.peak_bytes and runner.device == "cuda":
                    self.peak_bytes[name] = self._stopwatch.peak_bytes(model, step)
                return times
        except torch.OutOfMemoryError:
            raise  # the card's doing, not the baseline's
        except Exception as error:
            synchronize(runner.device)
            return first_line(error)
        finally:
            release_memory(runner.device)

    def free_inputs(self) -> None:
        self._stopwatch = None

    @contextmanager
    def _at_precision(self, name: str) -> Iterator[None]:
        terms = self.setup.terms
        precision = "match" if name == "eager_default" else terms.precision
        with ExitStack() as undo:
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(True)
            torch.set_float32_matmul_precision("highest" if precision == "match" else "high")
            if precision == "half":
                undo.enter_context(torch.autocast(self.setup.device, torch.float16, cache_enabled=terms.frozen_weights))
            elif terms.frozen_weights and (dtype := self.setup.declared.autocast_dtype):  # it keeps its casts of them
                undo.enter_context(torch.autocast(self.setup.device, dtype))
            yield
