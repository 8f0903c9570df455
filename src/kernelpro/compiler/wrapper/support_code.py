"""The support code that a kernel file carries: of all there is, the definitions that its own code needs."""

from __future__ import annotations

import ast
import inspect
import re
from functools import cache
from importlib.resources import files

from kernelpro.problem import matching
from kernelpro.problem.source import names_bound, names_used, parse

FILES = ("runtime.py.txt", "calls.py.txt", "replay.py.txt")
HEADING = "# The rest is support code: it checks settings, and repeats the launches of a call that it has seen before."


@cache
def definitions(extra: str = "") -> dict[str, tuple[str, set[str]]]:
    """By name: the text of each, and the global names that it reads. Those in `extra` replace the usual ones."""
    texts = [files(__package__).joinpath(name).read_text() for name in FILES]
    found = {}
    for text in (*texts, _without_annotations(inspect.getsource(matching).partition("import torch\n")[2]), extra):
        for block in filter(None, text.strip().split("\n\n\n")):
            statements = parse(block).body
            (name,) = names_bound(statements[0])
            found[name] = block, set().union(*map(names_used, statements))
    return found


def needed(names: set[str], extra: str) -> dict[str, str]:
    """The definitions of these names, and of all that those use."""
    known, found = definitions(extra), set[str]()
    while fresh := (names & known.keys()) - found:
        found |= fresh
        names = set().union(*(known[name][1] for name in fresh))
    return {name: text for name, (text, _) in known.items() if name in found}


def without_support(source: str) -> str:
    """A kernel file as a language model is shown it. The support code is most of a small file."""
    own, heading, _ = source.partition(f"\n{HEADING}\n")
    return (
        f"{own}{heading}# It is left out here, and is added again to any file that calls it.\n" if heading else source
    )


def with_support(source: str, shown: str) -> str:
    """`source` with the support code of the file `shown`, if it calls that and has none of its own."""
    _, heading, support = shown.partition(f"\n{HEADING}\n")
    own, _, rest = source.partition(f"\n{HEADING}\n")
    own += "".join(f"\n{line}" for line in rest.splitlines() if not line.startswith("#"))
    defined = r"^(?:def|class) (\w+)"
    missing = set(re.findall(defined, support, re.MULTILINE)) - set(re.findall(defined, own, re.MULTILINE))
    if missing.isdisjoint(re.findall(r"(?<![.\w])(\w+)\(", own)):
        return source
    return f"{own.rstrip()}\n\n{heading}{support}"


def _without_annotations(source: str) -> str:
    """Each function's header must be one line."""
    lines = source.split("\n")
    for node in ast.walk(parse(source)):
        if isinstance(node, ast.FunctionDef):
            for argument in node.args.args:
                argument.annotation = None
            lines[node.lineno - 1] = f"{' ' * node.col_offset}def {node.name}({ast.unparse(node.args)}):"
    return re.sub(r": Any(?= =)|  # type: ignore.*", "", "\n".join(lines))
