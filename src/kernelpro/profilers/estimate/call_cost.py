"""Put a call's launches and PyTorch ops on a timeline, and sum them into steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kernelpro.hardware import Target
from kernelpro.intercept.torch_calls import LibraryCall, storage_id
from kernelpro.intercept.triton_launches import Launch, tensor_of
from kernelpro.profilers.estimate.cost import Cost
from kernelpro.profilers.estimate.cuda_cost import CudaWork
from kernelpro.profilers.estimate.kernel_cost import kernel_cost
from kernelpro.profilers.estimate.library_cost import library_cost
from kernelpro.profilers.roofline import classify, distinct_bytes
from kernelpro.records import Finding, Precision, Step

LIBRARY_HOST_US = 14.0  # to issue one PyTorch op, with the Python around it
DRIVER_US = 5.0  # to launch one kernel
HEAD_START_US = 60.0  # the host runs ahead while the GPU flushes L2 for the timer
GAP_US = 1.5  # between two kernels on the GPU
MOST_COSTED = 64  # launches told apart by their integers; after that, a loop's counter makes no new one
SYNC_US = 12.0

Work = Launch | CudaWork | LibraryCall


@dataclass(frozen=True)
class HostTime:
    """What the host spends before a call's first launch, and on each launch of a generated kernel."""

    call_us: float = 0.0
    launch_us: float = 20.0  # through Triton's own `kernel[grid](...)`


# From benchmarks/host_time.py: a kernel file that replays its launches takes 20 µs for one, and 8 for each further one.
REPLAYED = HostTime(12.0, 8.0 + DRIVER_US)


@dataclass(frozen=True)
class Recording:
    work: tuple[Work, ...]
    output: Any = None
    findings: tuple[Finding, ...] = ()
    host_reads: bool = False  # other values might have led to other work
    peak_bytes: int = 0
    temporaries: frozenset[int] = frozenset()  # the storages that the call made
    host: HostTime = HostTime()

    @property
    def launches(self) -> tuple[Launch, ...]:
        return tuple(piece for piece in self.work if isinstance(piece, Launch))


@dataclass(frozen=True)
class Timed:
    name: str
    generated: bool
    cost: Cost
    time_ms: float = 0.0
    idle_ms: float = 0.0
    handed_bytes: float = 0.0


class Tally:
    """Costs one call's work piece by piece, in its order. It keeps no tensor alive."""

    def __init__(self, target: Target, precision: Precision) -> None:
        self._target, self._precision = target, precision
        self._launch_costs: dict[Any, Cost] = {}
        self._written: set[int] = set()
        self.pieces: list[Timed] = []

    def add(self, piece: Work) -> None:
        if isinstance(piece, CudaWork):  # which of its tensors it reads is not known
            self.pieces.append(Timed(piece.name, True, piece.cost))
            return
        if isinstance(piece, LibraryCall):
            cost, reads, writes = library_cost(piece, self._target, self._precision), piece.inputs, piece.outputs
        else:
            cost = self._launch_cost(piece)
            tensors = {at: tensor for at, value in enumerate(piece.values) if (tensor := tensor_of(value)) is not None}
            reads = [tensor for at, tensor in tensors.items() if at not in cost.stored]
            writes = [tensor for at, tensor in tensors.items() if at in cost.stored]
        handed = sum(distinct_bytes(tensor) for tensor in reads if storage_id(tensor) in self._written)
        self._written.update(map(storage_id, writes))
        self.pieces.append(
            Timed(piece.name, isinstance(piece, Launch), cost, handed_bytes=min(handed, cost.bytes_moved))
        )

    def _launch_cost(self, launch: Launch) -> Cost:
        """Launches that a Python loop repeats are worked out once."""
        known = self._launch_costs
        tensors = [tensor for tensor in map(tensor_of, launch.values) if tensor is not None]
        numbers: list[Any] = [value for value in launch.values if isinstance(value, int)]
        numbers += [(storage_id(t), t.storage_offset()) for t in tensors if not t.is_floating_point()]
        sizes = tuple((tensor.shape, tensor.stride()) for tensor in tensors)
        key = (launch.ttgir, launch.ttir, launch.grid, sizes, *(numbers if len(known) < MOST_COSTED else ()))
        if key not in known:
            known[key] = kernel_cost(launch, self._target)
        return known[key]


def estimate(recording: Recording, target: Target, precision: Precision = "match") -> tuple[Step, ...]:
    tally = Tally(target, precision)
    for work in recording.work:
        tally.add(work)
    timed: list[Timed] = []
    host_us, gpu_us = recording.host.call_us - HEAD_START_US, 0.0
    for piece in tally.pieces:
        cost = piece.cost
        host_us += (recording.host.launch_us if piece.generated else LIBRARY_HOST_US) + DRIVER_US * (cost.kernels - 1)
        idle_us = max(0, host_us - gpu_us)
        time_us = idle_us + cost.time_ms * 1e3 + GAP_US * cost.kernels + (0 if timed else target.launch_us - GAP_US)
        gpu_us += time_us
        if cost.waits:
            host_us = gpu_us + SYNC_US
        timed.append(replace(piece, time_ms=time_us / 1e3, idle_ms=idle_us / 1e3))
    return summed(timed, target)


def summed(timed: Sequence[Timed], target: Target) -> tuple[Step, ...]:
    """One step for each name, in order of first use, with the compiled code of its longest launch."""
    groups = defaultdict(list)
    for entry in timed:
        groups[entry.name].append(entry)
    steps = []
    for name, group in groups.items():
        time_ms, moved = sum(entry.time_ms for entry in group), sum(entry.cost.bytes_moved for entry in group)
        busy_ms, elapsed = sum(entry.cost.busy_ms for entry in group), max(time_ms, 1e-9)
        longest = max(group, key=lambda entry: entry.time_ms - entry.idle_ms)
        step = Step(
            name,
            generated=longest.generated,
            time_ms=time_ms,
            launches=len(group),
            bytes_moved=int(moved),
            flops=int(sum(entry.cost.flops for entry in group)),
            bound=classify(moved / target.copy_tbps / 1e9 / elapsed, busy_ms / elapsed),
            binary=longest.cost.binary,
            idle_ms=sum(entry.idle_ms for entry in group),
            instructions=int(sum(entry.cost.instructions for entry in group)),
            operands=longest.cost.operands,
            syncs=sum(entry.cost.waits for entry in group),
            handed_bytes=int(sum(entry.handed_bytes for entry in group)),
            host_bytes=int(sum(entry.cost.host_bytes for entry in group)),
            guessed_lines=tuple(sorted({line for entry in group for line in entry.cost.guessed_lines})),
        )
        steps.append(step)
    return tuple(steps)
