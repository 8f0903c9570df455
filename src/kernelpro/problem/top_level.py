"""Which of an op file's top-level statements make its `Model` what it is.

Names show most of them. Whether a call or a decorator changes something that `Model` uses is found by running the file.
"""

from __future__ import annotations

import ast
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import FrameType, ModuleType
from typing import Any

from kernelpro.problem.effects import ObjectSnapshot
from kernelpro.problem.opfile import Problem
from kernelpro.problem.source import is_main_block, names_bound, names_used, needed_by
from kernelpro.problem.user_imports import Folder

IMPORTED_FILES = "*"  # in place of a name: anything in the user's other files
_RUNS = itertools.count()  # a problem runs each text only once


def statements_for_model(problem: Problem, tree: ast.Module) -> list[ast.stmt]:
    """In file order. `tree` is that of the problem's source."""
    folder, body = Folder(problem.path.parent), [x for x in tree.body if not is_main_block(x)]
    local = [x for x in body if isinstance(x, ast.Import | ast.ImportFrom) and folder.imported_by(ast.unparse(x))]
    read = set().union(*map(names_used, tree.body))
    kept: set[ast.stmt] = {x for x in body if isinstance(x, ast.ImportFrom) and x.module == "__future__"}
    kept |= {x for x in local if read.isdisjoint(names_bound(x))}  # it is there for what it registers
    kept |= set(needed_by(tree, ["Model"]))
    outside = {
        name for x in body if isinstance(x, ast.Import | ast.ImportFrom) and x not in local for name in names_bound(x)
    }
    own = {name for x in body for name in names_bound(x)} - outside
    has_star = "*" in own
    doubtful = [
        x
        for x in body
        if x not in kept and not is_inert(x, own) and (has_star or names_used(x) & own or _binds_otherwise(x))
    ]
    changes = _changes(problem, doubtful) if doubtful else {}
    if any(name not in (*sys.stdlib_module_names, "torch", "numpy") for name in _packages(kept.difference(local))):
        kept |= {x for x in body if isinstance(x, ast.Expr) and ast.unparse(x).startswith("sys.path.")}
    while True:
        wanted = {"Model", IMPORTED_FILES}.union(*map(names_used, kept))
        more = {x for x in changes if changes[x] & wanted}.union(needed_by(tree, wanted)) - kept
        if not more:
            return [x for x in body if x in kept]
        kept |= more


def is_inert(statement: ast.stmt, own: set[str] | None = None) -> bool:
    """Whether it does no more than bind names. A class can do more through a base among `own`, or any if None."""
    if isinstance(statement, ast.FunctionDef):
        return not statement.decorator_list
    if isinstance(statement, ast.ClassDef):
        bases = {ast.unparse(x).partition(".")[0] for x in statement.bases} - {"nn", "torch", "object"}
        return not statement.decorator_list and not statement.keywords and not (bases if own is None else bases & own)
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        stores = [x for x in ast.walk(statement) if isinstance(getattr(x, "ctx", None), ast.Store)]
        has_calls = any(isinstance(x, ast.Call | ast.NamedExpr) for x in ast.walk(statement))
        return not has_calls and all(isinstance(x, ast.Name | ast.Tuple) for x in stores)
    is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_text or isinstance(statement, ast.Import | ast.ImportFrom)


def _binds_otherwise(statement: ast.stmt) -> bool:
    """Than `names_bound` knows of: by a loop, `with`, `:=` or `globals()`."""
    stored = {x.id for x in ast.walk(statement) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
    return bool(stored - names_bound(statement) or names_used(statement) & {"globals", "exec", "vars", "locals"})


def _packages(statements: set[ast.stmt]) -> Iterator[str]:
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield (getattr(node, "module", None) or node.names[0].name).partition(".")[0]


def _changes(problem: Problem, doubtful: Sequence[ast.stmt]) -> dict[ast.stmt, set[str]]:
    """For each: the top-level names that it binds, or through which something that it changes can be reached."""
    by_line = defaultdict(list)
    for statement in doubtful:
        first = min(x.lineno for x in (statement, *getattr(statement, "decorator_list", ())))
        for line in range(first, (statement.end_lineno or first) + 1):
            by_line[line].append(statement)
    changes: dict[ast.stmt, set[str]] = defaultdict(set)
    modules = [x.name for x in Folder(problem.path.parent).imported_by(problem.source)]
    running: list[ast.stmt] = []
    before: dict[str, Any] = {}
    snapshots: dict[str, ObjectSnapshot] = {}

    def on_line(frame: FrameType, event: str, argument: Any) -> Any:
        now, scope = by_line.get(frame.f_lineno, []) if event != "return" else [], frame.f_globals
        if now != running:
            changed = {name for name, x in scope.items() if name not in before or before[name] is not x}
            changed |= {name for name, snapshot in snapshots.items() if snapshot.changed()}
            for statement in running:
                changes[statement] |= changed
            running[:] = now
            before.clear()
            snapshots.clear()
            before.update(scope if now else {})
            roots = {name: x for name, x in before.items() if not name.startswith("__")}
            roots[IMPORTED_FILES] = [vars(sys.modules[name]) for name in modules if now and name in sys.modules]
            for name, root in roots.items():
                snapshots.setdefault(name, ObjectSnapshot(with_tensors=True)).add(name, root)
        return on_line

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        return on_line if (frame.f_code.co_name, frame.f_code.co_filename) == ("<module>", str(problem.path)) else None

    previous = sys.gettrace()
    with _imported_afresh(modules, Folder(problem.path.parent).root):
        sys.settrace(on_call)
        try:
            replace(problem, source=f"{problem.source}\n# run {next(_RUNS)}\n").module()
        finally:
            sys.settrace(previous)
    return changes


@contextmanager
def _imported_afresh(names: Sequence[str], root: str) -> Iterator[None]:
    """What the op did to the files that it imports would not show a second time."""

    def take() -> dict[str, ModuleType]:
        return {x: sys.modules.pop(x) for x in list(sys.modules) if x in names or x.partition(".")[0] == root}

    first = take()
    try:
        yield
    finally:
        take()
        sys.modules.update(first)
