"""Find a definition's files, and read them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from kernelpro.definitions.locating import DEFINITION, definition_file, trace_root, workloads_file
from kernelpro.definitions.schema import Definition, Format, Workload
from kernelpro.records import InputError


@dataclass(frozen=True)
class Benchmark:
    """A definition with its workloads, of which it may have none."""

    path: Path
    format: Format
    definition: Definition
    workloads: tuple[Workload, ...]
    workloads_path: Path | None


def read_benchmark(path: Path, workloads_path: Path | None = None) -> Benchmark:
    path = definition_file(path)
    with _naming(str(path)):
        definition = Definition.model_validate(_json_object(_text(path)))
    workloads_path = workloads_path or workloads_file(path)
    workloads, are_traces = _read_workloads(workloads_path, definition) if workloads_path else ((), True)
    return Benchmark(path, _format(path, definition, are_traces), definition, workloads, workloads_path)


def _format(path: Path, definition: Definition, are_traces: bool) -> Format:
    """Neither format names itself. Only flashinfer-bench has tags and a tree of definitions, and needs an op_type."""
    if definition.custom_inputs_entrypoint or any(axis.type == "expr" for axis in definition.axes.values()):
        return "SOL-ExecBench"
    if definition.tags is not None and path.name != DEFINITION:
        return "flashinfer-bench"
    is_of_a_trace = are_traces and (trace_root(path) or path.name != DEFINITION)
    return "flashinfer-bench" if definition.op_type and is_of_a_trace else "SOL-ExecBench"


def _read_workloads(path: Path, definition: Definition) -> tuple[tuple[Workload, ...], bool]:
    """And whether the lines are traces. Those repeat a workload for each solution, and may be of other definitions."""
    found: dict[str, Workload] = {}
    are_traces = False
    with _naming(str(path)):
        lines = re.split(r"\r\n?|\n", _text(path))
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        with _naming(f"{path}, line {number}"):
            record = _json_object(line)
            are_traces |= "workload" in record
            if record.get("definition", definition.name) == definition.name:
                workload = Workload.model_validate(record.get("workload", record))
                workload.check_against(definition)
                if found.setdefault(workload.uuid, workload) != workload:
                    raise ValueError(f"an earlier line has another workload with the uuid {workload.uuid!r}")
    if not found:
        raise InputError(f"{path} holds no workload of {definition.name!r}")
    return tuple(found.values()), are_traces


def _text(path: Path) -> str:
    content = path.read_bytes()
    return content.decode(json.detect_encoding(content))


def _json_object(text: str) -> dict[str, object]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError("expected a JSON object")
    return value


@contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {place}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in error.doc else ""
        raise InputError(f"{place} is not JSON: {error.msg} at {line}column {error.colno}") from None
    except ValidationError as error:
        first = error.errors()[0]
        parts = place, ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        raise InputError(": ".join(filter(None, parts))) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: {error}") from None
