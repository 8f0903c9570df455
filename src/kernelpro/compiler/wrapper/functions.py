"""The kernels and the launchers of one file."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from kernelpro.compiler.wrapper.launcher import Launcher, NameOf
from kernelpro.compiler.wrapper.text import Names


@dataclass
class Functions:
    """The kernels and launchers of a file. Those whose code differs only in its names are one function."""

    names: Names  # of the file's globals
    by_code: dict[str, str] = field(default_factory=dict)
    sources: list[str] = field(default_factory=list)
    called: set[str] = field(default_factory=set)  # by the kernels

    def define(self, code: str, wishes: Sequence[str], avoided: Collection[str], source: Callable[[str], str]) -> str:
        """`code` has numbers for names. If it is new, `source` writes it under its own name."""
        if code not in self.by_code:
            self.names.taken.update(avoided)
            self.by_code[code] = name = self.names.fresh(*wishes)
            self.sources.append(source(name))
        return self.by_code[code]


@dataclass(frozen=True)
class Printed:
    """A kernel as a backend has lowered it."""

    source: Callable[[str, NameOf | None], str]  # under this name; with no `NameOf`, it has numbers for all other names
    write_launch: Callable[[Launcher, str], None]  # of the function with this name
