"""An entry: when it applies, why, and something that can be run to show it."""

from __future__ import annotations

import ast
import difflib
import hashlib
import re
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints, model_validator

from kernelpro.hardware import Target
from kernelpro.migration import migrated_move, migrated_plan
from kernelpro.records import Precision, Terms

MAX_SOURCE_CHARACTERS = 1 << 20
KINDS = {"cuda": "h100", "ascend": "ascend910b"}  # and the chip on which an entry for all of that kind is executed


def _python(source: str) -> str:
    try:
        ast.parse(source)
    except SyntaxError as error:
        raise ValueError(f"line {error.lineno}: syntax error: {error.msg}") from None
    return source


Source = Annotated[str, StringConstraints(min_length=1, max_length=MAX_SOURCE_CHARACTERS), AfterValidator(_python)]
Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=4000)]
MoveName = Annotated[Words, AfterValidator(migrated_move)]
SavedPlan = Annotated[str, AfterValidator(migrated_plan)]
ModuleName = Annotated[str, StringConstraints(pattern=r"^\w+(\.\w+)*$")]


class _Value(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Triggers(_Value):
    targets: tuple[Words, ...] = Field(min_length=1)  # chips, or the kinds `cuda` and `ascend`
    ops: tuple[Words, ...] = ()  # such as softmax
    apis: tuple[Words, ...] = ()  # such as tl.dot
    findings: tuple[Words, ...] = ()  # rule names
    errors: tuple[Words, ...] = ()  # as a compiler prints them

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if not self.words:
            raise ValueError("name at least one of ops, apis, findings and errors")
        return self

    @property
    def words(self) -> tuple[str, ...]:
        return (*self.ops, *self.apis, *self.findings, *self.errors)


class Check(_Value):
    """The op on which the artefact must be right."""

    op: Source
    modules: dict[ModuleName, Source] = {}  # the files beside the op that it imports
    precision: Precision = "match"
    frozen_weights: bool = False
    plan: SavedPlan | None = None  # from which the moves start; by default the built-in coder's first plan for Hopper

    @property
    def terms(self) -> Terms:
        return Terms(self.precision, self.frozen_weights)


class Entry(_Value):
    name: Annotated[str, StringConstraints(pattern=r"^[a-z0-9][a-z0-9-]*$", max_length=80)]
    triggers: Triggers
    reason: Words
    code: Source | None = None  # a candidate for the check's op
    moves: tuple[MoveName, ...] = Field((), max_length=32)  # of the built-in coder, applied together
    check: Check
    before: Source | None = None  # the file that `code` was an edit of

    @model_validator(mode="after")
    def _one_artefact(self) -> Self:
        if (self.code is None) == (not self.moves):
            raise ValueError("give either `code` or `moves`")
        return self

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json(exclude_defaults=True).encode()).hexdigest()

    @property
    def artefact(self) -> str:
        """The same for two entries that would do the same thing."""
        return " + ".join(self.moves) if self.code is None else ast.unparse(ast.parse(self.code))

    @property
    def chips(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(KINDS.get(target, target) for target in self.triggers.targets))

    def as_text(self) -> str:
        """For a person or a language model."""
        if self.code is None:
            return f"{self.name}: {self.reason}\nMoves: {', '.join(self.moves)}"
        from kernelpro.compiler.wrapper.support_code import without_support  # which imports torch

        kind, code = "python", without_support(self.code).strip()
        lines = difflib.unified_diff(
            without_support(self.before or "").strip().splitlines(), code.splitlines(), lineterm=""
        )
        if len(diff := "\n".join(list(lines)[2:])) < len(code):
            kind, code = "diff", diff
        return f"{self.name}: {self.reason}\n```{kind}\n{code}\n```"


def tokens(*texts: str) -> list[str]:
    """What BM25 matches: names such as `tl.dot` and `ub-overflow`, then their parts, each once."""
    names = re.findall(r"[^\W\d_][^\W_]*(?:[._-][^\W_]+)*", " ".join(texts).lower())
    parts = [part for name in names for part in re.split(r"[._-]", name) if part != "tl" and not part.isdigit()]
    return list(dict.fromkeys([*names, *parts]))


def names_of(target: Target) -> tuple[str, ...]:
    """Every way in which an entry may name this chip."""
    return (target.name, target.kind, *(["ascend910b"] if target.name.startswith("ascend910b") else []))
