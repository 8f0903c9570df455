"""The workload at which a definition is optimised."""

from __future__ import annotations

import ast
from math import prod

from kernelpro.definitions import arithmetic, constraints
from kernelpro.definitions.reading import Benchmark
from kernelpro.definitions.schema import Definition, DrawnInput, Workload, shape_of
from kernelpro.definitions.stand_ins import index_bound
from kernelpro.definitions.stored import missing_inputs
from kernelpro.records import InputError

MADE_UP = "made-up"  # in place of a uuid
ONLY_AXIS, ONE_OF_SEVERAL, POOL = 64, 16, 1024  # a pool is all the tokens of a batch, or all the pages of a cache
MOST_DOUBLINGS = 12


def choose_workload(benchmark: Benchmark, uuid: str | None = None) -> Workload:
    """By default the largest, since sizes beyond the declared ones are not verified.

    Kernels that are made for a size of 1 cover no other, so workloads with fewer such sizes come first.
    """
    if uuid is not None:
        named = [x for x in benchmark.workloads if x.uuid == uuid]
        if len(named := named or [x for x in benchmark.workloads if x.uuid.startswith(uuid)]) != 1:
            raise InputError(f"--workload {uuid}: {len(named) or 'no'} workloads have a uuid that begins so")
        return named[0]
    if not benchmark.workloads:
        try:
            return made_up_workload(benchmark.definition)
        except ValueError as error:
            raise InputError(f"{benchmark.path} has no workloads, and {error}: give a file with --workloads") from None

    def rank(workload: Workload) -> tuple[int, bool, int]:
        units = sum(workload.axes[axis] <= 1 for axis in benchmark.definition.var_axes)
        return -units, not missing_inputs(benchmark, workload), elements(benchmark.definition, workload)

    return max(benchmark.workloads, key=rank)


def elements(definition: Definition, workload: Workload) -> int:
    sizes = definition.sizes(workload.axes)
    return sum(prod(shape_of(spec, sizes)) for spec in (*definition.inputs.values(), *definition.outputs.values()))


def made_up_workload(definition: Definition) -> Workload:
    """Small sizes that meet the constraints. It says nothing of the inputs, unless the definition can make them."""
    pools = {*constraints.totals(definition).values(), *(index_bound(definition, name) for name in definition.inputs)}
    usual = ONLY_AXIS if len(definition.var_axes) == 1 else ONE_OF_SEVERAL
    axes = {axis: POOL if axis in pools else usual for axis in definition.var_axes}
    custom = definition.inputs if definition.custom_inputs_entrypoint else ()
    for _ in range(MOST_DOUBLINGS):
        sizes = definition.sizes(axes)
        derived = constraints.derived_axes(definition, list(constraints.on_axes(definition, sizes)))
        axes |= {axis: arithmetic.size(formula, sizes) for axis, formula in derived.items()}
        broken = [node for node, holds in constraints.on_axes(definition, definition.sizes(axes)).items() if not holds]
        if not broken:
            return Workload(uuid=MADE_UP, axes=axes, inputs={name: DrawnInput(type="custom") for name in custom})
        doubled = (axes | {axis: 2 * size} for axis, size in axes.items())
        axes = next((more for more in doubled if _is_nearer(definition, broken[0], axes, more)), axes)
    raise ValueError(f"no sizes were found for which {ast.unparse(broken[0])}")


def _is_nearer(definition: Definition, comparison: ast.Compare, before: dict[str, int], after: dict[str, int]) -> bool:
    difference = ast.BinOp(comparison.left, ast.Sub(), comparison.comparators[0])
    old, new = (arithmetic.evaluate(difference, definition.sizes(axes)) for axes in (before, after))
    return bool(arithmetic.evaluate(comparison, definition.sizes(after))) or abs(new) < abs(old)
