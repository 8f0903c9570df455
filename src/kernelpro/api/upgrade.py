"""Bring a stored run under today's checks. Its nodes stay, but what passed older checks is not taken on trust."""

from __future__ import annotations

from dataclasses import replace

from kernelpro.agents.ranking import OUTDATED
from kernelpro.records import Finding
from kernelpro.search.store import RunStore

# Raise it with any change to the verifier or the compiler after which a verified kernel may be known to be wrong.
EDITION = 2
OLDER_COMPILER = Finding(
    OUTDATED, "warning", "An older compiler wrote it, so it is not delivered.", "Its plan can be compiled again."
)


def is_current(store: RunStore) -> bool:
    return (store.fact("edition", int) or 1) >= EDITION


def upgrade(store: RunStore) -> None:
    """No check can show that a guard is missing, so the built-in coder's files have to be generated again."""
    if is_current(store):
        return
    for node, lesson in store.nodes():
        if node.verdict.verdict == "accept":
            outdated = [OLDER_COMPILER] * (node.candidate.coder == "compiler")
            findings = tuple(dict.fromkeys([*outdated, *node.verdict.findings]))
            store.put_node(replace(node, verdict=replace(node.verdict, complete=False, findings=findings)), lesson)
    store.put_fact("edition", EDITION)
