"""run.db: a run's nodes and the facts about it, as JSON in SQLite. Each write is its own transaction."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from kernelpro.migration import migrated_move, migrated_plan
from kernelpro.records import InputError, Node
from kernelpro.search.lessons import Lesson

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"KPRO")
SCHEMA = f"""
BEGIN;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE nodes (id INTEGER PRIMARY KEY, parent INTEGER, node TEXT NOT NULL, lesson TEXT NOT NULL);
COMMIT;
"""

T = TypeVar("T")
NODE, LESSON = TypeAdapter(Node), TypeAdapter(Lesson)


@dataclass(frozen=True)
class RunStore:
    """Reading never creates the file. Each call has its own connection, so any thread may call."""

    path: Path

    def put_node(self, node: Node, lesson: Lesson) -> None:
        row = (node.id, node.parent, _encode(node), _encode(lesson))
        self._write("INSERT OR REPLACE INTO nodes VALUES (?, ?, ?, ?)", row)

    def put_fact(self, name: str, value: object) -> None:
        self._write("INSERT OR REPLACE INTO facts VALUES (?, ?)", (name, _encode(value)))

    def nodes(self) -> list[tuple[Node, Lesson]]:
        rows = self._read("SELECT node, lesson FROM nodes ORDER BY id")
        return [_migrated(self._decode(node, NODE), self._decode(lesson, LESSON)) for node, lesson in rows]

    def fact(self, name: str, kind: type[T]) -> T | None:
        rows = self._read("SELECT value FROM facts WHERE name = ?", (name,))
        return self._decode(rows[0][0], TypeAdapter(kind)) if rows else None

    def facts(self, prefix: str, kind: type[T]) -> list[T]:
        """Those whose names begin with `prefix`, the oldest first."""
        adapter = TypeAdapter(kind)
        rows = self._read("SELECT value FROM facts WHERE instr(name, ?) = 1 ORDER BY rowid", (prefix,))
        return [self._decode(value, adapter) for (value,) in rows]

    def _read(self, query: str, parameters: tuple[object, ...] = ()) -> list[Any]:
        if not self.path.exists():
            return []
        with self._connect("read") as database:
            return database.execute(query, parameters).fetchall() if self._has_schema(database) else []

    def _write(self, statement: str, parameters: tuple[object, ...]) -> None:
        with self._connect("write") as database:
            if not self._has_schema(database):
                database.executescript(SCHEMA)
            database.execute(statement, parameters)

    @contextmanager
    def _connect(self, verb: str) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, timeout=30, isolation_level=None)) as database:
                yield database
        except sqlite3.Error as error:
            advice = ". Finished candidates are kept: make room and run the same command to resume"
            raise InputError(f"cannot {verb} {self.path}: {error}{advice if verb == 'write' else ''}") from None

    def _has_schema(self, database: sqlite3.Connection) -> bool:
        if not database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
            return False
        if database.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise InputError(f"{self.path} is another program's database")
        if (found := database.execute("PRAGMA user_version").fetchone()[0]) != FORMAT:
            raise InputError(f"{self.path} has format {found}, and this version of kernelpro reads format {FORMAT}")
        return True

    def _decode(self, text: str, adapter: TypeAdapter[T]) -> T:
        try:
            return adapter.validate_python(json.loads(text))
        except (ValidationError, ValueError):
            raise InputError(f"{self.path} holds a damaged record") from None


def _migrated(node: Node, lesson: Lesson) -> tuple[Node, Lesson]:
    plan, move = node.candidate.plan, node.candidate.move
    candidate = replace(node.candidate, plan=plan and migrated_plan(plan), move=move and migrated_move(move))
    node = replace(node, candidate=candidate, moves=tuple(map(migrated_move, node.moves)))
    return node, replace(lesson, move=lesson.move and migrated_move(lesson.move))


def _encode(value: object) -> str:
    return json.dumps(value, default=vars)
