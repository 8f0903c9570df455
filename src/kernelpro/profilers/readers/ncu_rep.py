"""Nsight Compute's own report files, read with NVIDIA's `ncu_report`."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path
from typing import Any

from kernelpro.profilers.readers.counters import OPCODES, Counters
from kernelpro.records import InputError

MAGIC = b"NVR\0"
# The source line that a finding points to is the one with the most of a counter, among the instructions that match.
_LINES = {
    "load": ("inst_executed", r"\bLDG"),
    "scattered": ("derived__memory_l2_theoretical_sectors_global_excessive", ""),
    "transposed": ("derived__memory_l1_wavefronts_shared_excessive", ""),
    "atomic": ("inst_executed", r"\b(ATOM|RED)"),
    "spill": ("inst_executed", r"\b(LDL|STL)"),
    "fp64": ("inst_executed", r"\bD(FMA|MUL|ADD)"),
    "dot": ("inst_executed", r"\b(FFMA|HMMA)"),
    "barrier": ("inst_executed", r"\bBAR"),
}


def read_report(path: Path, origin: str) -> list[Counters]:
    try:
        import ncu_report
    except ImportError:
        raise InputError(f"{origin} can be read only with NVIDIA's package: pip install ncu-report") from None

    _check_complete(path, origin)
    try:
        report = ncu_report.load_report(str(path))
        launches = [_counters(action) for stream in report for action in stream]
    except (OSError, RuntimeError, AttributeError, IndexError) as error:
        raise InputError(
            f"{origin} is a damaged Nsight Compute report, or newer than ncu-report reads: {error}"
        ) from None
    if not launches:
        raise InputError(f"{origin} is an Nsight Compute report that holds no kernel")
    return launches


def _check_complete(path: Path, origin: str) -> None:
    """NVIDIA's reader silently drops what is cut off. A report is a header, then blocks that state their own size."""
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(len(MAGIC))
        position = file.seek(int.from_bytes(file.read(4), "little"), 1)
        while position < size:
            length = int.from_bytes(file.read(4), "little")
            payload = _integer_field(file.read(min(length, size)), 5)
            position = file.seek(position + 4 + length + payload)
    if position > size:
        raise InputError(
            f"{origin} is a truncated Nsight Compute report: it has {size:,} of at least {position:,} bytes"
        )


def _integer_field(message: bytes, number: int) -> int:
    """From a protocol buffer whose fields are integers and nested messages."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = shift = 0
        while position < len(message):
            value |= (message[position] & 0x7F) << shift
            position, shift = position + 1, shift + 7
            if message[position - 1] < 0x80 or shift > 49:
                break
        return value

    while position < len(message):
        tag, value = varint(), varint()
        if tag == number << 3:
            return value
        position += value if tag & 7 == 2 else 0
    return 0


def _counters(action: Any) -> Counters:
    values = {name: action[name].value() for name in action.metric_names()}
    numbers = {
        name: float(value) for name, value in values.items() if isinstance(value, int | float) and value == value
    }
    opcodes = {opcode: count for opcode, count in _instances(action, OPCODES, names=True) if count}
    lines = {}
    for topic, (counter, pattern) in _LINES.items():
        weights: Counter[int] = Counter()
        for address, count in _instances(action, counter):
            if count and re.search(pattern, action.sass_by_pc(address)) and (source := action.source_info(address)):
                weights[source.line()] += count
        if weights:
            lines[topic] = weights.most_common(1)[0][0]
    return Counters(action.name(action.NameBase_DEMANGLED), numbers, opcodes=opcodes, lines=lines)


def _instances(action: Any, counter: str, names: bool = False) -> list[tuple[Any, int]]:
    metric = action.metric_by_name(counter)
    if metric is None or not metric.has_correlation_ids():
        return []
    ids = metric.correlation_ids()
    key = ids.as_string if names else ids.as_uint64
    return [(key(index), int(metric.as_double(index))) for index in range(metric.num_instances())]
