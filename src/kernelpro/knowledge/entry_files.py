"""Entries in files: TOML as people write them, JSON as they are exported."""

from __future__ import annotations

import json
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from kernelpro.hardware import target_names
from kernelpro.knowledge.entry import KINDS, Entry
from kernelpro.records import InputError

MAX_FILE_BYTES = 64 << 20


class _Collection(BaseModel, extra="forbid"):
    format: Literal[1]
    entries: tuple[Entry, ...]


def read_entries(path: Path) -> tuple[Entry, ...]:
    """One entry, or a `format` and a list of `entries`; as TOML if the file's name ends so, else as JSON."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        text = path.read_text(encoding="utf-8-sig")
        fields: Any = json.loads(text) if is_json(path) else tomllib.loads(text)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path.name} is not {'JSON' if is_json(path) else 'TOML'} in UTF-8: {error}") from None
    try:
        several = isinstance(fields, dict) and "entries" in fields
        entries = _Collection.model_validate(fields).entries if several else (Entry.model_validate(fields),)
    except ValidationError as error:
        faults = [f"{'.'.join(map(str, fault['loc'])) or 'entry'}: {fault['msg']}" for fault in error.errors()[:5]]
        raise InputError(f"{path.name} is malformed: {'; '.join(faults).replace('Value error, ', '')}") from None
    known = [*KINDS, *target_names()]
    for entry in entries:
        if unknown := [target for target in entry.triggers.targets if target not in known]:
            raise InputError(f"{entry.name}: unknown target {unknown[0]!r}; choose from {', '.join(known)}")
    return entries


def is_json(path: Path) -> bool:
    return path.suffix.lower() != ".toml"


def as_json(entries: Sequence[Entry]) -> str:
    return _Collection(format=1, entries=tuple(entries)).model_dump_json(indent=2, exclude_defaults=True) + "\n"
