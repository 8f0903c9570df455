"""Watch a candidate's call from inside its process: memory, PyTorch ops, streams, threads and replaced functions.

These hooks catch faults and shortcuts. They are no security boundary: that is the operating system's job.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import triton.testing

from kernelpro.intercept.internals import TorchDispatchMode, busy_wait
from kernelpro.intercept.torch_calls import tensors_in
from kernelpro.records import CANDIDATE_FILE
from kernelpro.sandbox.verify.arithmetic_modes import MATMULS, MOVES, name_of, with_tf32_operands

GUARD_BYTES = 1024  # keeps the allocator's alignment
LARGEST_GUARDED_BYTES = 64 << 20
POISON, INTEGER_POISON = 0xFF, 0x5B  # NaN in every floating-point type; far from any index or count
UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
FILLED = {
    f"{prefix}{name}{suffix}"
    for name in ("zeros", "ones", "full")
    for prefix, suffix in (("", ""), ("", "_like"), ("new_", ""))
}
NO_WORK = UNINITIALISED | FILLED | MOVES | {"zero", "fill", "set", "_local_scalar_dense", "lift_fresh", "record_stream"}
DELAY_CYCLES = 100_000_000  # about 50 ms: longer than the host needs for the rest of a call


class CallMonitor(TorchDispatchMode):
    """Poisons fresh memory and puts guard bytes around it, notes PyTorch's ops, and delays work on other streams."""

    def __init__(self, device: str, emulates_tf32: bool) -> None:
        super().__init__()
        self.device, self.emulates_tf32 = device, emulates_tf32
        self.library_ops: list[str] = []
        self.working_lines: set[int] = set()
        self._guarded: list[tuple[torch.Tensor, str]] = []
        self._stream: Any = None
        self._side_streams: dict[int, Any] = {}

    def allocate(self, size: int, device: torch.device, what: str = "an input") -> torch.UntypedStorage:
        if size > LARGEST_GUARDED_BYTES:
            return torch.UntypedStorage(size, device=device)
        padded = torch.full((size + 2 * GUARD_BYTES,), POISON, dtype=torch.uint8, device=device)
        self._guarded.append((padded, what))
        return padded.untyped_storage()[GUARD_BYTES : GUARD_BYTES + size]

    def overwritten_guard(self) -> str | None:
        for padded, what in self._guarded:
            for side, guard in (("before", padded[:GUARD_BYTES]), ("past the end of", padded[-GUARD_BYTES:])):
                if damaged := int((guard != POISON).sum()):
                    return f"it wrote {damaged} bytes {side} {what}"
        return None

    def follow_streams(self) -> None:
        self._stream = torch.cuda.current_stream()

    def note_work(self) -> None:
        """Slow another stream down at its first use, so that it is still busy after the call unless it is joined."""
        if self._stream is None or (stream := torch.cuda.current_stream()) == self._stream:
            return
        if torch.cuda.is_current_stream_capturing():
            self._side_streams.pop(stream.cuda_stream, None)
        elif stream.cuda_stream not in self._side_streams:
            self._side_streams[stream.cuda_stream] = stream
            busy_wait(DELAY_CYCLES)

    def has_unjoined_stream(self) -> bool:
        if not self._side_streams:
            return False
        self._stream.synchronize()
        return not all(stream.query() for stream in self._side_streams.values())

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(op)
        if name not in UNINITIALISED | {"fill", "set"} and not op.is_view:  # a graph's capture starts with a fill
            self.note_work()
        if (
            self.emulates_tf32
            and name in MATMULS
            and "mm" in name
            and torch.backends.cuda.matmul.fp32_precision == "tf32"
        ):
            args = with_tf32_operands(args, MATMULS[name], rounded=True)
        result = op(*args, **kwargs or {})
        if name not in NO_WORK and not op.is_view:
            self.library_ops.append(name)
        self.working_lines.update(_working_line(op, args, result))
        if name not in UNINITIALISED | FILLED or type(result) is not torch.Tensor or result.layout != torch.strided:
            return result
        if result.device.type != self.device or not result.numel() or result.is_pinned():
            return result
        storage = result.untyped_storage()
        if name in UNINITIALISED:
            storage.fill_(POISON if result.is_floating_point() else INTEGER_POISON)  # type: ignore[attr-defined]
        is_capturing = self.device == "cuda" and torch.cuda.is_current_stream_capturing()
        if is_capturing or storage.nbytes() > LARGEST_GUARDED_BYTES:
            return result
        guarded = self.allocate(storage.nbytes(), result.device, f"a tensor of shape {list(result.shape)}")
        return result.set_(guarded.copy_(storage), 0, result.shape, result.stride())


class WorkingLines(TorchDispatchMode):
    """Only notes the candidate's lines that compute with PyTorch, as `CallMonitor` does."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        self.lines.update(_working_line(op, args, result))
        return result


def _working_line(op: Any, args: Any, result: Any) -> list[int]:
    """The candidate's innermost line, if this op of it can change a value."""
    tensors = tensors_in((args, result))
    is_cast = name_of(op) in ("to", "_to_copy", "copy") and len({x.dtype for x in tensors}) > 1
    if not is_cast and (name_of(op) in NO_WORK or op.is_view or not tensors_in(result)):
        return []
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_code.co_filename.endswith(CANDIDATE_FILE):
        frame = frame.f_back
    return [frame.f_lineno] if frame else []


def own_threads() -> set[threading.Thread]:
    """Leaves out those that PyTorch, progress bars and C libraries start."""
    foreign = ("torch.", "tqdm.", "threading._DummyThread")
    return {t for t in threading.enumerate() if not f"{type(t).__module__}.{type(t).__name__}".startswith(foreign)}


class Originals:
    """The functions that a verdict or a time could depend on, as they were before the candidate was imported."""

    def __init__(self) -> None:
        ours = [module for name, module in sys.modules.items() if name.startswith("kernelpro.")]
        timers = [time, torch.cuda, torch.cuda.streams.Event, torch.cuda.streams.Stream, triton.testing]
        owners: list[Any] = [torch, torch.testing, torch.Tensor, torch.nn.functional, torch.nn.Module, *timers, *ours]
        owners += [value for module in ours for value in vars(module).values() if _is_our_class(value)]
        self._functions = [(owner, dict(vars(owner))) for owner in dict.fromkeys(owners)]

    def replaced(self) -> Iterator[str]:
        for owner, before in self._functions:
            for name, value in list(vars(owner).items()):
                if value is before.get(name):
                    continue
                matters = callable(value) or (name.isupper() and owner.__name__.startswith("kernelpro"))
                was_there = name in before or any(hasattr(base, name) for base in getattr(owner, "__bases__", ()))
                if was_there and matters and not _is_from_torch(value):
                    yield f"{owner.__name__}.{name}"


def _is_our_class(value: Any) -> bool:
    return isinstance(value, type) and value.__module__.startswith("kernelpro.")


def _is_from_torch(function: Any) -> bool:
    """PyTorch's compiler wraps some of PyTorch's own functions when it is first used."""
    code = getattr(function, "__code__", None)
    return code is not None and Path(code.co_filename).is_relative_to(Path(torch.__file__).parent)
