"""Lower chained matmuls and attention: a loop over the keys, so that the scores never reach memory."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from kernelpro.compiler.ir.chains import NO_FACTOR, NO_SINK, Attend, Chain, block_for
from kernelpro.compiler.ir.expr import Dot, Expr, cast, constant, substitute
from kernelpro.compiler.ir.formula import Number, where
from kernelpro.compiler.ir.index import Axis, Poly
from kernelpro.compiler.ir.masks import nothing
from kernelpro.compiler.ir.reduction_kinds import lowest, online_softmax
from kernelpro.compiler.ir.traversal import find, is_gathered
from kernelpro.compiler.loops.attention_mask import pair_loads
from kernelpro.compiler.loops.ir import (
    BLOCK_M,
    BLOCK_N,
    Binding,
    Carried,
    Carry,
    Final,
    Full,
    Lanes,
    TileDot,
    Variable,
    bind,
    integer,
    loop_over,
    named,
    new_scope,
    op,
    transpose,
)
from kernelpro.compiler.loops.key_blocks import KeyBlocks, key_blocks
from kernelpro.compiler.loops.matmul import Tile, dot_operand
from kernelpro.compiler.loops.reductions import reducing
from kernelpro.compiler.loops.values import KernelLowering


def lower_chains(c: KernelLowering, tile: Tile, transposed_loads: bool) -> list[Binding]:
    """Lowers all of the kernel's, which share their keys. Returns the axes that the program must bind for them."""
    lowering, chains = _ChainLowering(c, tile, transposed_loads), c.kernel.chains
    zero = constant(0, torch.float32)
    state: list[Expr] = [Full((BLOCK_M, BLOCK_N), zero)] * len(chains)
    if isinstance(chains[0], Attend):
        # With one dimension, the maximum and the sum would take a mask's layout, and the softmax be done in both.
        state += [Full((BLOCK_M, integer(1)), x) for x in (constant(lowest(torch.float32), torch.float32), zero)]
    for number, blocks in enumerate(key_blocks(c, tile[c.kernel.row])):
        # With two accumulators in flight in a second loop, ptxas waits for each wgmma of the kernel (its note C7515).
        state = lowering.over_keys(blocks, state, is_pipelined=not number or len(chains) == 1)
    if isinstance(attend := chains[0], Attend):
        acc, row_max, row_sum = map(Number, state)
        if attend.sink is not NO_SINK:
            sink = Number(c.value(attend.sink)).named("sink")
            row_max, rescale, weight = online_softmax(row_max, sink, lambda _, score: score)
            acc, row_sum = acc * rescale, (row_sum * rescale + weight).named("row_sum")
        divisor = where(row_sum.eq(0), 1, row_sum) if attend.empty_is_zero else row_sum
        for number, field in enumerate([(acc / divisor).named("attended"), row_max, row_sum]):
            c.lowered[attend.with_field(number)] = field.expr
    else:
        c.lowered.update(zip(chains, state, strict=True))
    return lowering.bindings


