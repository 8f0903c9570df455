"""The base: one SQLite file. Entries are never edited or deleted, only switched off, so every change can be undone."""

from __future__ import annotations

import hashlib
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import platformdirs
from pydantic import ValidationError

from kernelpro.knowledge.entry import Entry, tokens
from kernelpro.records import InputError, Knowledge

Origin = Literal["shipped", "added", "learnt", "merged"]
Effect = Literal["repaired", "faster", "same", "slower", "failed"]

APPLICATION_ID = int.from_bytes(b"KPKB")
VERSION = 1
LOCK_WAIT_S = 30.0
SCHEMA = """
CREATE TABLE entries (id INTEGER PRIMARY KEY, name TEXT NOT NULL, digest TEXT NOT NULL UNIQUE, origin TEXT NOT NULL,
    active INTEGER NOT NULL, targets TEXT NOT NULL, precision TEXT NOT NULL, frozen_weights INTEGER NOT NULL,
    has_moves INTEGER NOT NULL, findings TEXT NOT NULL, tokens TEXT NOT NULL);
CREATE TABLE bodies (entry INTEGER PRIMARY KEY, reason TEXT NOT NULL, json TEXT NOT NULL);
CREATE TABLE vectors (model TEXT, entry INTEGER, vector BLOB NOT NULL, PRIMARY KEY (model, entry));
CREATE TABLE uses (entry INTEGER NOT NULL, effect TEXT NOT NULL, op TEXT NOT NULL, target TEXT NOT NULL,
    at TEXT DEFAULT CURRENT_TIMESTAMP);
CREATE INDEX uses_by_entry ON uses (entry);
CREATE TABLE merges (entry INTEGER, part INTEGER, PRIMARY KEY (entry, part));
CREATE TABLE changes (id INTEGER PRIMARY KEY, what TEXT NOT NULL, undone INTEGER NOT NULL DEFAULT 0,
    at TEXT DEFAULT CURRENT_TIMESTAMP);
CREATE TABLE switches (change INTEGER NOT NULL, entry INTEGER NOT NULL, active INTEGER NOT NULL)
"""


class UnusableBase(InputError):
    """The file is damaged, is something else, or cannot be reached. It has not been changed."""


@dataclass(frozen=True)
class Stored:
    id: int
    entry: Entry
    origin: Origin
    active: bool
    effects: dict[Effect, int]  # what happened each time that it, or an entry merged into it, was used

    @property
    def helped(self) -> int:
        return self.effects.get("repaired", 0) + self.effects.get("faster", 0)

    @property
    def harmed(self) -> int:
        return self.effects.get("failed", 0) + self.effects.get("slower", 0)


@dataclass(frozen=True)
class Change:
    id: int
    what: str
    undone: bool
    at: str


def default_path() -> Path:
    return platformdirs.user_data_path("kernelpro") / "knowledge.db"


