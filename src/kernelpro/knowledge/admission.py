"""How entries get into a base: shipped with it, or added. Either way their artefacts have passed in the sandbox."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from kernelpro.knowledge.database import Base, UnusableBase, default_path
from kernelpro.knowledge.entry import Entry
from kernelpro.knowledge.entry_files import read_entries
from kernelpro.knowledge.execution import failures
from kernelpro.records import Finding, InputError

SHIPPED = Path(__file__).parent / "entries"
PASSED = SHIPPED / "passed.json"  # written by benchmarks/knowledge_entries.py


def written_entries() -> list[Entry]:
    return [entry for path in sorted(SHIPPED.glob("*.toml")) for entry in read_entries(path)]


@cache
def shipped_entries() -> tuple[Entry, ...]:
    """Those that passed exactly as they now stand."""
    passed = json.loads(PASSED.read_text())
    return tuple(entry for entry in written_entries() if passed.get(entry.name) == entry.digest)


def open_base(path: str | Path | None = None) -> Base:
    """The base at `path`, by default the user's own. A new one starts with the shipped entries."""
    return Base(Path(path).expanduser().absolute() if path else default_path(), shipped_entries())


def base_for_run(choice: str | None, note: Callable[[Finding], None]) -> Base | None:
    """The base that `--knowledge` names must be usable. The user's own is only reported if it is not."""
    try:
        base = None if choice == "off" else open_base(choice)
        if base:
            base.digest()  # reads every entry's row
        return base
    except UnusableBase as error:
        if choice:
            raise
        note(Finding("knowledge-unusable", "warning", f"This run has no knowledge base: {error}"))
        return None


def admit(base: Base, entries: Sequence[Entry], what: str) -> list[Entry]:
    """Add all that the base lacks, or, if one is refused, none. Returns those that were added."""
    new = list({entry.digest: entry for entry in base.unseen(entries, active_only=True)}.values())
    for entry, reason in zip(new, failures(new, first_only=True), strict=False):
        if reason:
            raise InputError(f"{entry.name} was refused, and nothing was added: {reason}")
    if new:
        base.change(what, new)
    return new
