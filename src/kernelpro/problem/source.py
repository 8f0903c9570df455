"""Read and edit an op file's text. Edits keep line numbers, so messages still point at the user's line."""

from __future__ import annotations

import ast
import dis
import io
import re
import symtable
import threading
import tokenize
from collections.abc import Iterable, Mapping
from functools import lru_cache
from types import CodeType
from typing import Any

from kernelpro.records import InputError

GENERATORS = ("get_inputs", "get_init_inputs")
_PARSING = threading.RLock()


def parse(source: str) -> ast.Module:
    """Python 3.11 keeps one recursion depth for all threads, so two that parse at once can raise `SystemError`."""
    with _PARSING:
        return ast.parse(source)


@lru_cache(maxsize=32)  # most kernel files have the same support code
def globals_read(source: str) -> set[str]:
    """The module-level names in a whole file. It is many times faster than `names_used` on each statement."""
    with _PARSING:
        tables, found = [symtable.symtable(source, "<file>", "exec")], set[str]()
    while tables:
        tables += (table := tables.pop()).get_children()
        found.update(table.get_globals() if isinstance(table, symtable.Function) else table.get_identifiers())
    return found


def names_used(statement: ast.stmt) -> set[str]:
    """The module-level names that a top-level statement reads; parameters and local variables hide them."""
    codes, found = [compile(ast.Module([statement], []), "<op>", "exec", dont_inherit=True)], set()
    while codes:
        code = codes.pop()
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        found |= {op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return found


def names_bound(statement: ast.stmt) -> set[str]:
    """The module-level names that a top-level statement defines or alters."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return {name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)}
    return {
        name
        for inner in ast.walk(statement)
        if inner is not statement and isinstance(inner, ast.stmt)
        for name in names_bound(inner)
    }


def needed_by(tree: ast.Module, roots: Iterable[str]) -> list[ast.stmt]:
    """The top-level statements that the names in `roots` depend on, in file order."""
    statements = [statement for statement in tree.body if not is_main_block(statement)]
    wanted, kept, changes = set(roots), set(), _names_changed(statements)
    while more := [s for s in statements if s not in kept and changes[s] & (wanted | {"*"})]:
        kept.update(more)
        wanted.update(*map(names_used, more))
    return [statement for statement in statements if statement in kept]


def _names_changed(statements: list[ast.stmt]) -> dict[ast.stmt, set[str]]:
    """What each binds, and the variables that it calls for the effect alone, as in `parser.add_argument(...)`."""
    functions = {s.name for s in statements if isinstance(s, ast.FunctionDef)}
    owners: dict[str, set[str]] = {}  # each variable, with those whose methods made it: a group is its parser's

    def receivers(call: ast.expr) -> set[str]:
        if not isinstance(call, ast.Call):
            return set()
        given = call.args if getattr(call.func, "id", None) in functions else [call.func]
        return {name for x in given for name in owners.get(re.split(r"\W", ast.unparse(x))[0], ())}

    changes = {}
    for statement in statements:
        changes[statement] = bound = names_bound(statement)
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            owners |= {name: {name, *receivers(statement.value)} for name in bound}
        elif not isinstance(statement, ast.FunctionDef | ast.ClassDef):
            bound.update(*(receivers(x.value) for x in ast.walk(statement) if isinstance(x, ast.Expr)))
    return changes


def is_main_block(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.If) or statement.orelse:
        return False
    return "__name__" in (test := ast.unparse(statement.test)) and not re.search(r"!=|\bnot\b", test)


def splice(source: str, edits: Mapping[Any, str]) -> str:
    lines = [line.encode() for line in source.split("\n")]  # ast counts columns in UTF-8 bytes
    for node in sorted(edits, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        text = edits[node] if first == last else "(" + edits[node] + "\n" * (last - first) + ")"
        joined = lines[first][: node.col_offset] + text.encode() + lines[last][node.end_col_offset :]
        lines[first : last + 1] = joined.split(b"\n")
    return b"\n".join(lines).decode()


def renamed(source: str, names: Mapping[str, str]) -> str:
    """`source` with other names for these variables. Attributes and strings stay as they are."""
    lines = source.split("\n")
    tokens = list(tokenize.generate_tokens(io.StringIO(source).readline)) if names else []
    for before, token in reversed(list(zip([None, *tokens], tokens, strict=False))):
        if token.type == tokenize.NAME and token.string in names and not (before and before.string == "."):
            (row, start), (_, end) = token.start, token.end
            lines[row - 1] = lines[row - 1][:start] + names[token.string] + lines[row - 1][end:]
    return "\n".join(lines)


def with_values(source: str, values: Mapping[str, str], filename: str) -> str:
    """`source` with top-level names set to other literals, as `--set NAME=VALUE` asks."""
    sites: dict[str, list[ast.expr]] = {}
    for statement in parse(source).body:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                _find_sites(target, statement.value, sites)
    edits = {}
    for name, text in values.items():
        if name not in sites:
            raise InputError(f"--set {name}: {filename} assigns no such name; it has {', '.join(sites) or 'none'}")
        try:
            value = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            raise InputError(f"--set {name}: {text!r} is not a number, a tuple or another Python literal") from None
        edits.update(dict.fromkeys(sites[name], repr(value)))
    return splice(source, edits)


def _find_sites(target: ast.expr, value: ast.expr, sites: dict[str, list[ast.expr]]) -> None:
    if isinstance(target, ast.Name):
        sites.setdefault(target.id, []).append(value)
    elif isinstance(value, ast.IfExp):
        _find_sites(target, value.body, sites)
        _find_sites(target, value.orelse, sites)
    elif isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
        for name, element in zip(target.elts, value.elts, strict=True):
            _find_sites(name, element, sites)


def with_model(source: str, filename: str) -> str:
    """`source` if it defines `Model`, else with a `Model` around the one function or layer that no other uses."""
    tree = parse(source)
    if any("Model" in names_bound(statement) for statement in tree.body):
        return source
    defined = [statement for statement in tree.body if isinstance(statement, ast.FunctionDef | ast.ClassDef)]
    helpers = {name for x in defined if x.name != "main" for name in names_used(x) - {x.name}}
    outermost = [x for x in defined if x.name not in (*helpers, *GENERATORS, "main") and not x.name.startswith("_")]
    functions = [x for x in outermost if isinstance(x, ast.FunctionDef)]
    ops = [x for x in outermost if (x in functions if functions else _has_forward(x))]
    if len(ops) != 1:
        found = f", and several things that could be the op ({', '.join(x.name for x in ops)})" if ops else ""
        raise InputError(f"{filename} has no `Model`{found}: define `class Model(nn.Module)` or one plain function")
    if isinstance(ops[0], ast.ClassDef):
        return f"{source.rstrip()}\n\n\nclass Model({ops[0].name}):\n    pass\n"
    parameters = ops[0].args
    if any(isinstance(x, ast.arg) and x.arg in ("self", ops[0].name) for x in ast.walk(parameters)):
        model = f"class Model(torch.nn.Module):\n    forward = staticmethod({ops[0].name})"
        return f"{source.rstrip()}\n\n\nimport torch\n\n\n{model}\n"
    passed = [argument.arg for argument in parameters.posonlyargs + parameters.args]
    passed += [f"*{parameters.vararg.arg}"] if parameters.vararg else []
    passed += [f"{argument.arg}={argument.arg}" for argument in parameters.kwonlyargs]
    passed += [f"**{parameters.kwarg.arg}"] if parameters.kwarg else []
    return (
        f"{source.rstrip()}\n\n\nimport torch\n\n\nclass Model(torch.nn.Module):\n"
        f"    def forward(self, {ast.unparse(parameters)}):\n        return {ops[0].name}({', '.join(passed)})\n"
    )


def _has_forward(definition: ast.FunctionDef | ast.ClassDef) -> bool:
    return any(isinstance(member, ast.FunctionDef) and member.name == "forward" for member in definition.body)