class _ChainLowering:
    def __init__(self, c: KernelLowering, tile: Tile, transposed_loads: bool) -> None:
        row, col = c.kernel.row, c.kernel.col
        assert col
        self.c, self.chains, self.transposed_loads = c, c.kernel.chains, transposed_loads
        self.row_across = Axis("row_across", row.extent)
        # Rows past the end repeat the last, which takes no registers for a mask.
        self.bindings = [bind(self.row_across, op("minimum", tile[row].replace(dim=1), row.extent - 1))]
        self.channels: dict[
            Poly, tuple[Axis, Axis]
        ] = {}  # across a tile and down it, for each length of a matmul's sum
        for size in dict.fromkeys(dot.inner.extent for dot in c.kernel.dots):
            is_col, down = size is col.extent, Axis("channel", size)
            across, block = (col, BLOCK_N) if is_col else (Axis("channel_across", size), integer(block_for(size.hint)))
            self.channels[size] = across, down
            self.bindings += [bind(across, Lanes(None, block, 1), masked=True)] * (not is_col)
            self.bindings.append(bind(down, Lanes(None, block, 0), masked=True))

    def over_keys(self, blocks: KeyBlocks, state: Sequence[Expr], is_pipelined: bool) -> list[Expr]:
        """The accumulators, and a softmax's maximum and sum, after these keys."""
        c, first, scope = self.c, self.chains[0], new_scope()
        key, key_down = (Axis(name, first.over.extent) for name in ("key", "key_down"))
        weights = [substitute(score, {first.over: key.poly}) for score in blocks.scores]
        for dot in find(Dot, *weights):
            c.lowered[dot] = self._scored(dot, key, key_down)
        # Triton lays a warp along a gather's first axis. With the queries first, each lane would fetch a sector.
        for load in (x for weight in weights for x in pair_loads(weight, c.kernel.row, key) if is_gathered(x, key)):
            if not self.transposed_loads:
                turned = substitute(load, {c.kernel.row: self.row_across.poly, key: key_down.poly})
                c.lowered[load] = transpose(c.value(turned))
        scores = [Number(c.filled(weight, [key], (), nothing(first))) for weight in weights]

        def weighted(chain: Chain, weight: Number, acc: Number) -> Expr:
            dot = chain.dots[0]
            values = dot_operand(c, substitute(chain.value, {chain.over: key_down.poly}), key_down, dot, "values")
            return TileDot(cast(weight.expr, dot.operand_type), values, acc.expr, dot.precision)

        names = ("acc", "row_max", "row_sum") if isinstance(first, Attend) else ("acc",) * len(self.chains)
        variables = [Variable(name, torch.float32) for name in names]
        carried = [Number(Carried(variable, scope)) for variable in variables]
        if isinstance(first, Attend):
            acc, row_max, row_sum = carried
            new_max, rescale, weight = online_softmax(row_max, scores[0].named("scores"), reducing(1), first.keeps_nan)
            if first.saved and any(x.dtype == torch.float32 for x in c.kernel.outputs if x not in first.saved):
                # The gradients subtract sum(grad * result), which cancels only if the weights as rounded add up to 1.
                weight = weight.to(first.dots[0].operand_type).to(torch.float32)
            new_sum = row_sum * rescale + reducing(1)("sum", weight)
            if first.factor is not NO_FACTOR:
                weight *= c.filled(
                    substitute(first.factor, {first.over: key.poly}), [key], (), constant(0, torch.float32)
                )
            nexts = [weighted(first, weight, acc * rescale), new_max.expr, new_sum.expr]
        else:
            nexts = list(map(weighted, self.chains, scores, carried))
        lanes = [
            Binding(axis.poly, Lanes(blocks.place, blocks.step, dim), blocks.limit and op("lt", axis, blocks.limit))
            for axis, dim in ((key, 1), (key_down, 0))
        ]
        bounds, carries = (blocks.start, blocks.stop, blocks.step), map(Carry, variables, state, nexts)
        loop = loop_over(blocks.counter, *bounds, scope=scope, bindings=lanes, carries=carries, comment=blocks.comment)
        loop = loop.replace(is_pipelined=is_pipelined)
        return [Final(loop, variable) for variable in variables]

    def _scored(self, dot: Dot, key: Axis, key_down: Axis) -> Expr:
        c, (across, down) = self.c, self.channels[dot.inner.extent]
        query = dot_operand(c, substitute(dot.left, {dot.inner: across.poly}), across, dot, "query")
        # With gradients, one tile is the operand of two matmuls, once transposed, and is then loaded once.
        if self.transposed_loads or not isinstance(self.chains[0], Attend):
            loaded = substitute(dot.right, {dot.inner: across.poly, key: key_down.poly})
            keys = transpose(dot_operand(c, loaded, across, dot, "keys"))
        else:
            keys = dot_operand(c, substitute(dot.right, {dot.inner: down.poly}), down, dot, "keys")
        return named("qk", TileDot(query, keys, None, dot.precision))
