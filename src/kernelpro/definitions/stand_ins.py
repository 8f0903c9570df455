"""Valid values, at any sizes, for inputs that random numbers would not suit: offsets, indices, lengths and thresholds.

A definition does not say what such an input may hold, so its constraints and the field's usual names decide.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from kernelpro.definitions import constraints
from kernelpro.definitions.random_inputs import as_tuple
from kernelpro.definitions.schema import Definition

OFFSETS = r"indptr|cu_seq|offsets$"
INDICES = r"(indices|index|idx|ids|table|tables|positions|slots|slot_mapping)$"
INDEXED = r"cache|state(?!s)|pool|embed|weight"
PAGE_SIZE = r"(page|block)_size"


def stand_in(definition: Definition, name: str, variables: Mapping[str, str]) -> str | None:
    """A Python expression, or None if nothing is known of the input. `variables` has one for each size in a shape."""
    spec = definition.inputs[name]
    sizes = [variables[axis] for axis in spec.shape or ()]
    shape, dtype = as_tuple(sizes), f"torch.{spec.dtype}"
    if not spec.is_integer:
        is_share = name in ("top_p", "min_p") and spec.dtype != "bool"
        return f"torch.empty({shape}).uniform_(0.1, 0.95).to({dtype})" if is_share else None
    if len(sizes) == 1 and (total := _total(definition, name)):
        return f"example_offsets({sizes[0]}, {variables[total]}).to({dtype})"
    if bound := index_bound(definition, name):
        return f"example_indices({shape}, {variables[bound]}).to({dtype})"
    if factors := _longest(definition, name):
        return f"torch.randint(1, {' * '.join(variables[axis] for axis in factors)} + 1, {shape}, dtype={dtype})"
    if name == "top_k" and (scores := _first_shape(definition)):
        return f"torch.randint(1, int({variables[scores[-1]]} ** 0.5) + 1, {shape}, dtype={dtype})"
    return None


def index_bound(definition: Definition, name: str) -> str | None:
    """The axis that an input indexes: the first of a cache, a state or a stack of weights."""
    spec = definition.inputs[name]
    if not (spec.is_integer and re.search(INDICES, name)):
        return None
    shapes = [x.shape for other, x in definition.inputs.items() if x.shape and re.search(INDEXED, other)]
    return next((shape[0] for shape in shapes if len(shape) > 1 and shape[0] not in (spec.shape or ())), None)


def _total(definition: Definition, name: str) -> str | None:
    """Without a constraint, offsets can be told only if all the other inputs have the same number of rows."""
    rows = {x.shape[0] for x in definition.inputs.values() if x.shape and not x.is_integer} & {*definition.var_axes}
    guess = rows.pop() if len(rows) == 1 and re.search(OFFSETS, name) else None
    return constraints.totals(definition).get(name, guess)


def _longest(definition: Definition, name: str) -> list[str]:
    """The axes whose product bounds a length: a page, or a row of a page table."""
    page = [axis for axis in definition.axes if re.fullmatch(PAGE_SIZE, axis)][:1]
    if not (page and re.search(constraints.LENGTHS, name)):
        return []
    if "last_page" in name:
        return page
    tables = [x.shape for other, x in definition.inputs.items() if x.shape and index_bound(definition, other)]
    return next(([shape[-1], *page] for shape in tables if len(shape) == 2), [])


def _first_shape(definition: Definition) -> list[str]:
    return next((spec.shape for spec in definition.inputs.values() if spec.shape and not spec.is_integer), [])
