"""Nsight Compute's CSV: the raw page, the details page, and the GUI's export."""

from __future__ import annotations

import csv
import math
import re
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from itertools import islice

from kernelpro.profilers.readers.counters import ACTIVE, ELAPSED, WARP_LATENCY, Counters, stall_counter
from kernelpro.records import InputError

# A table with a row for each launch or metric, or the GUI's, which has a column for each launch.
_HEADER = re.compile(
    r'^(?=.*Kernel Name)(?=.*\bID\b)[^,;\t\n]*([,;\t])|^"?ID"? *([,;\t]) *"?\d+"? *(?:\2|$)', re.MULTILINE
)
_PREFIXES = {"K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_NANOSECONDS = {"ns": 1, "us": 1e3, "µs": 1e3, "ms": 1e6, "s": 1e9}
_NANOSECONDS |= {"nsecond": 1, "usecond": 1e3, "msecond": 1e6, "second": 1e9}
_NUMBER = r"([\d.,]*\d)"
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_ID = re.compile(r"[\d.,]*")
_PLAIN_NUMBER = re.compile(r"\d+(\.\d\d?)?")
_LAUNCH_COLUMNS = ("ID", "Process ID", "Kernel Name", "Grid Size", "Block Size")
_SAMPLED_CHARACTERS = 1 << 21  # in which the decimal mark is looked for
_OPEN_LAUNCHES = 50_000  # of the details page, whose rows may have been sorted so that launches interleave

# The details page names counters by their labels.
_LABELS = {
    "Duration": "gpu__time_duration.sum",
    "Elapsed Cycles": "gpc__cycles_elapsed.max",
    "SM Active Cycles": "sm__cycles_active.avg",
    **dict.fromkeys(("Memory Throughput", "Memory [%]"), f"gpu__compute_memory_throughput.avg.{ELAPSED}"),
    **dict.fromkeys(("Compute (SM) Throughput", "Compute (SM) [%]"), f"sm__throughput.avg.{ELAPSED}"),
    "DRAM Throughput": f"gpu__dram_throughput.avg.{ELAPSED}",
    "L1/TEX Cache Throughput": f"l1tex__throughput.avg.{ACTIVE}",
    "One or More Eligible": f"smsp__issue_active.avg.{ACTIVE}",
    "Local Memory Spilling Requests": "derived__local_spilling_requests",
    "Warp Cycles Per Issued Instruction": WARP_LATENCY,
    "Avg. Active Threads Per Warp": "smsp__thread_inst_executed_per_inst_executed.ratio",
    "Avg. Not Predicated Off Threads Per Warp": "smsp__thread_inst_executed_pred_on_per_inst_executed.ratio",
    "Executed Instructions": "smsp__inst_executed.sum",
    "Block Size": "launch__block_size",
    "Grid Size": "launch__grid_size",
    "Registers Per Thread": "launch__registers_per_thread",
    "Static Shared Memory Per Block": "launch__shared_mem_per_block_static",
    "Dynamic Shared Memory Per Block": "launch__shared_mem_per_block_dynamic",
    "# SMs": "launch__sm_count",
    "Waves Per SM": "launch__waves_per_multiprocessor",
    "Block Limit SM": "launch__occupancy_limit_blocks",
    "Block Limit Registers": "launch__occupancy_limit_registers",
    "Block Limit Shared Mem": "launch__occupancy_limit_shared_mem",
    "Block Limit Warps": "launch__occupancy_limit_warps",
    "Theoretical Occupancy": "sm__maximum_warps_per_active_cycle_pct",
    "Achieved Occupancy": f"sm__warps_active.avg.{ACTIVE}",
}
# Other figures it gives only in the sentences of NVIDIA's own rules. Each of these is a percentage.
_SENTENCES = {
    "excess_sectors": r"excessive sectors \((\d+)% of the total",
    "conflict_share": r"excessive wavefronts \((\d+)% of the total",
    "fp32": r"(\d+)% of this device.s fp32 peak",
    "fp64": r"(?:^FP64 is the highest-utilized pipeline \(|and\s+(?:close to )?(?=\d+% of its fp64))([\d.]+)%",
    "tensor": r"^Tensor.{0,12} is the highest-utilized pipeline \(([\d.]+)%",
}
_STALL_PHRASES = {
    "long_scoreboard": "scoreboard dependency on a L1TEX",
    "short_scoreboard": "scoreboard dependency on a MIO",
    "mio_throttle": "MIO (memory input/output) instruction queue",
    "lg_throttle": "local and global (LG)",
    "tex_throttle": "queue for texture",
    "barrier": "CTA barrier",
    "membar": "memory barrier",
    "drain": "after EXIT",
    "math_pipe_throttle": "execution pipe to be available",
    "wait": "fixed latency execution dependency",
    "no_instruction": "fetch an instruction",
    "imc_miss": "immediate constant cache",
    "branch_resolving": "branch target",
}


def looks_like_csv(text: str) -> bool:
    return bool(_HEADER.search(text))


def read_csv(
    text: str, origin: str, wanted: Collection[str] | None = None, progress: Callable[[float], None] | None = None
) -> Iterator[Counters]:
    """Several outputs may follow one another, as `ncu ... >> file` leaves them. Only `wanted` counters are kept."""
    headers, lines_above, has_metrics = list(_HEADER.finditer(text)), 0, False
    starts = [0, *(header.start() for header in headers), len(text)]
    for header, previous, start, end in zip(headers, starts, starts[1:], starts[2:], strict=False):
        lines_above += text.count("\n", previous, start)
        lines = _lines(text, start, end, progress)
        table = _Table(lines, header[1] or header[2], origin, lines_above, wanted)
        table.open_line = lines_above + text.count("\n", start, end) + 1
        table.decimal_comma = _has_decimal_comma(text[start : min(end, start + _SAMPLED_CHARACTERS)], table.delimiter)
        for launch in table.launches():
            has_metrics |= table.has_metrics
            yield launch
    if not has_metrics:
        raise InputError(f"{origin} has Nsight Compute's header but no metrics under it: it may be truncated")


def _lines(text: str, start: int, end: int, progress: Callable[[float], None] | None) -> Iterator[str]:
    lines = _LINE.finditer(text, start, end)
    while batch := list(islice(lines, 256)):
        yield from (line[0] for line in batch)
        if progress:
            progress(batch[-1].end() / len(text))


def _has_decimal_comma(text: str, delimiter: str) -> bool:
    """ncu follows the locale: a value like 85,71 or 1.234,56 shows that the comma is the decimal mark."""
    cells = re.findall(r'"(\d[\d.,]*)"' if delimiter == "," else r"[;\t]\"?(\d[\d.,]*)", text)
    commas = sum(bool(re.fullmatch(r"[\d.]+,(\d{1,2}|\d{4,})", cell)) for cell in cells)
    return commas > sum(bool(re.fullmatch(r"[\d,]+\.\d{2}", cell)) for cell in cells)


class _Table:
    open_line: int  # the last, if nothing ends it
    decimal_comma: bool

    def __init__(
        self, lines: Iterator[str], delimiter: str, origin: str, lines_above: int, wanted: Collection[str] | None
    ) -> None:
        self.origin, self.delimiter, self.wanted, self.line, self.has_metrics = origin, delimiter, wanted, 0, False
        self.rows = self._rows(lines, lines_above)
        self.header = [cell.strip() for cell in next(self.rows)]

    def _rows(self, lines: Iterator[str], lines_above: int) -> Iterator[list[str]]:
        reader = csv.reader(lines, delimiter=self.delimiter, strict=True, skipinitialspace=True)
        try:
            for row in reader:
                self.line = lines_above + reader.line_num
                if any(map(str.strip, row)) and not row[0].startswith("=="):
                    yield row
        except csv.Error as error:
            line = lines_above + reader.line_num
            raise InputError(f"{self.origin}, line {line}: the CSV is truncated or damaged ({error})") from None

    def launches(self) -> Iterator[Counters]:
        if "Kernel Name" not in self.header:
            return iter(self._by_column())
        return self._details() if "Metric Name" in self.header else self._raw()

    def _records(self, least: int, columns: Collection[str]) -> Iterator[dict[str, str]]:
        """Rows that do not start as ncu's do are the program's own output, or a small table inside a section."""
        places = [
            (name, place)
            for place, name in enumerate(self.header)
            if name in columns or name in (*_LAUNCH_COLUMNS, "CC")
        ]
        for row in self.rows:
            width = len(row)
            record = {name: row[place].strip() for name, place in places if place < width}
            if width >= least and _ID.fullmatch(record.get("ID", record.get("Process ID", ""))):
                yield record
            elif all(cell.strip().isdigit() or not cell for cell in row[:2]) and (
                width > 1 or self.line == self.open_line
            ):
                raise InputError(f"{self.origin}, line {self.line}: truncated after {width} of {least} columns")

    def _raw(self) -> Iterator[Counters]:
        counters = {column: name for column in self.header if _is_counter(name := _name_and_unit(column)[0])}
        kept = {column: name for column, name in counters.items() if self.wanted is None or name in self.wanted}
        kept = kept or dict(islice(counters.items(), 1))  # enough to tell the file from a truncated one
        units = {column: _name_and_unit(column)[1] for column in kept}
        for record in self._records(len(self.header), kept):
            if not record["Kernel Name"]:
                units = record
                continue
            launch = self._launch(record)
            for column, counter in kept.items():
                self._store(launch, counter, units[column], record[column])
            yield launch

    def _details(self) -> Iterator[Counters]:
        value = next((name for name in ("Metric Value", "Average") if name in self.header), None)
        if value is None or "Metric Unit" not in self.header:
            raise InputError(f"{self.origin} lacks the Metric Unit or the Metric Value column")
        launches: dict[tuple[str | None, ...], Counters] = {}
        columns = (value, "Metric Name", "Metric Unit", "Section Name", "Rule Description")
        has_rules = "Rule Name" in self.header
        for record in self._records(self.header.index(value) + 1, columns):
            if (key := tuple(map(record.get, _LAUNCH_COLUMNS))) not in launches:
                if len(launches) >= _OPEN_LAUNCHES:
                    yield from launches.values()
                    launches = {}
                launches[key] = self._launch(record)
            launch, unit = launches[key], record["Metric Unit"]
            self._store(launch, _counter(record["Metric Name"], unit), unit, record[value])
            if has_rules and record.get("Section Name") == "Source Counters":
                launch.metrics.setdefault("sector_use", 1)  # NVIDIA's rules looked, and speak up below if they find any
                launch.metrics.setdefault("conflict_share", 0)
            if sentence := record.get("Rule Description"):
                self._read_sentence(launch, sentence)
        yield from launches.values()

    def _by_column(self) -> list[Counters]:
        rows = {row[0].strip(): [cell.strip() for cell in row[1:]] for row in self.rows}
        if self.line == self.open_line and list(rows)[-1:] < ["sm"]:  # counters are sorted, and the smsp ones come late
            raise InputError(f"{self.origin}, line {self.line}: the export is truncated")
        launches = []
        for column in range(len(list(filter(None, self.header))) - 1):
            record = {label: cells[column] for label, cells in rows.items() if column < len(cells)}
            launches.append(self._launch(record))
            for label, text in record.items():
                self._store(launches[-1], *_name_and_unit(label), text)
        return launches

    def _launch(self, record: dict[str, str]) -> Counters:
        name = record.get("Kernel Name") or record.get("Function Name") or record.get("Demangled Name")
        if not name:
            raise InputError(f"{self.origin}, line {self.line}: the kernel has no name; the file may be truncated")
        launch = Counters(name)
        for column, metric in (("Grid Size", "programs"), ("Block Size", "threads")):
            if (size := _product(record.get(column, ""))) is not None:
                launch.metrics[metric] = size
        if capability := _number(record.get("CC", ""), self.decimal_comma):
            launch.metrics["arch"] = round(capability * 10)
        return launch

    def _store(self, launch: Counters, counter: str, unit: str, text: str) -> None:
        is_wanted = self.wanted is None or counter in self.wanted
        if (is_wanted or not self.has_metrics) and _is_counter(counter):
            value = _number(text, self.decimal_comma)
            if value is not None:
                launch.values.setdefault(counter, value * _scale(unit))
                self.has_metrics = True

    def _read_sentence(self, launch: Counters, sentence: str) -> None:
        for metric, share in _shares_in(sentence):
            launch.metrics[metric] = max(launch.metrics.get(metric, 0), share)
        if waves := re.search(r"only\s(\d+)[.,](\d+)\sfull\swaves", sentence):
            launch.metrics["waves"] = float(f"{waves[1]}.{waves[2]}")
        if "excess_sectors" in launch.metrics:
            launch.metrics["sector_use"] = max(0.01, 1 - launch.metrics.pop("excess_sectors"))
        if stalled := re.search(rf"spends {_NUMBER} cycles being stalled([^.]*)", sentence):
            for reason in (reason for reason, phrase in _STALL_PHRASES.items() if phrase in stalled[2]):
                launch.values.setdefault(stall_counter(reason), float(stalled[1].replace(",", "")))


@lru_cache(maxsize=1 << 12)
def _shares_in(sentence: str) -> list[tuple[str, float]]:
    found = ((metric, re.search(pattern, sentence, re.IGNORECASE)) for metric, pattern in _SENTENCES.items())
    return [(metric, float(match[1]) / 100) for metric, match in found if match]


@lru_cache(maxsize=1 << 16)
def _number(text: str, decimal_comma: bool) -> float | None:
    """None for n/a and for names. The count of instances that the GUI appends, as in `66 {21}`, is dropped."""
    if _PLAIN_NUMBER.fullmatch(text):
        return float(text)
    digits = re.sub(r"[\s'’]", "", re.split(r" [{(]", text)[0])  # noqa: RUF001
    marks = re.findall("[.,]", digits)
    if len(marks) == 1 and re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", digits):  # 1,234: only the file's habit tells
        point = "," if decimal_comma else "."
    else:
        point = marks[-1] if marks and marks.count(marks[-1]) == 1 else ""
    digits = re.sub("[.,]", lambda mark: "." if mark[0] == point else "", digits)
    return float(digits) if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", digits) else None


@lru_cache(maxsize=1 << 12)
def _product(sizes: str) -> int | None:
    return math.prod(map(int, found)) if (found := re.findall(r"\d+", sizes)) else None


@lru_cache(maxsize=1 << 14)
def _is_counter(name: str) -> bool:
    return bool(re.fullmatch(r"[\w.]*_[\w.]*", name))


@lru_cache(maxsize=1 << 14)
def _counter(label: str, unit: str) -> str:
    """The details page prints a counter's label, its name, or the label with the name in brackets."""
    if named := re.search(r"\((\w+__[\w.]+)\)$", label):
        return named[1]
    if label == "Memory Throughput" and unit != "%":
        return "dram__bytes.sum.per_second"
    if label.startswith("Stall ") and unit == "inst":
        return stall_counter(label.removeprefix("Stall ").lower().replace(" ", "_"))
    return _LABELS.get(label, label)


def _name_and_unit(label: str) -> tuple[str, str]:
    name, _, unit = label.partition(" [")
    return name, unit.removesuffix("]")


@lru_cache(maxsize=256)
def _scale(unit: str) -> float:
    """To bytes and nanoseconds, and rates to a second."""
    above, _, below = unit.partition("/")
    prefixed = _PREFIXES.get(above[:1], 1) if above[1:].lower() in ("byte", "hz") else 1
    return _NANOSECONDS.get(above, prefixed) * (1e9 / _NANOSECONDS[below] if below in _NANOSECONDS else 1)
