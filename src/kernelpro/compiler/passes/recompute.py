"""Compute a short convolution twice: once for the statistics of a norm, and again where the norm is applied.

Its result is then neither stored nor read back.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod

from kernelpro.compiler.ir.expr import Dot, Expr, Load, Reduce, Tensor, substitute
from kernelpro.compiler.ir.index import Axis
from kernelpro.compiler.ir.program import Program, live_tensors, returned, sources
from kernelpro.compiler.ir.traversal import rewrite, tensors_read
from kernelpro.compiler.passes.algebra import writes_midway

LONGEST_SUM = 128  # terms of one output; beyond them, a second convolution takes longer than a store and a load
LEAST_BYTES = 1 << 26  # a smaller result is read back from L2


def recompute_for_statistics(program: Program) -> None:
    if not program.convolutions or program.gradients or writes_midway(program):
        return
    live = live_tensors(program)
    statistics: dict[Tensor, list[Tensor]] = {}
    for tensor in live:
        if isinstance(tensor.body, Reduce) and tensor.body.kind == "moments" and len(read := sources(tensor)) == 1:
            statistics.setdefault(read[0], []).append(tensor)
    for source, readers in statistics.items():
        chain = _from_convolution(program, source)
        others = [x for x in live if x not in (*chain, *readers) and not set(chain).isdisjoint(sources(x))]
        is_inlined = all(x.body is not None for x in others) and set(chain).isdisjoint(returned(program))
        if chain and others and is_inlined and _is_short(program, chain[0]):
            _read_copies(program, chain, readers)


def _from_convolution(program: Program, tensor: Tensor) -> list[Tensor]:
    """A convolution and the pointwise ops that lead from it to `tensor`. Empty if they read anything else as large."""
    if tensor in program.stored or tensor.body is None or tensor.is_view:
        return []
    if tensor in program.convolutions or tensor.body.has_loop:
        return [tensor] * (tensor in program.convolutions)
    chains = [_from_convolution(program, x) for x in tensors_read(tensor.body) if 8 * x.numel.hint > tensor.numel.hint]
    if not chains or not all(chains) or len({chain[0] for chain in chains}) > 1:
        return []
    return [*dict.fromkeys(x for chain in chains for x in chain), tensor]


def _is_short(program: Program, result: Tensor) -> bool:
    conv = program.convolutions[result].conv
    terms = conv.inputs.hint * prod(steps.hint for steps in conv.steps())
    return terms <= LONGEST_SUM and result.nbytes >= LEAST_BYTES


def _read_copies(program: Program, chain: list[Tensor], readers: list[Tensor]) -> None:
    copies: dict[Tensor, Tensor] = {}

    def copied(expr: Expr) -> Expr:
        if isinstance(expr, Dot):  # matmuls are told apart by the axes that they sum
            fresh = {axis: Axis(axis.name, axis.extent) for axis in expr.bound()}
            left, right = (substitute(x, {old: new.poly for old, new in fresh.items()}) for x in expr.operands())
            *taps, inner = fresh.values()
            return Dot(tuple(taps), expr.counts, inner, left, right, expr.operand_type, expr.precision, expr.size)
        is_copied = isinstance(expr, Load) and expr.tensor in copies
        return Load(copies[expr.tensor], expr.index, expr.guards) if is_copied and isinstance(expr, Load) else expr

    for tensor in chain:
        assert tensor.body
        copies[tensor] = replace(tensor, body=rewrite(tensor.body, copied))
        program.tensors.insert(program.tensors.index(tensor), copies[tensor])
    for reader in readers:
        assert reader.body
        reader.body = rewrite(reader.body, copied)
    program.stored.update(readers)
