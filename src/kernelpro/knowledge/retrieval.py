"""Retrieval on two axes: BM25 on what the code says, and embeddings of what holds it back, fused by rank."""

from __future__ import annotations

import math
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, TypeVar, get_args

import numpy
from numpy.typing import NDArray

from kernelpro.hardware import Target
from kernelpro.knowledge.database import Base, Stored, UnusableBase
from kernelpro.knowledge.embedding import Embedder, Vectors
from kernelpro.knowledge.entry import names_of, tokens
from kernelpro.records import Precision, Terms, how_to_install

Axis = Literal["syntax", "bottleneck"]
BOTH: tuple[Axis, ...] = get_args(Axis)
Key = TypeVar("Key")

TOP = 6
FUSION_CONSTANT = 60  # reciprocal rank fusion's usual one
DEPTH = 50  # of each axis's ranking
K1, B = 1.2, 0.75  # BM25's usual ones
LEAST_SIMILARITY = 0.2  # the model gives unrelated sentences less
NO_MODEL = (
    "The sentence model is not on this machine, so bottlenecks are matched by the names of findings. "
    f"To get it, {how_to_install('embeddings')}, and then `kernelpro knowledge search TEXT` downloads it (24 MB)."
)


@dataclass(frozen=True)
class Query:
    syntax: str  # op and API names, rule names, error text
    bottleneck: str  # in words

    @staticmethod
    def of_text(text: str) -> Query:
        return Query(text, text)


@dataclass(frozen=True)
class Hit:
    stored: Stored
    score: float
    ranks: dict[Axis, int]


@dataclass(frozen=True)
class _Scope:
    targets: str
    precision: Precision
    frozen_weights: bool
    has_moves: bool

    def admits(self, target: Target | None, terms: Terms | None) -> bool:
        looseness = get_args(Precision).index
        if terms and (
            looseness(self.precision) > looseness(terms.precision) or self.frozen_weights > terms.frozen_weights
        ):
            return False
        return target is None or not set(self.targets.split()).isdisjoint(names_of(target))


@dataclass(frozen=True)
class _Index:
    """The active entries, by position. SQLite's own BM25 took 30 ms at 10,000 of them, which is why this exists."""

    version: object
    ids: list[int]
    scopes: dict[_Scope, NDArray[numpy.int64]]
    by_token: dict[str, NDArray[numpy.int64]]
    by_finding: dict[str, NDArray[numpy.int64]]
    lengths: NDArray[numpy.float64]  # in tokens, over the mean
    vectors: Vectors | None

    def bm25(self, text: str) -> NDArray[numpy.float64]:
        scores = numpy.zeros(len(self.ids))
        for token in self.by_token.keys() & tokens(text):
            holders = self.by_token[token]
            scores[holders] += math.log(1 + (len(self.ids) - len(holders) + 0.5) / (len(holders) + 0.5))
        return (scores * (K1 + 1) / (1 + K1 * (1 - B + B * self.lengths))).round(9)  # sums in any order tie

    def findings_named(self, text: str) -> NDArray[numpy.float64]:
        scores, spaced = numpy.zeros(len(self.ids)), _spaced(text)
        for rule, holders in self.by_finding.items():
            scores[holders] += _spaced(rule) in spaced
        return scores


class Retriever:
    def __init__(self, base: Base, embedder: Embedder | None, axes: Sequence[Axis] = BOTH) -> None:
        self.base, self.embedder, self.axes = base, embedder, axes
        self._index: _Index | None = None
        self._lock = threading.Lock()

    def search(
        self,
        query: Query,
        target: Target | None = None,
        terms: Terms | None = None,
        moves_only: bool = False,
        most: int = TOP,
    ) -> list[Hit]:
        """The best among the entries that apply to `target` and ask no more than `terms` allow."""
        index = self._current_index()
        allowed = numpy.zeros(len(index.ids), bool)
        for scope, positions in index.scopes.items():
            allowed[positions] = scope.admits(target, terms) and (scope.has_moves or not moves_only)
        ranks: dict[int, dict[Axis, int]] = defaultdict(dict)
        for axis in self.axes if allowed.any() else ():
            scores = (
                index.bm25(query.syntax) if axis == "syntax" else self._closeness(query.bottleneck, index)
            ) * allowed
            for rank, position in enumerate(numpy.argsort(-scores, kind="stable")[:DEPTH], start=1):
                if scores[position] > 0:
                    ranks[index.ids[position]][axis] = rank
        fused = {id: sum(1 / (FUSION_CONSTANT + rank) for rank in held.values()) for id, held in ranks.items()}
        best = sorted(fused, key=lambda id: (-fused[id], id))[:most]
        return [Hit(stored, fused[stored.id], ranks[stored.id]) for stored in self.base.entries(best)]

    def _closeness(self, text: str, index: _Index) -> NDArray[numpy.floating]:
        if self.embedder and index.vectors is not None and text.strip():
            return index.vectors @ self.embedder([text])[0] - LEAST_SIMILARITY
        return index.findings_named(text)

    def _current_index(self) -> _Index:
        with self._lock:
            with self.base.reading() as database:
                state = "SELECT count(*), total(undone), (SELECT max(id) FROM entries) FROM changes"
                version = database.execute(state).fetchone()
                if self._index and self._index.version == version:
                    return self._index
                columns = "id, tokens, findings, targets, precision, frozen_weights, has_moves"
                rows = database.execute(f"SELECT {columns} FROM entries WHERE active ORDER BY id").fetchall()
            ids, words = [row[0] for row in rows], [row[1].split() for row in rows]
            lengths = numpy.array([len(held) for held in words], float)
            self._index = _Index(
                version,
                ids,
                {_Scope(*scope): held for scope, held in _positions([row[3:]] for row in rows).items()},
                _positions(words),
                _positions(row[2].split() for row in rows),
                lengths * len(ids) / max(1, lengths.sum()),
                self._vectors(ids, self.embedder) if self.embedder and ids and "bottleneck" in self.axes else None,
            )
            return self._index

    def _vectors(self, ids: Sequence[int], embedder: Embedder) -> Vectors:
        """Each entry is embedded once, when a search first needs it."""
        with self.base.reading() as database:
            known = dict(database.execute("SELECT entry, vector FROM vectors WHERE model = ?", [embedder.name]))
            query = "SELECT findings || ': ' || reason FROM entries JOIN bodies ON entry = id WHERE id = ?"
            missing = {id: database.execute(query, [id]).fetchone()[0] for id in ids if id not in known}
        if missing:
            vectors = embedder(list(missing.values())).astype(numpy.float32)
            known |= {id: vector.tobytes() for id, vector in zip(missing, vectors, strict=True)}
            with suppress(UnusableBase), self.base.writing() as database:  # a read-only base can still be searched
                rows = [(embedder.name, id, known[id]) for id in missing]
                database.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?, ?)", rows)
        return numpy.frombuffer(b"".join(known[id] for id in ids), numpy.float32).reshape(len(ids), -1)


def _positions(keys_of_each: Iterable[Iterable[Key]]) -> dict[Key, NDArray[numpy.int64]]:
    positions = defaultdict(list)
    for position, keys in enumerate(keys_of_each):
        for key in keys:
            positions[key].append(position)
    return {key: numpy.array(held) for key, held in positions.items()}


def _spaced(text: str) -> str:
    return f" {' '.join(re.findall(r'[a-z0-9]+', text.lower()))} "
