"""The one timer, for baselines and candidates alike."""

from __future__ import annotations

import ctypes
import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton

from kernelpro.intercept.torch_calls import tensors_in
from kernelpro.sandbox.verify.model_runner import CallResult, ModelRunner, seed_everything
from kernelpro.sandbox.verify.probes import Probe

FLUSH_BYTES = 256 << 20  # several times any L2 cache; writing them also gives the host a head start of about 70 µs
ROUND_MS = 25.0
FEWEST_CALLS, MOST_CALLS = 3, 25


@dataclass(frozen=True)
class Effects:
    """What a call of the reference changes, and so what is put back before the next one."""

    on_inputs: bool = False
    on_state: tuple[str, ...] = ()  # the names of buffers and other attributes


@cache
def _flush_buffer() -> torch.Tensor:
    return torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def start_device(device: str) -> None:
    if device == "cuda":
        torch.zeros(1, device=device).item()
        triton.runtime.driver.active.get_current_target()


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def release_memory(device: str) -> None:
    """Several processes take turns on one card, and each one's allocator would keep what it has freed."""
    if device == "cuda":
        torch.cuda.empty_cache()


def release_all_memory() -> int:
    """Returns the bytes of the card that this process still holds, beside its context."""
    _flush_buffer.cache_clear()
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def extra_memory(device: str) -> Callable[[], int]:
    """Returns a function that tells by how many bytes the GPU's memory has grown at most from now on."""
    if device != "cuda":
        return int
    torch.cuda.reset_peak_memory_stats()
    resident = torch.cuda.memory_allocated()
    return lambda: torch.cuda.max_memory_allocated() - resident


def held_by_graphs() -> int:
    """A CUDA graph keeps its temporaries between calls, so a replay allocates none."""
    return sum(x["total_size"] for x in torch.cuda.memory_snapshot() if tuple(x["segment_pool_id"]) != (0, 0))


def time_once(call: Callable[[], Any], device: str) -> tuple[float, Any]:
    """Milliseconds and the result. The whole device is idle before and after, and the L2 cache is cold."""
    if device != "cuda":
        started = time.perf_counter()
        result = call()
        return (time.perf_counter() - started) * 1e3, result
    start, end, flush = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True), _flush_buffer()
    torch.cuda.synchronize()
    _driver().cuCtxResetPersistingL2Cache()
    flush.zero_()
    start.record()
    result = call()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end), result


class Stopwatch:
    """Times models on one set of input tensors. Inputs and weights are put back outside the timed span."""

    def __init__(self, runner: ModelRunner, probe: Probe, effects: Effects, frozen_weights: bool) -> None:
        self.runner, self.probe, self.effects, self.frozen_weights = runner, probe, effects, frozen_weights
        self.inputs = runner.inputs(probe)
        self._originals = self._copies()

    def refill(self, probe: Probe) -> None:
        self.probe, self._originals = probe, []
        self.inputs = self.runner.refilled(self.inputs, self.runner.inputs(probe))
        self._originals = self._copies()

    def _copies(self) -> Sequence[torch.UntypedStorage]:
        return [tensor.untyped_storage().clone() for tensor in tensors_in(self.inputs) if self.effects.on_inputs]

    def reset(self, model: torch.nn.Module) -> None:
        for tensor, original in zip(tensors_in(self.inputs), self._originals, strict=False):
            tensor.untyped_storage().copy_(original)
        if not self.frozen_weights:
            model.load_state_dict(self.runner.weights(self.probe))
        self.runner.restore(model, self.effects.on_state, self.probe)

    @torch.no_grad()
    def once(self, model: torch.nn.Module, forward: Callable[..., Any]) -> float:
        self.reset(model)
        return time_once(lambda: forward(*self.inputs), self.runner.device)[0]

    @torch.no_grad()
    def once_observed(self, model: torch.nn.Module, forward: Callable[..., Any]) -> tuple[float, CallResult]:
        self.reset(model)
        before = self.runner.snapshot(model, self.inputs)
        seed_everything(self.probe.call_seed)
        time_ms, output = time_once(lambda: forward(*self.inputs), self.runner.device)
        return time_ms, self.runner.outcome(model, self.inputs, output, before)

    @torch.no_grad()
    def peak_bytes(self, model: torch.nn.Module, forward: Callable[..., Any]) -> int:
        self.reset(model)
        extra_bytes = extra_memory(self.runner.device)
        forward(*self.inputs)
        return extra_bytes()

    def round(self, model: torch.nn.Module, forward: Callable[..., Any]) -> list[float]:
        """The first call takes memory back from the driver, so it only says how many calls fill a round."""
        warm_up_ms = self.once(model, forward)
        count = min(max(int(ROUND_MS / max(warm_up_ms, 1e-3)), FEWEST_CALLS), MOST_CALLS)
        return [self.once(model, forward) for _ in range(count)]
