"""The text of `Model` and of all it needs, for a kernel file that has to stand alone.

The op's own statements are copied to the top level. Each file that it imports keeps a namespace of its own.
"""

from __future__ import annotations

import ast
import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib.resources import files
from pathlib import Path

from kernelpro.problem.opfile import Problem
from kernelpro.problem.source import is_main_block, names_bound, names_used, parse, splice
from kernelpro.problem.top_level import is_inert, statements_for_model
from kernelpro.problem.user_imports import Folder

LARGEST_PACKAGE = 1 << 18  # characters; a larger one beside the op stays an import
WITHOUT_ARGUMENTS = (
    "given_argv, sys.argv = sys.argv, sys.argv[:1]  # the op was verified with its defaults",
    "sys.argv = given_argv",
)


@dataclass(frozen=True)
class CarriedSource:
    imports: tuple[str, ...]
    definitions: tuple[str, ...]
    names: frozenset[str]

    def binds_as(self, name: str, line: str) -> bool:
        """Whether it gives `name` the meaning that this import does."""
        packages = {x.split()[1].partition(".")[0] for x in self.imports if x.startswith("import ") and " as " not in x}
        return line in self.imports or (line.startswith(f"import {name}") and name in packages)


def carried_source(problem: Problem) -> CarriedSource:
    return _carried(problem, tuple(problem.files().items()))


@lru_cache(maxsize=16)
def _carried(problem: Problem, imported: tuple[tuple[Path, str], ...]) -> CarriedSource:
    tree, folder = parse(problem.source), problem.path.parent
    statements = statements_for_model(problem, tree)
    copied = _copied_files(problem, "\n".join(map(ast.unparse, statements)))
    tops = {path.relative_to(folder).parts[0].removesuffix(".py") for path in copied if path.is_relative_to(folder)}
    local = [node for statement in statements for node in ast.walk(statement) if _is_local(node, tops)]
    at_once = [node for node in _run_at_import(statements) if node in local]
    source = splice(problem.source, {node: f"FILES.run({ast.unparse(node)!r}, globals())" for node in at_once})
    bound = [name for statement in statements for name in names_bound(statement)]
    imports, definitions = list[str](), list[str]()
    is_early = True  # no statement so far can have changed what an import finds
    for statement, text in zip(tree.body, _texts(source), strict=True):
        if statement in statements:
            is_import = isinstance(statement, ast.Import | ast.ImportFrom) and statement not in local
            is_unique = all(bound.count(name) == 1 or name == "torch" for name in names_bound(statement))
            is_early &= "sys.path" not in text and "environ" not in text
            is_hoisted = is_import and is_early and (is_unique or not definitions)
            imports += _one_each(statement) if is_hoisted else []
            definitions += [] if is_hoisted else [text]
    own = "\n".join(definitions)
    texts = _trimmed(copied, "\n".join(map(ast.unparse, statements)))
    if texts:
        imports += ["import builtins", "import importlib.machinery", "import linecache", "import sys"]
        inside = ["__builtins__ = FILES.builtins  # for the imports inside functions"] * (len(local) > len(at_once))
        definitions[:0] = [files(__package__).joinpath("files.py.txt").read_text().strip(), _table(folder, texts)]
        definitions[2:2] = inside
    if any("__file__" in names_used(statement) for statement in statements):
        definitions.insert(0, f"__file__ = {str(problem.path)!r}  # the op finds its data from here")
    if re.search(r"\b(parse_\w*args|argv)\b", "\n".join([own, *texts.values()])):
        imports.append("import sys")
        definitions = [WITHOUT_ARGUMENTS[0], *definitions, WITHOUT_ARGUMENTS[1]]
    ours = ["FILES", "CarriedFiles"] if texts else []
    return CarriedSource(tuple(imports), tuple(definitions), frozenset([*bound, *ours]))


