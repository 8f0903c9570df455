"""What a Triton kernel does with one of its constants."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

RANGES = ("range", "static_range")


@dataclass(frozen=True)
class Role:
    is_block: bool = False  # positions advance by it; a constant that only spans a row must stay as large as the row
    grid_axes: frozenset[int] = frozenset()  # whose program ids it multiplies
    extents: frozenset[str] = frozenset()  # the sizes that it divides into blocks


def called(node: ast.AST) -> str:
    """The last part of the name that `node` calls, if it is a call."""
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""


def names_in(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def division(node: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    if isinstance(node, ast.Call) and called(node) in ("cdiv", "ceil_div") and len(node.args) == 2:
        return node.args[0], node.args[1]
    return (node.left, node.right) if isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv) else None


def bound(call: ast.Call, function: ast.FunctionDef) -> dict[str, ast.expr]:
    """Arguments by parameter. Those between two starred ones have no known place, and are left out."""
    parameters = [argument.arg for argument in function.args.args]
    named = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    stars = [place for place, argument in enumerate(call.args) if isinstance(argument, ast.Starred)]
    if not stars:
        return dict(zip(parameters, call.args, strict=False)) | named
    unnamed = [name for name in parameters if name not in named]
    last = zip(reversed(unnamed), reversed(call.args[stars[-1] + 1 :]), strict=False)
    return dict(zip(parameters, call.args[: stars[0]], strict=False)) | dict(last) | named


def has_matmul(kernel: ast.FunctionDef, kernels: Mapping[str, ast.FunctionDef]) -> bool:
    calls, others = set(map(called, ast.walk(kernel))), _without(kernels, kernel)
    return bool(calls & {"dot", "dot_scaled"}) or any(has_matmul(others[name], others) for name in calls & set(others))


def role_of(name: str, kernel: ast.FunctionDef, kernels: Mapping[str, ast.FunctionDef]) -> Role:
    """`kernels` are the file's jitted functions, into which the constant is followed."""
    by_axis = [_derived(kernel, _is_program_id(axis)) for axis in range(3)]
    is_offset = _derived(kernel, lambda node: called(node) == "arange" and name in names_in(node))
    is_block, axes, extents = False, set[int](), set[str]()
    for node in ast.walk(kernel):
        for factor in _factors(node, name):
            is_block = True
            axes.update(axis for axis, depends in enumerate(by_axis) if depends(factor))
        if (parts := division(node)) and ast.unparse(parts[1]) == name:
            is_block = True
            extents.add(ast.unparse(parts[0]))
        if isinstance(node, ast.Compare) and is_offset(node.left):
            extents.add(ast.unparse(node.comparators[0]))
        if isinstance(node, ast.Call):
            steps = node.args[2:] if called(node) in RANGES else node.args[1:] if called(node) == "advance" else []
            is_block |= any(name in names_in(step) for step in steps)
            if helper := _without(kernels, kernel).get(called(node)):
                passed = [inner for inner, value in bound(node, helper).items() if ast.unparse(value) == name]
                is_block |= any(role_of(inner, helper, _without(kernels, kernel)).is_block for inner in passed)
    return Role(is_block, frozenset(axes), frozenset(extents))


def _without(kernels: Mapping[str, ast.FunctionDef], kernel: ast.FunctionDef) -> dict[str, ast.FunctionDef]:
    return {name: other for name, other in kernels.items() if other is not kernel}


def _factors(node: ast.AST, name: str) -> Iterator[ast.expr]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        for one, other in ((node.left, node.right), (node.right, node.left)):
            if ast.unparse(one) == name and not isinstance(other, ast.Constant):
                yield other


def _is_program_id(axis: int) -> Callable[[ast.AST], bool]:
    return lambda node: called(node) == "program_id" and ast.unparse(node).endswith(f"{axis})")


def _derived(kernel: ast.FunctionDef, is_origin: Callable[[ast.AST], bool]) -> Callable[[ast.AST], bool]:
    """A test of whether an expression holds an origin, or a variable that was computed from one."""
    names: set[str] = set()

    def depends(expression: ast.AST) -> bool:
        return bool(names & names_in(expression)) or any(map(is_origin, ast.walk(expression)))

    ranges = [(x.target, x.iter) for x in ast.walk(kernel) if isinstance(x, ast.For) and isinstance(x.iter, ast.Call)]
    starts = [(target, call.args[0]) for target, call in ranges if len(call.args) > 1]  # as in a persistent kernel
    for target, value in sorted([*assignments(kernel), *starts], key=lambda pair: pair[0].lineno):
        names.update(names_in(target) if depends(value) else ())
    return depends


def assignments(scope: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each target with its value. `a, b = 1, 2` gives two."""
    for node in ast.walk(scope):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                    yield from zip(target.elts, node.value.elts, strict=False)
                else:
                    yield target, node.value
