"""The constants that a file's launches are tuned by, and the same file with other values for them."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal

from kernelpro.tuner.host_code import HostCode, defaults
from kernelpro.tuner.kernel_roles import Role, bound, called, division, has_matmul, names_in, role_of

Kind = Literal["tile", "step", "num_warps", "num_stages"]  # a tile is a program's share, and a step a loop's
OPTIONS: dict[Kind, int] = {"num_warps": 4, "num_stages": 3}  # Triton's defaults
COMPUTED = 0  # the value of an option that the file works out; a number may replace its expression


@dataclass(frozen=True, order=True)
class Site:
    """Bytes of the file, which hold the value plus `offset`. If there are none, `prefix` and the value go there."""

    start: int
    end: int
    offset: int = 0
    prefix: str = ""


@dataclass(frozen=True)
class Constant:
    name: str
    kind: Kind
    value: int
    kernels: frozenset[str]
    sites: frozenset[Site]
    in_matmul: bool


def with_values(source: str, values: Mapping[Constant, int]) -> str:
    data = source.encode()
    edits = [(site, value) for constant, value in values.items() if value != constant.value for site in constant.sites]
    for site, value in sorted(edits, key=lambda edit: (edit[0].start, bool(edit[0].prefix)), reverse=True):
        data = data[: site.start] + f"{site.prefix}{value + site.offset}".encode() + data[site.end :]
    return data.decode()


def constants_in(source: str) -> list[Constant]:
    """Those that are written in one place, as when two launches read one variable, change as one."""
    try:
        found = list(_Reader(source).constants())
    except (SyntaxError, ValueError, RecursionError):  # the verifier says what is wrong with it
        return []
    merged: list[Constant] = []
    for constant in found:
        for other in [other for other in merged if other.sites & constant.sites]:
            merged.remove(other)
            name = other.name if constant.name in other.name.split("/") else f"{other.name}/{constant.name}"
            constant = replace(
                other, name=name, kernels=other.kernels | constant.kernels, sites=other.sites | constant.sites
            )
        merged.append(constant)
    return merged


class _Reader:
    def __init__(self, source: str) -> None:
        self._host = HostCode(ast.parse(source))
        self._line_starts = [0, *accumulate(map(len, source.encode().splitlines(keepends=True)))]
        functions = [node for node in ast.walk(self._host.module) if isinstance(node, ast.FunctionDef)]
        self._kernels = {f.name: f for f in functions if any("jit" in ast.unparse(x) for x in f.decorator_list)}

    def constants(self) -> Iterator[Constant]:
        for node in ast.walk(self._host.module):
            match node:
                case ast.Call(func=ast.Subscript(value=ast.Name(id=name), slice=grid)) if name in self._kernels:
                    yield from self._of_launch(node, grid, self._kernels[name])

    def _of_launch(self, call: ast.Call, grid: ast.expr, kernel: ast.FunctionDef) -> Iterator[Constant]:
        arguments, in_matmul = defaults(kernel) | bound(call, kernel), has_matmul(kernel, self._kernels)
        tuners = [x for x in kernel.decorator_list if isinstance(x, ast.Call) and called(x) == "autotune"]
        configs = [self._only_config(tuner) for tuner in tuners]
        spread = [
            self._host.entries(x) for x in [*(k.value for k in call.keywords if not k.arg), *filter(None, configs)]
        ]
        for entries in spread:
            arguments |= entries

        def constant(name: str, kind: Kind, value: int, *sites: Site) -> Constant:
            return Constant(name, kind, value, frozenset([kernel.name]), frozenset(sites), in_matmul)

        blocks = dict(self._blocks(kernel, arguments))
        for name, (literal, role) in blocks.items():
            rivals = {other: its for other, (written, its) in blocks.items() if written.value == literal.value}
            copies = self._copies_in_grid(grid, name, _value(literal), rivals, arguments)
            yield constant(name, "tile" if role.grid_axes else "step", _value(literal), self._site(literal), *copies)
        options_at = configs[0] if configs else call if all(spread) else None
        has_loop = any(isinstance(node, ast.For) for node in ast.walk(kernel))
        for option, default in OPTIONS.items():
            if option in arguments and (written := self._host.literal(arguments[option])):
                yield constant(option, option, _value(written), self._site(written))
            elif computed := next((keyword.value for keyword in call.keywords if keyword.arg == option), None):
                yield constant(option, option, COMPUTED, self._site(computed))
            elif option not in arguments and options_at and (option == "num_warps" or (in_matmul and has_loop)):
                end = max(
                    [
                        0,
                        *(
                            site.end
                            for site in [*map(self._site, options_at.args), *map(self._site, options_at.keywords)]
                        ),
                    ]
                )
                yield from [constant(option, option, default, Site(end, end, prefix=f", {option}="))] * bool(end)

    def _only_config(self, autotune: ast.Call) -> ast.Call | None:
        """With several, Triton chooses."""
        listed = [*autotune.args, *(keyword.value for keyword in autotune.keywords if keyword.arg == "configs")]
        configs = getattr(self._host.definition(listed[0]), "elts", []) if listed else []
        return configs[0] if len(configs) == 1 and called(configs[0]) == "Config" else None

    def _blocks(
        self, kernel: ast.FunctionDef, arguments: Mapping[str, ast.expr]
    ) -> Iterator[tuple[str, tuple[ast.Constant, Role]]]:
        """Its constexpr parameters, and the module's constants that it reads."""
        parameters = {x.arg: x.annotation and "constexpr" in ast.unparse(x.annotation) for x in kernel.args.args}
        given = {name: arguments[name] for name in parameters if parameters[name] and name in arguments}
        read = {node.id: node for node in ast.walk(kernel) if isinstance(node, ast.Name)}
        for name, node in (given | {name: read[name] for name in sorted(names_in(kernel) - set(parameters))}).items():
            literal = self._host.literal(node)
            if literal and _value(literal).bit_count() == 1 and (role := role_of(name, kernel, self._kernels)).is_block:
                yield name, (literal, role)

    def _copies_in_grid(
        self, grid: ast.expr, name: str, value: int, rivals: Mapping[str, Role], arguments: Mapping[str, ast.expr]
    ) -> Iterator[Site]:
        """As in `cdiv(n, 32)` or `(n + 31) // 32`. `rivals` are all the kernel's blocks of that value."""
        for axis, parts in enumerate(self._host.grid_axes(grid)):
            owners = {other: role for other, role in rivals.items() if axis in role.grid_axes}
            for size, divisor in filter(None, map(division, parts)):
                if name not in owners or not isinstance(divisor, ast.Constant) or divisor.value != value:
                    continue
                terms = {ast.unparse(term) for term in ast.walk(size) if isinstance(term, ast.expr)}
                by_size = [
                    other
                    for other, role in owners.items()
                    if any(ast.unparse(arguments[extent]) in terms for extent in role.extents & set(arguments))
                ]
                if name in (by_size or owners):
                    yield self._site(divisor)
                    added = [x.right for x in ast.walk(size) if isinstance(x, ast.BinOp) and isinstance(x.op, ast.Add)]
                    for term in (term for term in added if isinstance(term, ast.Constant)):
                        yield from [self._site(term, _value(term) - value)] * (term.value in (value, value - 1))

    def _site(self, node: ast.expr | ast.keyword, offset: int = 0) -> Site:
        assert node.end_lineno and node.end_col_offset
        starts = self._line_starts
        return Site(
            starts[node.lineno - 1] + node.col_offset, starts[node.end_lineno - 1] + node.end_col_offset, offset
        )


def _value(literal: ast.Constant) -> int:
    return literal.value if isinstance(literal.value, int) else 0
