"""Run a call on the GPU under torch.profiler, and report the same steps that a dry run estimates."""

from __future__ import annotations

import re
import tempfile
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from kernelpro.hardware import Target
from kernelpro.intercept.internals import below_autograd
from kernelpro.intercept.torch_calls import CallRecorder, Effort
from kernelpro.intercept.triton_launches import watching
from kernelpro.profilers.estimate.call_cost import Tally, Timed, Work, summed
from kernelpro.profilers.estimate.cost import Cost
from kernelpro.profilers.estimate.cuda_cost import CudaWork, costing
from kernelpro.profilers.estimate.values import MOST_WORK, on_real_tensors
from kernelpro.profilers.readers.evidence import bare_name
from kernelpro.profilers.readers.timeline import Activity, Issued, Span, Timeline
from kernelpro.profilers.readers.torch_trace import read_trace
from kernelpro.records import Binary, InputError, Precision, Step

CALL = "kernelpro call"
TRACED_CALLS = 3
CALLS_TO_CAPTURE = 4  # PyTorch's own examples warm up three times
_LIBRARY_KERNEL = re.compile(r"::|<|^void |^(nvjet|cudnn|cutlass|ampere|turing|volta|sm\d+)_")

NewCall = Callable[[], Callable[[], Any]]  # builds the model again, and returns a call of it


def observe(
    call: Callable[[], Any], target: Target, precision: Precision = "match", anew: NewCall | None = None
) -> tuple[Step, ...]:
    """Bytes and FLOPs are counted in one call, and times measured in others. A step that the trace lacks takes 0 ms."""
    flush = torch.empty(4 * target.l2_bytes, dtype=torch.int8, device="cuda")

    def as_the_clock_does() -> None:
        flush.zero_()  # empties L2, and gives the host a head start
        with torch.profiler.record_function(CALL):
            call()
            torch.cuda.synchronize()

    with torch.no_grad():
        counted = count_work(call, target, precision, anew)
        try:
            timeline = read_trace(trace(as_the_clock_does, TRACED_CALLS), "the trace")
        except InputError:  # the machine has no CUPTI, or another tool holds it
            timeline = Timeline(())
    return attributed(timeline, counted, target)


def trace(call: Callable[[], Any], calls: int) -> str:
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=activities) as profiler:
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        return Path(folder, "trace.json").read_text(errors="replace")


def count_work(
    call: Callable[[], Any], target: Target, precision: Precision, anew: NewCall | None = None
) -> list[Timed]:
    """A CUDA graph hides its work, which is therefore counted while a new model captures it."""
    counter = _Counter(target, precision)
    pieces = counter.count(call)
    if counter.missed_replay and anew:
        call = anew()
        for _ in range(CALLS_TO_CAPTURE):
            pieces = counter.count(call)
    return pieces


class _Counter:
    def __init__(self, target: Target, precision: Precision) -> None:
        self.target, self.precision = target, precision
        self.missed_replay = False
        self._graphs: dict[int, list[Work]] = {}

    def count(self, call: Callable[[], Any]) -> list[Timed]:
        tally, graph_class = Tally(self.target, self.precision), torch.cuda.CUDAGraph
        begin, replay, captured = graph_class.capture_begin, graph_class.replay, list[Work]()

        def add(work: Work) -> None:
            work = work if isinstance(work, CudaWork) else replace(work, contents=_from_card)
            (captured.append if torch.cuda.is_current_stream_capturing() else tally.add)(work)

        def begin_and_note(graph: Any, *args: Any, **kwargs: Any) -> None:
            nonlocal captured
            captured = self._graphs[id(graph)] = []
            begin(graph, *args, **kwargs)

        def replay_and_count(graph: Any) -> None:
            replay(graph)
            self.missed_replay |= id(graph) not in self._graphs
            for work in self._graphs.get(id(graph), ()):
                tally.add(work)

        with (
            patch.multiple(graph_class, capture_begin=begin_and_note, replay=replay_and_count),
            watching(add),
            costing(self.target, add, torch.Tensor, run=True),
            below_autograd(),
            CallRecorder(add),
        ):
            call()
        return tally.pieces