class Base:
    """Each call is one transaction on a connection of its own, so threads and processes may share a base."""

    def __init__(self, path: Path, shipped: Sequence[Entry] = ()) -> None:
        """Open the base, or create it. `shipped` entries that it has never held are added."""
        self.path = path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UnusableBase(f"cannot create the knowledge base {path}: {error.strerror}") from None
        with self.reading() as database:
            is_new = self._is_new(database)
        if is_new:
            with self.writing() as database:
                if self._is_new(database):  # another process may have been first
                    for statement in SCHEMA.split(";"):
                        database.execute(statement)
                    database.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                    database.execute(f"PRAGMA user_version = {VERSION}")
        if self.unseen(shipped):
            self._ship(shipped)

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with self._transaction("BEGIN") as database:
            yield database

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        with self._transaction("BEGIN IMMEDIATE") as database:
            if (verdict := database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise self._damaged(verdict)
            yield database

    def entries(self, ids: Sequence[int] | None = None, inactive_too: bool = False) -> list[Stored]:
        """In the order of `ids`, or all of them, oldest first."""
        with self.reading() as database:
            if ids is None:
                ids = [id for (id,) in database.execute("SELECT id FROM entries WHERE active OR ?", [inactive_too])]
            return [self._stored(database, id) for id in ids]

    def find(self, name: str) -> Stored:
        """By name or number. Of several with one name, the active one."""
        with self.reading() as database:
            query = "SELECT id FROM entries WHERE ?1 IN (name, CAST(id AS TEXT)) ORDER BY active DESC, id DESC"
            if found := database.execute(query, [_storable(name)]).fetchone():
                return self._stored(database, found[0])
        raise InputError(f"{self.path} has no entry {name!r}; `kernelpro knowledge list` shows them")

    def unseen(self, entries: Sequence[Entry], active_only: bool = False) -> list[Entry]:
        with self.reading() as database:
            query = "SELECT 1 FROM entries WHERE digest = ? AND active >= ?"
            return [entry for entry in entries if not database.execute(query, [entry.digest, active_only]).fetchone()]

    def digest(self) -> tuple[str, int]:
        """What identifies the active entries, and how many there are."""
        with self.reading() as database:
            digests = [digest for (digest,) in database.execute("SELECT digest FROM entries WHERE active ORDER BY id")]
        return hashlib.sha256("".join(digests).encode()).hexdigest()[:16], len(digests)

    def described(self) -> Knowledge:
        return Knowledge(str(self.path), *self.digest())

    def change(
        self,
        what: str,
        add: Sequence[Entry] = (),
        origin: Origin = "added",
        retire: Sequence[int] = (),
        merges: Mapping[str, Sequence[int]] | None = None,
    ) -> int:
        """One step that `undo` can take back. What is added must have passed the sandbox: see `admission.admit`.

        `merges` gives, by the digest of an added entry, the entries whose record of uses it inherits.
        """
        with self.writing() as database:
            change = database.execute("INSERT INTO changes (what) VALUES (?)", [_storable(what)]).lastrowid or 0
            states = dict.fromkeys(retire, False)
            for entry in add:
                id = _insert(database, entry, origin)
                states[id] = True
                parts = [(id, part) for part in (merges or {}).get(entry.digest, ()) if part != id]
                database.executemany("INSERT OR IGNORE INTO merges VALUES (?, ?)", parts)
            for id, active in states.items():
                if database.execute(
                    "UPDATE entries SET active = ?1 WHERE id = ?2 AND active != ?1", [active, id]
                ).rowcount:
                    database.execute("INSERT INTO switches VALUES (?, ?, ?)", [change, id, active])
            return change

    def changes(self) -> list[Change]:
        with self.reading() as database:
            rows = database.execute("SELECT id, what, undone, at FROM changes ORDER BY id")
            return [Change(id, what, bool(undone), at) for id, what, undone, at in rows]

    def undo(self, number: int | None = None) -> Change:
        """Take back a change, by default the latest that stands."""
        with self.writing() as database:
            query = "SELECT id, what, at FROM changes WHERE NOT undone AND (?1 IS NULL OR id = ?1) ORDER BY id DESC"
            if not (found := database.execute(query, [number]).fetchone()):
                raise InputError(f"there is no change {'' if number is None else f'{number} '}left to undo")
            later = database.execute(
                "SELECT max(b.change) FROM switches a JOIN switches b ON a.entry = b.entry AND b.change > a.change "
                "JOIN changes ON changes.id = b.change WHERE a.change = ? AND NOT undone",
                found[:1],
            ).fetchone()[0]
            if later:
                raise InputError(f"change {later} altered the same entries since: undo it before change {found[0]}")
            switched = database.execute("SELECT NOT active, entry FROM switches WHERE change = ?", found[:1]).fetchall()
            database.executemany("UPDATE entries SET active = ? WHERE id = ?", switched)
            database.execute("UPDATE changes SET undone = 1 WHERE id = ?", found[:1])
            return Change(found[0], found[1], True, found[2])

    def record_uses(self, uses: Sequence[tuple[int, Effect]], op: str, target: str) -> None:
        with self.writing() as database:
            rows = [(entry, effect, _storable(op), target) for entry, effect in uses]
            database.executemany("INSERT INTO uses (entry, effect, op, target) VALUES (?, ?, ?, ?)", rows)

    def _ship(self, shipped: Sequence[Entry]) -> None:
        """A release's entries replace those of the same name that an earlier one shipped."""
        with self.writing() as database:
            self._migrate(database)
            for entry in shipped:
                if not database.execute("SELECT 1 FROM entries WHERE digest = ?", [entry.digest]).fetchone():
                    database.execute(
                        "UPDATE entries SET active = 0 WHERE origin = 'shipped' AND name = ?", [entry.name]
                    )
                    database.execute(
                        "UPDATE entries SET active = 1 WHERE id = ?", [_insert(database, entry, "shipped")]
                    )

    def _migrate(self, database: sqlite3.Connection) -> None:
        """Reading an entry renames its moves, and so changes its digest. It must stay the same entry, with its uses."""
        for id, digest in database.execute("SELECT id, digest FROM entries WHERE has_moves").fetchall():
            if (current := self._stored(database, id).entry.digest) != digest:
                database.execute("UPDATE OR IGNORE entries SET digest = ? WHERE id = ?", [current, id])

    def _stored(self, database: sqlite3.Connection, id: int) -> Stored:
        row = database.execute("SELECT json, origin, active FROM entries JOIN bodies ON entry = id WHERE id = ?", [id])
        try:
            text, origin, active = row.fetchone()
            entry = Entry.model_validate_json(text)
        except (TypeError, ValidationError):
            raise self._damaged(f"entry {id} cannot be read") from None
        effects = database.execute(
            "WITH RECURSIVE family(id) AS (SELECT ? UNION SELECT part FROM merges JOIN family ON entry = id) "
            "SELECT effect, count(*) FROM uses WHERE entry IN family GROUP BY effect",
            [id],
        )
        return Stored(id, entry, origin, bool(active), dict(effects))

    def _is_new(self, database: sqlite3.Connection) -> bool:
        owner, version = (
            database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version")
        )
        if not owner and not database.execute("SELECT 1 FROM sqlite_master").fetchone():
            if self.path.stat().st_size == 1:  # SQLite takes a file of one byte for an empty database
                raise self._damaged("file is not a database")
            return True
        if owner != APPLICATION_ID:
            raise UnusableBase(f"{self.path} is a database, but not a knowledge base; it was left as it is")
        if version != VERSION:
            raise UnusableBase(f"{self.path} has format {version}, and this kernelpro reads {VERSION}: upgrade it")
        return False

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, LOCK_WAIT_S, isolation_level=None)) as database:
                database.execute(begin)
                yield database
                database.execute("COMMIT")
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorname", "").startswith(_NOT_DAMAGE):
                raise UnusableBase(f"cannot use the knowledge base {self.path}: {error}") from None
            raise self._damaged(str(error)) from None

    def _damaged(self, cause: str) -> UnusableBase:
        return UnusableBase(
            f"the knowledge base {self.path} is damaged ({cause}). It was left as it is: "
            "move it away to start a new one, or pass another with --knowledge"
        )


_NOT_DAMAGE = tuple(f"SQLITE_{name}" for name in ("BUSY", "READONLY", "CANTOPEN", "FULL", "IOERR", "PERM"))


def _storable(name: str) -> str:
    """A file's name need not be valid UTF-8."""
    return name.encode(errors="replace").decode()


def _insert(database: sqlite3.Connection, entry: Entry, origin: Origin) -> int:
    """The entry's number. A new one starts switched off."""
    if known := database.execute("SELECT id FROM entries WHERE digest = ?", [entry.digest]).fetchone():
        return known[0]
    triggers, check = entry.triggers, entry.check
    scope = (" ".join(triggers.targets), check.precision, check.frozen_weights, bool(entry.moves))
    row = (entry.name, entry.digest, origin, *scope, " ".join(triggers.findings), " ".join(tokens(*triggers.words)))
    id = database.execute("INSERT INTO entries VALUES (NULL, ?, ?, ?, 0, ?, ?, ?, ?, ?, ?)", row).lastrowid
    database.execute("INSERT INTO bodies VALUES (?, ?, ?)", [id, entry.reason, entry.model_dump_json()])
    return id or 0
