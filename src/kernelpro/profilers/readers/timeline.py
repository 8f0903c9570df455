"""What ran on the GPU and what the host did meanwhile, whichever tool recorded it. Times are in microseconds."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Literal

from kernelpro.profilers.readers.evidence import Evidence, launch_metrics

PAUSE_US = 1000  # a longer gap is the program doing something else, such as loading or compiling
LAUNCH_US = 5  # from the host's call to the kernel's start
MOST_PHASES = 32
_POINTWISE = re.compile(r"elementwise|^cupy_(?!.*(sum|max|min|scan|sort))|^triton_poi_", re.IGNORECASE)
_SYNC = re.compile(r"cu(da)?(Device|Stream|Event|Ctx)Synchronize")


@dataclass(frozen=True, slots=True)
class Geometry:
    programs: int
    threads: int
    registers: int
    shared_bytes: int
    local_bytes: int | None = None


@dataclass(frozen=True, slots=True)
class Activity:
    """A kernel, a copy or a graph replay on the GPU."""

    kind: Literal["kernel", "graph", "to_device", "to_host", "on_device"]
    name: str
    start: float
    end: float
    correlation: int | None = None  # shared with the host's call that asked for it
    bytes: int = 0
    pageable: bool = False
    geometry: Geometry | None = None


@dataclass(frozen=True, slots=True)
class Span:
    """A stretch of the host's time: a CUDA call, a PyTorch op or a range that the program named."""

    name: str
    start: float
    end: float
    correlation: int | None = None


Issued = Sequence[tuple[Activity, Span]]


@dataclass(frozen=True)
class Timeline:
    activities: tuple[Activity, ...]
    calls: tuple[Span, ...] = ()
    ranges: tuple[Span, ...] = ()
    ops: tuple[Span, ...] = ()
    arch: int | None = None
    cores: int | None = None

    def issued(self) -> Issued:
        """Each activity with the call that asked for it, in the host's order."""
        calls = {call.correlation: call for call in self.calls if call.correlation is not None}
        pairs = [(a, calls.get(a.correlation or -1) or Span("", a.start, a.start)) for a in self.activities]
        return sorted(pairs, key=lambda pair: (pair[1].start, pair[0].start))


def kernel_evidence(timeline: Timeline) -> list[Evidence]:
    """One for each kernel name, longest first, with the launch shape of its longest run."""
    groups = defaultdict(list)
    for activity in timeline.activities:
        if activity.kind == "kernel":
            groups[activity.name].append(activity)
    found = []
    for name, runs in groups.items():
        metrics = {"time_ms": sum(run.end - run.start for run in runs) / 1e3, "launches": len(runs)}
        shape = max(runs, key=lambda run: run.end - run.start).geometry
        if shape and shape.threads > 0 and timeline.arch and timeline.cores:
            sizes = (shape.programs, shape.threads, shape.registers, shape.shared_bytes)
            metrics |= launch_metrics(timeline.arch, timeline.cores, *sizes)
        if shape and shape.local_bytes is not None:
            metrics["local_bytes"] = shape.local_bytes
        found.append(Evidence(name, metrics, "timed"))
    return sorted(found, key=lambda evidence: -evidence["time_ms"])


def stretches(timeline: Timeline) -> list[Evidence]:
    """The whole timeline, then each phase that the program named: a short phase's trouble is lost in the whole."""
    issued = timeline.issued()
    starts = [call.start for _, call in issued]
    syncs = sorted((call for call in timeline.calls if _SYNC.match(call.name)), key=lambda call: call.start)
    phases: dict[str, list[slice]] = defaultdict(list)
    for span in sorted(timeline.ranges, key=lambda span: span.start):
        parts = phases[re.sub(r"[\s#_]*\d+$", "", span.name) or span.name]  # "step 1" and "step 2" are one phase
        first = max(bisect_left(starts, span.start), parts[-1].stop if parts else 0)
        if (last := bisect_right(starts, span.end)) > first:
            parts.append(slice(first, last))
    whole = _stretch("", [issued], syncs)
    largest = sorted(phases.items(), key=lambda phase: sum(part.start - part.stop for part in phase[1]))[:MOST_PHASES]
    named = [_stretch(name, [issued[part] for part in parts], syncs) for name, parts in largest if parts]
    return [whole, *(phase for phase in named if phase["time_ms"] >= 0.01 * whole["time_ms"])]


def _stretch(name: str, parts: Sequence[Issued], syncs: list[Span]) -> Evidence:
    total = dict.fromkeys(("time_ms", "starved_ms", "syncs", "read_backs", "sync_wait_ms", "sync_idle_ms"), 0.0)
    for part in parts:
        _add_waits(total, part, syncs)
    activities = [activity for part in parts for activity, _ in part]
    copies = [activity for activity in activities if activity.kind in ("to_device", "to_host")]
    runs = (groupby((activity for activity, _ in part), key=_is_pointwise) for part in parts)
    chains = [[a.end - a.start for a in run] for groups in runs for pointwise, run in groups if pointwise]
    metrics = total | {
        "kernels": sum(activity.kind == "kernel" for activity in activities),
        "graph_launches": sum(activity.kind == "graph" for activity in activities),
        "copies": len(copies),
        "copy_ms": sum(copy.end - copy.start for copy in copies) / 1e3,
        "copy_bytes": sum(copy.bytes for copy in copies),
        "pageable_bytes": sum(copy.bytes for copy in copies if copy.pageable),
        "chain_kernels": max(map(len, chains), default=0),
        "chain_saving_ms": sum(sum(times) - max(times) for times in chains) / 1e3,
    }
    return Evidence(name, metrics, "timed")


def _add_waits(total: dict[str, float], part: Issued, syncs: list[Span]) -> None:
    """Put the gap after each activity down to a wait by the host, or to a launch that came too late."""
    busy_until = part[0][0].start
    for (activity, call), (following, next_call) in zip(part, [*part[1:], part[-1]], strict=True):
        running = max(0, activity.end - max(busy_until, activity.start))
        busy_until = max(busy_until, activity.end)
        gap = min(PAUSE_US, max(0, following.start - busy_until))
        total["time_ms"] += (running + gap) / 1e3
        first, last = (bisect_left(syncs, at, key=attrgetter("start")) for at in (call.start, next_call.start))
        waits = syncs[first:last]
        reads_back = activity.kind == "to_host" and bool(waits or activity.pageable)  # such a copy blocks the host
        if reads_back or (waits and activity.kind != "to_device"):
            total["syncs"] += 1
            total["read_backs"] += reads_back
            total["sync_wait_ms"] += sum(wait.end - wait.start for wait in waits + [call] * reads_back) / 1e3
            total["sync_idle_ms"] += gap / 1e3
        elif gap < PAUSE_US and activity.kind == following.kind == "kernel" and next_call.end > busy_until - LAUNCH_US:
            total["starved_ms"] += gap / 1e3


def _is_pointwise(activity: Activity) -> bool:
    return activity.kind == "kernel" and bool(_POINTWISE.search(activity.name))
