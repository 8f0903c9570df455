"""What a definition's constraints say about its axes. They are free text, so those of any other form are left aside."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from contextlib import suppress

from kernelpro.definitions import arithmetic
from kernelpro.definitions.schema import Definition

LENGTHS = r"(len|lens|lengths)$"


def on_axes(definition: Definition, sizes: Mapping[str, int]) -> dict[ast.Compare, bool]:
    """The comparisons of axes, and whether each holds."""
    found = {}
    for text in (*(definition.constraints or ()), *_implied(definition)):
        with suppress(ValueError):
            if isinstance(node := arithmetic.parsed(text), ast.Compare):
                found[node] = bool(arithmetic.evaluate(node, sizes))
    return found


def _implied(definition: Definition) -> list[str]:
    """Offsets have one entry more than there are sequences, which not all definitions say."""
    shapes = {name: spec.shape or [] for name, spec in definition.inputs.items() if spec.is_integer}
    lists = {name: shape[0] for name, shape in shapes.items() if len(shape) == 1 and shape[0] in definition.var_axes}
    offsets = {lists[name] for name in totals(definition) if name in lists}
    lengths = {axis for name, axis in lists.items() if re.search(LENGTHS, name)} - offsets
    return [f"{offsets.pop()} == {lengths.pop()} + 1"] if len(offsets) == len(lengths) == 1 else []


def derived_axes(definition: Definition, comparisons: list[ast.Compare]) -> dict[str, ast.expr]:
    """The variable axes that follow from others, as in `len_indptr == batch_size + 1`. None follows from another."""
    found: dict[str, ast.expr] = {}
    free = set(definition.axes) - set(definition.expressions)
    for node in comparisons:
        match node:
            case ast.Compare(ast.Name(id=name), [ast.Eq()], [formula]) if name in definition.var_axes:
                is_used = any(name in arithmetic.names_in(other) for other in found.values())
                if name not in found and not is_used and arithmetic.names_in(formula) <= free - {name, *found}:
                    found[name] = formula
    return found


def totals(definition: Definition) -> dict[str, str]:
    """For each input that must end at an axis's size, as in `total_q == qo_indptr[-1].item()`: that axis."""
    found = {}
    for text in definition.constraints or ():
        sides = re.sub(r"\s|\.item\(\)", "", text).split("==")
        for axis, end in (sides, sides[::-1]) if len(sides) == 2 else ():
            if axis in definition.axes and end.endswith("[-1]") and end[:-4] in definition.inputs:
                found[end[:-4]] = axis
    return found
