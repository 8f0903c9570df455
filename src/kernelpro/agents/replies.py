"""Reading a model's reply: a whole file, edits to the one that it was shown, and labelled lines."""

from __future__ import annotations

import re
from collections.abc import Iterable

from markdown_it import MarkdownIt

from kernelpro.compiler.backends.cuda.launchers import with_launchers
from kernelpro.compiler.wrapper.support_code import with_support, without_support

DEFINES_CANDIDATE = re.compile(r"^(class ModelNew\b|ModelNew\s*=)", re.MULTILINE)
THINKING = re.compile(r"\A.*</think>", re.DOTALL)  # local reasoning models draft code in it
EDIT = re.compile(r"^<{5,} SEARCH *\n(.*?)^={5,} *\n(.*?)^>{5,} REPLACE", re.MULTILINE | re.DOTALL)
LONGEST_LINE = 600


class Unusable(Exception):
    """The reply gives no file. The message says why."""


class NoCode(Unusable):
    """It has neither a file nor edits."""


def file_in(reply: str, shown: str) -> str:
    """`shown` is the file to which edits apply."""
    if edits := EDIT.findall(_said(reply)):
        return with_edits(shown, edits)
    if files := [block for block in code_in(reply) if DEFINES_CANDIDATE.search(block)]:
        return completed(files[-1], shown)
    raise NoCode("the reply holds no code that defines ModelNew")


def with_edits(shown: str, edits: Iterable[tuple[str, str]]) -> str:
    source = without_support(shown)
    for old, new in edits:
        source = _edited(source, old, new)
    return completed(source, shown)


def completed(source: str, shown: str) -> str:
    """With the support code, launchers and headers that it uses and does not define."""
    return with_launchers(with_support(source, shown))


def code_in(reply: str) -> list[str]:
    """The fenced blocks of a reply, or the whole of it if it is a bare file."""
    said = _said(reply)
    blocks = [token.content for token in MarkdownIt().parse(said) if token.type == "fence"]
    return blocks or ([said.strip() + "\n"] if DEFINES_CANDIDATE.search(said) else [])


def labelled(label: str, reply: str) -> str:
    """The rest of the first line that begins `label:`, in bold or not."""
    found = re.search(rf"^[^\w\n]*{label}\**:[* ]*(.+)", _said(reply), re.MULTILINE | re.IGNORECASE)
    return found[1].strip()[:LONGEST_LINE] if found else ""


def _said(reply: str) -> str:
    return THINKING.sub("", reply).replace("\r\n", "\n")


def _edited(source: str, old: str, new: str) -> str:
    """Whole lines are matched if any are, so that `n = 1` is not taken for the end of `in = 1`."""
    lines = f"\n{source.removesuffix(chr(10))}\n"
    old, new = (f"\n{old}", f"\n{new}") if f"\n{old}" in lines else (old.strip("\n"), new.strip("\n"))
    if (found := lines.count(old) if old.strip() else 0) != 1:
        first_line = old.strip().partition("\n")[0][:80]
        raise Unusable(f"an edit's SEARCH text occurs {found} times in the file, not once: {first_line}")
    return lines.replace(old, new)[1:]
