"""The text of `Model` and of all it needs, for a kernel file that has to stand alone."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field

from kernelpro.problem.opfile import Problem
from kernelpro.problem.source import names_bound, needed_by, parse


@dataclass
class Carried:
    imports: list[str] = field(default_factory=list)
    definitions: list[str] = field(default_factory=list)
    names: set[str] = field(default_factory=set)


def carried_source(problem: Problem) -> Carried:
    """What the op imports from files beside it is copied in as well."""
    carried = Carried()
    _carry(problem.absolute_source, ["Model"], problem.siblings(), carried, set())
    carried.definitions = list(dict.fromkeys(carried.definitions))
    return carried


def _carry(source: str, roots: Iterable[str], siblings: dict[str, str], carried: Carried, entered: set[str]) -> None:
    tree, lines = parse(source), source.split("\n")
    futures = [s for s in tree.body if isinstance(s, ast.ImportFrom) and s.module == "__future__"]
    statements = futures + needed_by(tree, roots)
    for statement in statements:
        carried.names |= names_bound(statement)
        if isinstance(statement, ast.ImportFrom) and (module := statement.module or "") in siblings:
            if module not in entered:
                wanted = [alias.name for alias in statement.names]
                wanted = _public_names(siblings[module]) if wanted == ["*"] else wanted
                _carry(siblings[module], wanted, siblings, carried, entered | {module})
            carried.definitions += [f"{alias.asname} = {alias.name}" for alias in statement.names if alias.asname]
        elif isinstance(statement, ast.Import) and (alias := statement.names[0]).name in siblings:
            local = alias.asname or alias.name
            used = [
                x
                for s in statements
                for x in ast.walk(s)
                if isinstance(x, ast.Attribute) and ast.unparse(x.value) == local
            ]
            wanted = sorted({attribute.attr for attribute in used})
            if alias.name not in entered:
                _carry(siblings[alias.name], wanted, siblings, carried, entered | {alias.name})
            carried.imports.append("import types")
            carried.definitions.append(f"{local} = types.SimpleNamespace({', '.join(f'{x}={x}' for x in wanted)})")
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            carried.imports.append(ast.unparse(statement))
        else:
            first = min([statement.lineno, *(d.lineno for d in getattr(statement, "decorator_list", []))])
            is_alone = sum(s.lineno <= first <= (s.end_lineno or 0) for s in tree.body) <= 1
            carried.definitions.append(
                "\n".join(lines[first - 1 : statement.end_lineno]) if is_alone else ast.unparse(statement)
            )


def _public_names(source: str) -> list[str]:
    return [name for statement in parse(source).body for name in names_bound(statement) if not name.startswith("_")]
