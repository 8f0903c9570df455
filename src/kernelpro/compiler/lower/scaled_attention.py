"""`scaled_dot_product_attention`: in one pass where a head fits a tile, else as two matmuls around a softmax."""

from __future__ import annotations

import math
from typing import Any

import torch

from kernelpro.compiler.ir.expr import Expr, Index, Load, Position, Tensor
from kernelpro.compiler.ir.formula import Number, where
from kernelpro.compiler.ir.index import Poly, product
from kernelpro.compiler.ir.sizes import host_formula
from kernelpro.compiler.lower import matmul
from kernelpro.compiler.lower.attention import in_one_pass
from kernelpro.compiler.lower.context import Context, at, lowers, replaced, supported
from kernelpro.compiler.lower.reductions import reduced


@lowers("scaled_dot_product_attention")
def scaled_dot_product_attention(
    c: Context, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, dropout_p: Any, is_causal: Any,
    scale: Any, enable_gqa: bool,
) -> Tensor:  # fmt: skip
    supported(not c.fixed(dropout_p) and query.dtype in (torch.float32, torch.float16, torch.bfloat16))
    if enable_gqa:
        if key.shape[-3].hint == value.shape[-3].hint:
            c.sizes.equate(key.shape[-3], value.shape[-3])
        key, value = (_repeated_heads(c, x, query.shape[-3]) for x in (key, value))
    batch = c.broadcast_shapes([x.shape[:-2] for x in (query, key, value)])
    head, length = c.sizes.equate(query.shape[-1], key.shape[-1]), c.sizes.equate(key.shape[-2], value.shape[-2])
    shape = c.broadcast_shapes([(*batch, query.shape[-2], length), attn_mask.shape if attn_mask else ()])
    is_causal = c.fixed(is_causal)
    factor = host_formula("**", [head, -0.5], torch.float32) if scale is None else c.scalar(scale, torch.float32)

    def score(raw: Number, index: Index) -> Number:
        scaled = raw * factor
        if attn_mask:  # added, as in PyTorch, so a NaN behind the mask still shows
            given = at(attn_mask, index)
            scaled += where(given, Number(scaled.like(0)), -math.inf) if attn_mask.dtype == torch.bool else given
        return where(Number(Position(index[-1])) <= index[-2], scaled, -math.inf) if is_causal else scaled

    lead = [f"b{dim}" for dim in range(len(batch))]
    q, k, v = (lead[len(lead) + 2 - len(x.shape) :] for x in (query, key, value))
    supported(c.fusions.attention and not any(kind.startswith(c.op.name) for kind in c.structure.library))
    supported(c.chip_has("triton_mma"))
    scores = matmul.contract(c, query, key, ([*q, "m", "d"], [*k, "n", "d"], [*lead, "m", "n"]), score, torch.float32)

    def weighted(index: Index, place: Poly) -> Expr:
        how = matmul.matmul_config(c, query, value, 2 * (product(shape) * head).hint, may_use_tf32=False)
        values = matmul.matmul_operand(c, value, [len(value.shape) - 2], how, shape[-2].hint)
        return at(values, replaced(index, len(index) - 2, place)).expr

    fused = in_one_pass(
        c,
        (*shape[:-1], value.shape[-1]),
        length,
        lambda i, n: scores[(*i[:-1], n)],
        weighted,
        value.dtype,
        empty_is_zero=True,
        end=(lambda i: Position(i[-2] + 1)) if is_causal else None,
    )
    if fused:
        return c.define(fused.shape, lambda i: fused[i], name="attended")
    peak, total = reduced(c, "softmax", shape, [len(shape) - 1], lambda i: at(scores, i))

    def weight(index: Index) -> Number:
        share = where(at(total, index).eq(0), 0, 1 / at(total, index))
        return (at(scores, index) - at(peak, index)).apply("fast_exp") * share

    weights = c.define(shape, weight, name="weights")
    return matmul.contract(c, weights, value, ([*lead, "m", "n"], [*v, "n", "e"], [*lead, "m", "e"]))


def _repeated_heads(c: Context, x: Tensor, heads: Poly) -> Tensor:
    group, dim = c.sizes.quotient(heads, x.shape[-3]), len(x.shape) - 3
    return c.define(replaced(x.shape, dim, heads), lambda i: Load(x, replaced(i, dim, i[dim] // group), ()), x.dtype)
