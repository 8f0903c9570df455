"""Follow an argument of a launch back to the place where its value is written."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from kernelpro.tuner.kernel_roles import assignments, called

MOST_HOPS = 8


class HostCode:
    def __init__(self, module: ast.Module) -> None:
        self.module = module
        self._parents = {child: node for node in ast.walk(module) for child in ast.iter_child_nodes(node)}

    def definition(self, node: ast.expr) -> ast.expr:
        """The expression that a name stands for, if it is given one only once."""
        for _ in range(MOST_HOPS):
            if isinstance(node, ast.Call) and called(node) == "constexpr" and node.args:
                node = node.args[0]
            elif isinstance(node, ast.Subscript) and isinstance(key := node.slice, ast.Constant):
                node = self.entries(node.value).get(str(key.value), node)
            elif isinstance(node, ast.Name | ast.Attribute) and len(values := self._values(node)) == 1:
                node = values[0]
        return node

    def literal(self, node: ast.expr) -> ast.Constant | None:
        """Of `min(size, 1024)`, it is the limit."""
        node = self.definition(node)
        if isinstance(node, ast.Call) and called(node) == "min":
            limits = [found for found in map(self.definition, node.args) if isinstance(found, ast.Constant)]
            node = limits[0] if len(limits) == 1 else node
        return node if isinstance(node, ast.Constant) and type(node.value) is int else None

    def entries(self, node: ast.expr) -> dict[str, ast.expr]:
        """Of a dict, or of a `triton.Config`."""
        node = self.definition(node)
        if isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            return {str(key.value): value for key, value in pairs if isinstance(key, ast.Constant)}
        if isinstance(node, ast.Call) and called(node) in ("dict", "Config"):
            named = {keyword.arg: keyword.value for keyword in node.keywords if keyword.arg}
            return (self.entries(node.args[0]) if node.args else {}) | named
        return {}

    def grid_axes(self, grid: ast.expr) -> list[list[ast.AST]]:
        """For each axis, the parts of its size, with those of the names in it."""
        grid = self.definition(grid)
        grid = grid.body if isinstance(grid, ast.Lambda) else grid
        sizes = grid.elts if isinstance(grid, ast.Tuple | ast.List) else []
        return [[part for inner in ast.walk(size) for part in self._parts(inner)] for size in sizes]

    def _parts(self, node: ast.AST) -> Iterator[ast.AST]:
        yield from ast.walk(self.definition(node)) if isinstance(node, ast.Name) else [node]

    def _values(self, node: ast.Name | ast.Attribute) -> list[ast.expr]:
        name, scope = ast.unparse(node), self._parents.get(node)
        scopes = ast.ClassDef if isinstance(node, ast.Attribute) else ast.FunctionDef
        while scope is not None:
            if isinstance(scope, scopes) and (found := _assigned(scope, name)):
                return found
            if isinstance(scope, ast.FunctionDef) and name in [argument.arg for argument in scope.args.args]:
                return [value for parameter, value in defaults(scope).items() if parameter == name]
            scope = self._parents.get(scope)
        plain = [line for line in self.module.body if not isinstance(line, ast.FunctionDef | ast.ClassDef)]
        return _assigned(ast.Module(plain, []), name)


def defaults(function: ast.FunctionDef) -> dict[str, ast.expr]:
    names = [argument.arg for argument in function.args.args]
    return dict(zip(reversed(names), reversed(function.args.defaults), strict=False))


def _assigned(scope: ast.AST, name: str) -> list[ast.expr]:
    return [value for target, value in assignments(scope) if ast.unparse(target) == name]