def _one_each(statement: ast.stmt) -> list[str]:
    """`import torch, math` as two statements, so that each can be compared with ours."""
    parts = [ast.Import([alias]) for alias in statement.names] if isinstance(statement, ast.Import) else [statement]
    return list(map(ast.unparse, parts))


def _texts(source: str) -> Iterator[str]:
    """Of each top-level statement, as it was written."""
    body, lines = parse(source).body, source.split("\n")
    for statement in body:
        first = min([statement.lineno, *(x.lineno for x in getattr(statement, "decorator_list", []))])
        last = statement.end_lineno or first
        is_alone = sum(other.lineno <= last and first <= (other.end_lineno or 0) for other in body) == 1
        yield "\n".join(lines[first - 1 : last]) if is_alone else ast.unparse(statement)


def _is_local(node: ast.AST, tops: set[str]) -> bool:
    if isinstance(node, ast.ImportFrom):
        return bool(node.level) or (node.module or "").partition(".")[0] in tops
    return isinstance(node, ast.Import) and any(alias.name.partition(".")[0] in tops for alias in node.names)


def _run_at_import(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        yield node
        if not isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield from _run_at_import(list(ast.iter_child_nodes(node)))


def _copied_files(problem: Problem, text: str) -> dict[Path, str]:
    folder = Folder(problem.path.parent)
    modules = [x for x in folder.imported_by(text) if x.path != problem.path]
    sizes: dict[str, int] = {}
    for module in (x for x in modules if not folder.is_relative(x.name) and x.path.parent != folder.path):
        top = module.name.partition(".")[0]
        sizes[top] = sizes.get(top, 0) + len(module.text)
    return {x.path: x.text for x in modules if sizes.get(x.name.partition(".")[0], 0) <= LARGEST_PACKAGE}


def _trimmed(copied: Mapping[Path, str], op_text: str) -> dict[Path, str]:
    """Each file less its main block, and less the definitions and outside imports that no carried line mentions."""
    tops = {part.removesuffix(".py") for path in copied for part in path.parts}
    pending = {
        statement: (path, text)
        for path, source in copied.items()
        for statement, text in zip(parse(source).body, _texts(source), strict=True)
        if not is_main_block(statement)
    }
    kept: set[ast.stmt] = set()
    words = {"*", "annotations", "__getattr__", "__all__", *re.findall(r"\w+", op_text)}
    is_dynamic = any(re.search(r"\b(globals|vars|eval|dir)\(", x) for x in (op_text, *copied.values()))

    def is_needed(statement: ast.stmt) -> bool:
        return (
            is_dynamic or not is_inert(statement) or _is_local(statement, tops) or bool(names_bound(statement) & words)
        )

    while more := [statement for statement in pending if statement not in kept and is_needed(statement)]:
        kept.update(more)
        words.update(*(re.findall(r"\w+", ast.unparse(statement)) for statement in more))
        is_dynamic |= any("getattr(" in pending[statement][1] for statement in more) or "getattr(" in op_text
    return {path: "\n".join(x for s, (at, x) in pending.items() if at == path and s in kept) for path in copied}


def _table(folder: Path, texts: Mapping[Path, str]) -> str:
    root = Path(os.path.commonpath([folder, *(path.parent for path in texts)]))
    rows = []
    for path, text in texts.items():
        if "__file__" in text:
            head = re.match(r"(?s)(.*from __future__ [^\n]*\n)?", text)
            text = f"{head[0]}__file__ = {str(path)!r}\n{text[head.end() :]}" if head else text
        quoted = f"r'''\n{text}\n'''" if "'''" not in text and "\r" not in text else repr(text)
        rows.append(f'    "{path.relative_to(root).as_posix()}": {quoted},')
    name = "op_files_" + hashlib.sha256("".join(rows).encode()).hexdigest()[:8]
    return "\n".join([f'FILES = CarriedFiles("{name}", {list(folder.relative_to(root).parts)}, {{', *rows, "})"])
