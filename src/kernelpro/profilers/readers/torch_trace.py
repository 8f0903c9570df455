"""The Chrome trace that `torch.profiler` writes."""

from __future__ import annotations

import json
import math
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from kernelpro.profilers.readers.timeline import Activity, Geometry, Span, Timeline
from kernelpro.records import InputError

_COPIES = ("gpu_memcpy", "gpu_memset", "memcpy", "memset")
_CALLS = ("cuda_runtime", "cuda_driver", "runtime")
_READ: dict[str, Any] = {}  # stands for every event in the parsed trace


def read_trace(text: str, origin: str, progress: Callable[[float], None] | None = None) -> Timeline:
    """Events are converted as they are parsed, since as dictionaries they take five times the file's size."""
    found: dict[str, list[Any]] = defaultdict(list)
    seen, total = 0, max(1, text.count('"ph"'))

    def convert(event: dict[str, Any]) -> dict[str, Any]:
        nonlocal seen
        if "ph" not in event:
            return event
        if (seen := seen + 1) % 1024 == 0 and progress:
            progress(seen / total)
        if event["ph"] == "X" and (record := _record(category := str(event.get("cat")).lower(), event)):
            found[category].append(record)
        return _READ

    try:
        trace = json.loads(text, strict=False, object_hook=convert)
        events = trace.get("traceEvents") if isinstance(trace, dict) else trace
        if not isinstance(events, list) or not all(isinstance(event, dict) for event in events):
            raise InputError(f"{origin} is JSON, but not a torch.profiler trace: it has no traceEvents")
        timeline = _timeline(found, trace.get("deviceProperties") if isinstance(trace, dict) else None)
    except InputError:
        raise
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{origin} is truncated or damaged JSON: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{origin} is a damaged torch.profiler trace: an event has no valid {error}") from None
    if not timeline.activities:
        raise InputError(f"{origin} holds no CUDA kernels or copies: record it with ProfilerActivity.CUDA")
    return timeline


def _record(category: str, event: dict[str, Any]) -> Activity | Span | None:
    if category == "kernel":
        return Activity("kernel", *_facts(event), geometry=_geometry(event))
    if category in _COPIES:
        return _copy(event)
    return Span(*_facts(event)) if category in (*_CALLS, "user_annotation", "cpu_op") else None


def _timeline(found: dict[str, list[Any]], cards: list[dict[str, Any]] | None) -> Timeline:
    def joined(*categories: str) -> tuple[Any, ...]:
        return tuple(record for category in categories for record in found[category])

    card = cards[0] if cards else {}
    arch = card["computeMajor"] * 10 + card["computeMinor"] if "computeMajor" in card else None
    records = joined("kernel", *_COPIES), joined(*_CALLS), joined("user_annotation"), joined("cpu_op")
    return Timeline(*records, arch, card.get("numSms"))


def _facts(event: dict[str, Any]) -> tuple[str, float, float, int | None]:
    name, start = sys.intern(str(event["name"])), float(event["ts"])
    return name, start, start + float(event.get("dur", 0)), event.get("args", {}).get("correlation")


def _geometry(event: dict[str, Any]) -> Geometry | None:
    launch = event.get("args", {})
    if not {"grid", "block", "registers per thread", "shared memory"} <= set(launch):
        return None
    sizes = (math.prod(launch["grid"]), math.prod(launch["block"]))
    return Geometry(*sizes, launch["registers per thread"], launch["shared memory"])


def _copy(event: dict[str, Any]) -> Activity:
    name, size = event["name"], int(event.get("args", {}).get("bytes", 0))
    if "HtoD" in name or "DtoH" in name:
        return Activity("to_device" if "HtoD" in name else "to_host", *_facts(event), size, "Pageable" in name)
    return Activity("on_device", *_facts(event), size)
