"""Have entries' artefacts executed, in a confined process that runs `entry_check`."""

from __future__ import annotations

import json
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelpro.knowledge.entry import Entry
from kernelpro.records import InputError

ENTRY_TIMEOUT_S = 300


def failures(entries: Sequence[Entry], first_only: bool = False) -> Iterator[str | None]:
    """For each entry, why its artefact fails, or None. Its op is a stranger's code too, and is confined as well."""
    while entries:
        reasons = _run_trials(entries, first_only)
        yield from reasons
        entries = () if first_only and any(reasons) else entries[len(reasons) :]


def _run_trials(entries: Sequence[Entry], first_only: bool) -> list[str | None]:
    """At least the first entry's result. One that ends the process fails."""
    from kernelpro.sandbox import run_confined
    from kernelpro.sandbox.process.spawn import python_command

    command = [*python_command("kernelpro.knowledge.entry_check", "main"), *(["--first"] if first_only else [])]
    with tempfile.TemporaryDirectory(prefix="kernelpro-", ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        (folder / "entries").write_bytes(b"\n".join(entry.model_dump_json().encode() for entry in entries))
        try:
            run = run_confined(command, None, folder, ENTRY_TIMEOUT_S * len(entries))
            ending = f"its check ended the process with status {run.returncode}: {run.stderr.strip()[-300:]}"
        except subprocess.TimeoutExpired:
            ending = f"its check did not end within {ENTRY_TIMEOUT_S} s"
        if not (folder / "failures").exists():
            raise InputError(f"no entry can be checked here, and nothing was changed: {ending}")
        reasons = [json.loads(line) for line in (folder / "failures").read_bytes().splitlines()]
    finished = len(reasons) >= len(entries) or (first_only and any(reasons))
    return reasons[: len(entries)] if finished else [*reasons, ending]
