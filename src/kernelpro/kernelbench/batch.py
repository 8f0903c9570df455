"""A batch's folder: batch.json says how it is run, and each problem has a run folder with an entry.json."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from kernelpro.agents.settings import Settings
from kernelpro.api.folder import changed_settings
from kernelpro.definitions.solution import SOLUTION
from kernelpro.kernelbench.jobs import BatchEntry
from kernelpro.kernelbench.protocols import PROTOCOLS, Protocol, ProtocolName
from kernelpro.records import InputError, Knowledge
from kernelpro.report.files import write_bytes, write_json, writing

FORMAT = 1
HEADER, ENTRY, SUMMARY = "batch.json", "entry.json", "summary.json"

T = TypeVar("T")
_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


@dataclass(frozen=True)
class Authors:
    """Who wrote a batch's kernels."""

    coder: str | None = None  # None: the built-in coder
    critic: str | None = None
    alone: bool = False
    method: str | None = None  # how the model was quantised, in the user's words

    def __str__(self) -> str:
        method = f" ({self.method})" if self.method else ""
        coders = f"{self.coder}{method}{'' if self.alone else ' after the built-in coder'}"
        critic = f", critic {self.critic}" if self.critic else ""
        return (coders if self.coder else "the built-in coder") + critic


@dataclass(frozen=True)
class Header:
    """What all problems of one table have in common."""

    protocol: ProtocolName
    settings: Settings
    gpu: str | None
    format: int = FORMAT
    knowledge: Knowledge | None = None  # as it was when the batch began
    staff: Authors = field(default_factory=Authors)

    def differences(self, earlier: Header) -> list[str]:
        if self.protocol != earlier.protocol:
            return [f"the {earlier.protocol} protocol"]
        card = [f"times from {earlier.gpu or 'a machine with no GPU'}"] if self.gpu != earlier.gpu else []
        staff = [f"kernels by {earlier.staff}"] if self.staff != earlier.staff else []
        return [*changed_settings(self.settings, earlier.settings), *card, *staff]


@dataclass(frozen=True)
class Batch:
    folder: Path
    header: Header

    @property
    def protocol(self) -> Protocol:
        return PROTOCOLS[self.header.protocol]

    def entries(self) -> list[BatchEntry]:
        return sorted((load(path, BatchEntry) for path in self.folder.glob(f"*/*/{ENTRY}")), key=lambda e: e.op.order)

    def put(self, entry: BatchEntry) -> None:
        with writing(self.folder):
            (self.folder / entry.op.folder).mkdir(parents=True, exist_ok=True)
        write_json(self.folder / entry.op.folder / ENTRY, entry)

    def add(self, shard: Batch) -> None:
        """Copy in the problems that only `shard` has finished."""
        if differences := self.header.differences(shard.header):
            raise InputError(f"{shard.folder} cannot join this batch: it has {'; '.join(differences)}")
        finished = {entry.op.folder for entry in self.entries() if not entry.error}
        for entry in shard.entries():
            if entry.op.folder not in finished and shard.folder.resolve() != self.folder.resolve():
                with writing(self.folder):
                    source, copy = shard.folder / entry.op.folder, self.folder / entry.op.folder
                    shutil.copytree(source, copy, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*", ENTRY))
                self.put(entry)

    def export(self, destination: Path) -> int:
        """Write the verified kernels under the names that KernelBench's eval_from_generations.py reads.

        A definition's solution is written under the problem's name.
        """
        solved = [e.op for e in self.entries() if e.is_correct and (self.folder / e.op.folder / SOLUTION).is_file()]
        numbered = [e for e in self.entries() if e.is_correct and e.op.level.isdigit() and e.op.id is not None]
        with writing(destination):
            destination.mkdir(parents=True, exist_ok=True)
            for op, result in ((entry.op, entry.result) for entry in numbered):
                name = f"level_{op.level}_problem_{op.id}_sample_0_kernel.py"
                write_bytes(destination / name, (self.folder / op.folder / result.kernel_file).read_bytes())
            for op in solved:
                write_bytes(destination / f"{op.name}.json", (self.folder / op.folder / SOLUTION).read_bytes())
        return len(numbered) + len(solved)


def open_batch(folder: Path) -> Batch:
    if not (folder / HEADER).is_file():
        raise InputError(f"{folder} is not a batch: give the --out folder of `kernelpro bench`")
    return Batch(folder, load(folder / HEADER, Header))


def begin_batch(folder: Path, header: Header) -> Batch:
    """A new batch, or the one in `folder` if its table can take these results."""
    if not (folder / HEADER).exists():
        write_json(folder / HEADER, header)
    elif differences := header.differences(open_batch(folder).header):
        raise InputError(
            f"{folder} holds a batch with {'; '.join(differences)}. Nothing was changed: give another --out"
        )
    return open_batch(folder)


def load(path: Path, kind: type[T]) -> T:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise InputError(f"{path} has format {stored['format']}, and this version of kernelpro reads {FORMAT}")
        return _adapter(kind).validate_python(stored)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged, or was not written by kernelpro") from None
