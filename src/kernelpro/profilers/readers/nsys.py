"""Nsight Systems' SQLite export."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from kernelpro.profilers.readers.timeline import Activity, Geometry, Span, Timeline
from kernelpro.records import InputError

MAGIC = b"SQLite format 3\0"
_TO_DEVICE, _TO_HOST = (1, 3, 11), (2, 4, 12)  # ENUM_CUDA_MEMCPY_OPER, with arrays and unified memory
_PAGEABLE = 0


def read_sqlite(path: Path, origin: str) -> Timeline:
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro&immutable=1", uri=True)) as database:
            database.row_factory = sqlite3.Row
            return _Export(database).timeline(origin)
    except (sqlite3.DatabaseError, IndexError, TypeError) as error:
        raise InputError(f"{origin} is a truncated or damaged Nsight Systems export: {error}") from None


class _Export:
    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database
        self.tables = {row["name"] for row in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        self.strings = {row["id"]: row["value"] for row in self.rows("StringIds")}

    def rows(self, table: str) -> Iterator[sqlite3.Row]:
        """An export has only the tables that it has rows for."""
        return self.database.execute(f"SELECT * FROM {table}") if table in self.tables else iter(())

    def timeline(self, origin: str) -> Timeline:
        if "StringIds" not in self.tables:
            raise InputError(f"{origin} is an SQLite database, but not an Nsight Systems export")
        activities = tuple(self.activities())
        if not activities:
            raise InputError(f"{origin} holds no CUDA kernels or copies: record it with `nsys profile -t cuda`")
        calls = [
            Span(self.strings.get(row["nameId"], ""), *_times(row), _correlation(row, "globalTid"))
            for row in self.rows("CUPTI_ACTIVITY_KIND_RUNTIME")
        ]
        ranges = [
            Span(row["text"] or self.strings.get(row["textId"], ""), *_times(row))
            for row in self.rows("NVTX_EVENTS")
            if row["end"] is not None and not row["domainId"]  # other domains are libraries' own
        ]
        card = dict(next(self.rows("TARGET_INFO_GPU"), {}))
        arch = card["computeMajor"] * 10 + card["computeMinor"] if "computeMajor" in card else None
        return Timeline(activities, tuple(calls), tuple(ranges), (), arch, card.get("smCount"))

    def activities(self) -> Iterator[Activity]:
        for row in self.rows("CUPTI_ACTIVITY_KIND_KERNEL"):
            geometry = Geometry(
                row["gridX"] * row["gridY"] * row["gridZ"],
                row["blockX"] * row["blockY"] * row["blockZ"],
                row["registersPerThread"],
                row["staticSharedMemory"] + row["dynamicSharedMemory"],
                row["localMemoryPerThread"],
            )
            name = self.strings.get(row["demangledName"]) or self.strings.get(row["shortName"], "unnamed")
            yield Activity("kernel", name, *_times(row), _correlation(row), geometry=geometry)
        for row in self.rows("CUPTI_ACTIVITY_KIND_MEMCPY"):
            copy = row["copyKind"]
            facts = (*_times(row), _correlation(row), row["bytes"], _PAGEABLE in (row["srcKind"], row["dstKind"]))
            yield Activity(
                "to_device" if copy in _TO_DEVICE else "to_host" if copy in _TO_HOST else "on_device", "copy", *facts
            )
        for row in self.rows("CUPTI_ACTIVITY_KIND_MEMSET"):
            yield Activity("on_device", "memset", *_times(row), _correlation(row), row["bytes"])
        for row in self.rows("CUPTI_ACTIVITY_KIND_GRAPH_TRACE"):
            yield Activity("graph", "graph", *_times(row), _correlation(row))


def _times(row: sqlite3.Row) -> tuple[float, float]:
    return row["start"] / 1e3, row["end"] / 1e3


def _correlation(row: sqlite3.Row, process: str = "globalPid") -> int | None:
    """Each process counts its own. The low 24 bits of a global id are the thread."""
    return None if row["correlationId"] is None else ((row[process] or 0) >> 24 << 32) | row["correlationId"]