def _from_card(tensor: torch.Tensor, effort: Effort) -> torch.Tensor | None:
    """What it holds just after the launch that took it."""
    storage = tensor.untyped_storage()
    if storage.device.type == "meta" or storage.nbytes() > MOST_WORK["little"]:
        return None
    with on_real_tensors():
        whole = tensor.as_strided((storage.nbytes() // tensor.element_size(),), (1,), 0).cpu()
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def attributed(timeline: Timeline, counted: Sequence[Timed], target: Target) -> tuple[Step, ...]:
    """Give each activity's time to the counted kernel or op that it belongs to, or to a step of its own."""
    by_name = defaultdict(list)
    for piece in counted:
        by_name[piece.name].append(piece)
    ops = [replace(op, name=op.name.replace("::", ".")) for op in timeline.ops]
    counted_ops = _outermost([op for op in ops if op.name in by_name])
    other_ops = _outermost(
        [op for op in ops if op.name.startswith("aten.")]
    )  # counting can change how an op decomposes
    runs: dict[str, list[tuple[Activity, float]]] = defaultdict(list)  # each with the gap before it
    busy_until = None
    for activity, asked in _typical_call(timeline):
        if (name := bare_name(activity.name)) not in by_name:
            name = _around(asked, counted_ops) or _around(asked, other_ops) or name.partition("<")[0]
        runs[name].append((activity, max(0, activity.start - (busy_until or activity.start))))
        busy_until = max(busy_until or activity.end, activity.end)
    timed = []
    for name, own in runs.items():
        pieces = by_name.get(name) or [_uncounted(name, activity) for activity, _ in own]
        idle_ms = sum(gap for _, gap in own) / 1e3
        time_ms = sum(activity.end - activity.start for activity, _ in own) / 1e3 + idle_ms
        total = sum(map(_weight, pieces))
        timed += [
            replace(x, time_ms=time_ms * _weight(x) / total, idle_ms=idle_ms * _weight(x) / total) for x in pieces
        ]
    untraced = [piece for piece in counted if piece.name not in runs and (piece.generated or not runs)]
    return summed([*timed, *untraced], target)


def _typical_call(timeline: Timeline) -> Issued:
    """The median of the calls that were traced whole. CUPTI stalls the first, and can drop kernels at either end."""
    issued = timeline.issued()
    spans = [span for span in timeline.ranges if span.name == CALL]
    calls = [[(activity, asked) for activity, asked in issued if s.start <= asked.start <= s.end] for s in spans]
    whole = [call for call in calls if call and len(call) == max(map(len, calls))]
    whole.sort(key=lambda call: max(activity.end for activity, _ in call) - call[0][0].start)
    return whole[(len(whole) - 1) // 2] if whole else ()


def _outermost(ops: list[Span]) -> list[Span]:
    kept: list[Span] = []
    for op in sorted(ops, key=lambda op: (op.start, -op.end)):
        if not kept or op.start >= kept[-1].end:
            kept.append(op)
    return kept


def _around(asked: Span, ops: list[Span]) -> str | None:
    at = bisect_right(ops, asked.start, key=lambda op: op.start)
    return ops[at - 1].name if at and asked.start <= ops[at - 1].end else None


def _weight(piece: Timed) -> float:
    """Pieces of one name share its time as their estimates do."""
    return piece.cost.time_ms + 1e-3


def _uncounted(name: str, activity: Activity) -> Timed:
    """A kernel that the counted call did not launch by itself: a graph replays it, say."""
    is_library = name.startswith("aten.") or _LIBRARY_KERNEL.search(activity.name)
    generated = activity.kind == "kernel" and not is_library
    shape = activity.geometry if generated else None
    binary = Binary(shape.programs, shape.threads, shape.registers, 0, shape.shared_bytes) if shape else None
    return Timed(name, generated, Cost(0, 0, binary=binary))
