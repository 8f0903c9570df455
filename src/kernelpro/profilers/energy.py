"""Joules for a call: measured with NVML's energy counter, or modelled from its steps for ranking."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from kernelpro.profilers.readers import sass
from kernelpro.records import Node, Step

# Picojoules. The first four are the KernelPro paper's weights (arXiv 2606.26453); the last is assumed.
_DRAM_BYTE, _WASTED_SECTOR, _LOCAL_SECTOR, _INSTRUCTION, _TENSOR_FLOP = 20, 100, 80, 3, 0.5
TIME_SLACK = 1.02  # of the best time, within which energy decides
SETTLING = 0.25  # of a window, spent on its arm before counting, while the power follows the change of load


class NoEnergyCounter(RuntimeError):
    """This machine cannot measure energy. The message says why."""


@dataclass(frozen=True)
class EnergyReading:
    """By arm, the median over windows for one call. `joules` is the whole card's draw, idle power included."""

    joules: dict[str, float]
    spread_joules: dict[str, float]  # half the range over windows
    above_idle_joules: dict[str, float]
    idle_watts: float


@dataclass(frozen=True)
class EnergyMeter:
    read_joules: Callable[[], float]
    synchronize: Callable[[], None]
    now: Callable[[], float] = time.perf_counter


def proxy_joules(steps: Iterable[Step]) -> float:
    """For ordering kernels of equal time. It leaves static power out, so it does not predict a meter's reading."""
    picojoules = 0.0
    for step in steps:
        threads_instructions = step.instructions * 32 or step.bytes_moved * 2  # a library kernel: 8 for each float
        picojoules += _DRAM_BYTE * step.bytes_moved + _INSTRUCTION * threads_instructions
        picojoules += step.flops * (_INSTRUCTION / 2 if step.operands in ("fp32", "fp64") else _TENSOR_FLOP)
        if binary := step.binary:
            picojoules += _WASTED_SECTOR * step.bytes_moved / 32 * (1 / (binary.sector_use or 1) - 1)
            warps = binary.programs * step.launches * binary.threads / 32
            picojoules += _LOCAL_SECTOR * 4 * warps * sass.count(binary.opcodes, "LDL", "STL")
    return picojoules / 1e12


def most_frugal(nodes: Iterable[Node]) -> Node:
    """Of the nodes within 2% of the best time, the one of least energy. Measured and modelled never mix."""
    timed = [(node, node.measurement) for node in nodes if node.measurement]
    best_ms = min(measurement.time_ms for _, measurement in timed)
    close = [(node, measurement) for node, measurement in timed if measurement.time_ms <= best_ms * TIME_SLACK]
    measured = all(measurement.joules is not None for _, measurement in close)
    ranked = [((m.joules if measured else m.proxy_joules) or float("inf"), m.time_ms, node) for node, m in close]
    return min(ranked, key=lambda entry: entry[:2])[2]


def measure_energy(
    arms: Mapping[str, Callable[[], Any]], window_s: float = 2.0, rounds: int = 5, meter: EnergyMeter | None = None
) -> EnergyReading:
    """Run the arms in turn, each for `rounds` windows. The counter moves about ten times a second, so a window starts
    and ends on one of its steps, and power over the window is multiplied by the time of a call."""
    if meter is None:
        with nvml_meter() as card:
            return measure_energy(arms, window_s, rounds, card)
    meter.synchronize()
    idle_watts, _ = _window(lambda: None, 1, window_s, meter)
    batches = {name: _batch_size(call, meter) for name, call in arms.items()}
    windows: dict[str, list[tuple[float, float]]] = {name: [] for name in arms}
    for turn in range(rounds):
        for name in list(arms)[:: -1 if turn % 2 else 1]:  # so that warming up favours no arm
            windows[name].append(_window(arms[name], batches[name], window_s, meter))
    joules = {name: [watts * seconds for watts, seconds in found] for name, found in windows.items()}
    return EnergyReading(
        {name: statistics.median(found) for name, found in joules.items()},
        {name: (max(found) - min(found)) / 2 for name, found in joules.items()},
        {name: statistics.median((w - idle_watts) * s for w, s in found) for name, found in windows.items()},
        idle_watts,
    )


def _batch_size(call: Callable[[], Any], meter: EnergyMeter) -> int:
    """Calls that fill about 10 ms, so that reading the counter between batches costs little."""
    for _ in range(2):  # the first one warms up
        start = meter.now()
        call()
        meter.synchronize()
    return max(1, min(1000, int(0.01 / max(meter.now() - start, 1e-6))))


def _window(call: Callable[[], Any], batch: int, window_s: float, meter: EnergyMeter) -> tuple[float, float]:
    """Watts, and seconds for each call."""
    begun, calls, previous = meter.now(), 0, meter.read_joules()
    first: tuple[float, float, int] | None = None
    while True:
        for _ in range(batch):
            call()
        joules = meter.read_joules()  # a slow call, made while the GPU is still working
        meter.synchronize()
        now, calls = meter.now(), calls + batch
        if joules != previous and first and now - first[0] >= window_s:
            return (joules - first[1]) / (now - first[0]), (now - first[0]) / (calls - first[2])
        if joules != previous and not first and now - begun >= SETTLING * window_s:
            first = (now, joules, calls)
        if joules == previous and now - begun > 10 * window_s:
            raise NoEnergyCounter("the GPU's energy counter does not move")
        previous = joules


@contextmanager
def nvml_meter() -> Iterator[EnergyMeter]:
    """The counter of PyTorch's current GPU. NVML numbers cards in its own way, so it is found by its UUID."""
    import pynvml
    import torch

    if not torch.cuda.is_available():
        raise NoEnergyCounter("there is no GPU")
    try:
        pynvml.nvmlInit()
        try:
            card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties().uuid}")
            yield EnergyMeter(lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(card) / 1e3, torch.cuda.synchronize)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise NoEnergyCounter(f"NVML gives no energy counter for this GPU: {error}") from None
