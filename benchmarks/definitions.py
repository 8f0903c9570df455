"""Count how far kernelpro gets with a folder of SOL-ExecBench or flashinfer-bench definitions. It needs no GPU.

python benchmarks/definitions.py flashinfer-bench/flashinfer_trace SOL-ExecBench/examples --csv results.csv

Each definition is loaded here, and then given one candidate by `kernelpro bench` with one worker. The same command
resumes. After a change to the compiler, give another --out.
"""

import argparse
import csv
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

import torch
from pydantic import TypeAdapter

from kernelpro.definitions.choosing import choose_workload
from kernelpro.definitions.locating import find_definitions
from kernelpro.definitions.notes import CHECKS_FILE
from kernelpro.definitions.op_file import translate
from kernelpro.definitions.reading import read_benchmark
from kernelpro.definitions.schema import shape_of
from kernelpro.definitions.workload_checks import COVERED, WorkloadChecks
from kernelpro.kernelbench.batch import open_batch
from kernelpro.kernelbench.jobs import BatchEntry
from kernelpro.problem import load_problem
from kernelpro.records import InputError


@dataclass(frozen=True)
class Row:
    name: str
    format: str = ""
    op_type: str = ""
    loaded: bool = False
    generated: bool = False  # a candidate was written
    verified: bool = False
    workloads: int = 0
    workloads_covered: int = 0
    left_to_pytorch: str = ""
    cause: str = ""  # of a miss


def loaded(name: str, path: Path) -> Row:
    """It counts as loaded if its op file runs, and gives inputs of the declared shapes and types."""
    row = Row(name)
    try:
        benchmark = read_benchmark(path)
        definition, workload = benchmark.definition, choose_workload(benchmark)
        row = Row(name, benchmark.format, definition.op_type or "none", workloads=len(benchmark.workloads))
        with tempfile.TemporaryDirectory() as folder:
            inputs = load_problem(translate(benchmark, workload).write(Path(folder))).unallocated().inputs
    except InputError as error:
        return replace(row, cause=str(error))
    for (input_name, spec), value in zip(definition.inputs.items(), inputs, strict=True):
        if isinstance(value, torch.Tensor) and not spec.dtype.startswith("float4"):
            wanted = shape_of(spec, definition.sizes(workload.axes)), getattr(torch, spec.dtype)
            if (value.shape, value.dtype) != wanted:
                return replace(row, cause=f"{input_name} is not as it is declared")
    return replace(row, loaded=True)


def cause_of(entry: BatchEntry) -> str:
    """Without the file, the line and the sizes, so that misses of one kind read alike."""
    findings = entry.result.findings
    rules = ("capture", "left-to-pytorch") if entry.result.status == "unchanged" else ()
    telling = [x for x in findings if x.rule in rules] or [x for x in findings if x.severity == "error"]
    telling += [x for x in findings if x.severity == "warning"]
    text = entry.error or (f"{telling[0].rule}: {telling[0].message}" if telling else entry.result.status)
    text = re.sub(r"\(?[\w.-]+\.py, line \d+\)?:?| There is nothing to generate yet\.", "", text)
    return " ".join(re.sub(r"\b\d[\d,.]*\b", "N", text).split())[:160]


def finished(row: Row, entry: BatchEntry, folder: Path) -> Row:
    file = folder / CHECKS_FILE
    checks = TypeAdapter(WorkloadChecks).validate_json(file.read_bytes()).workloads if file.exists() else ()
    verified = entry.is_correct and entry.result.generated_kernels > 0
    return replace(
        row,
        generated=entry.result.candidates > 0,
        verified=verified,
        workloads_covered=sum(check.status in COVERED for check in checks),
        left_to_pytorch=" ".join(entry.result.library_calls) if verified else "",
        cause="" if verified else cause_of(entry),
    )


def sweep(root: Path, out: Path, only: str, timeout: str) -> list[Row]:
    rows = {name: loaded(name, path) for name, path in find_definitions(root).items() if re.search(only, name)}
    if not (names := [name for name, row in rows.items() if row.loaded]):
        return list(rows.values())
    options = f"--budget 1 --workers 1 --precision match --knowledge off --timeout {timeout}".split()
    command = [sys.executable, "-m", "kernelpro", "bench", root, "--out", out, "--ids", ",".join(names), *options]
    subprocess.run(command, check=True, stdout=sys.stderr)
    for entry in open_batch(out).entries():
        if entry.op.name in names:
            rows[entry.op.name] = finished(rows[entry.op.name], entry, out / entry.op.folder)
    return list(rows.values())


def print_tables(rows: list[Row]) -> None:
    groups = defaultdict(list)
    for row in rows:
        groups[row.format, row.op_type].append(row)
    print("| Format | `op_type` | Definitions | Loaded | Kernels generated | Verified | Workloads covered |")
    print("|---|---|---|---|---|---|---|")
    for (source, op_type), group in [*sorted(groups.items()), (("all", ""), rows)]:
        counts = [sum(getattr(row, stage) for row in group) for stage in ("loaded", "generated", "verified")]
        covered = f"{sum(row.workloads_covered for row in group)} of {sum(row.workloads for row in group)}"
        print("|", " | ".join(map(str, [source, op_type, len(group), *counts, covered])), "|")
    print("\n| Misses | `op_type` | Cause |\n|---|---|---|")
    for cause, count in Counter(row.cause for row in rows if not row.verified).most_common():
        print(f"| {count} | {', '.join(sorted({row.op_type for row in rows if row.cause == cause}))} | {cause} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/definitions"), help="gets a batch for each folder")
    parser.add_argument("--csv", type=Path, help="gets a row for each definition")
    parser.add_argument("--only", default="", metavar="REGEX", help="the names to take")
    parser.add_argument("--timeout", default="5m", help="for each definition")
    arguments = parser.parse_args()
    rows = [
        row
        for root in arguments.folders
        for row in sweep(root, arguments.out / root.resolve().name, arguments.only, arguments.timeout)
    ]
    if arguments.csv:
        with arguments.csv.open("w", newline="") as file:
            writer = csv.DictWriter(file, [field.name for field in fields(Row)], lineterminator="\n")
            writer.writeheader()
            writer.writerows(map(asdict, rows))
    print_tables(rows)


if __name__ == "__main__":
    main()
