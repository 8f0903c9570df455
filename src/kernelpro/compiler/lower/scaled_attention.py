"""`scaled_dot_product_attention` and its gradients, as matmuls around a softmax. Narrow heads make them chains."""

from __future__ import annotations

import math
from typing import Any

import torch

from kernelpro.compiler.ir.expr import Index, Load, Position, Tensor, constant
from kernelpro.compiler.ir.formula import Number, where
from kernelpro.compiler.ir.index import ONE, ZERO, Poly
from kernelpro.compiler.ir.program import Softmax
from kernelpro.compiler.ir.sizes import host_formula
from kernelpro.compiler.lower import matmul
from kernelpro.compiler.lower.context import Context, at, lowers, replaced, supported
from kernelpro.compiler.lower.reductions import reduced


@lowers("scaled_dot_product_attention")
def scaled_dot_product_attention(
    c: Context, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, dropout_p: Any, is_causal: Any,
    scale: Any, enable_gqa: bool,
) -> Any:  # fmt: skip
    supported(not c.fixed(dropout_p) and query.dtype in (torch.float32, torch.float16, torch.bfloat16))
    given = query, key, value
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

    peak, total = reduced(c, "softmax", shape, [len(shape) - 1], lambda i: at(scores, i))
    share = c.define(total.shape, lambda i: where(at(total, i).eq(0), 0, 1 / at(total, i)), torch.float32, "scale")

    def weight(index: Index) -> Number:
        return (at(scores, index) - at(peak, index)).apply("softmax_exp") * at(share, index)

    weights = c.define(shape, weight, name="weights")
    c.program.softmaxes[weights] = Softmax(scores, len(shape) - 1, peak, share, empty_is_zero=True)
    pairs, queries = [*lead, "m", "n"], [*lead, "m", "e"]
    result = matmul.contract(c, weights, value, (pairs, [*v, "n", "e"], queries))
    if not c.op.taped:
        return result
    supported(peak in c.saved and max(c.op.taped) < len(given))  # else PyTorch's own kernels need less memory
    wanted = c.op.taped

    def gradients(grad: Tensor) -> list[Tensor]:
        first = len(c.program.tensors)
        (delta,) = reduced(c, "sum", result.shape, [len(shape) - 1], lambda i: at(grad, i) * at(result, i))
        delta.name = "delta"
        c.program.stored.add(delta)
        slopes = matmul.contract(c, grad, value, (queries, [*v, "n", "e"], pairs), dtype=torch.float32)
        grad_scores = c.define(shape, lambda i: at(weights, i) * (at(slopes, i) - at(delta, i)), name="grad_scores")
        terms = (
            (grad_scores, key, (pairs, [*k, "n", "d"], [*lead, "m", "d"]), factor),
            (grad_scores, query, (pairs, [*q, "m", "d"], [*lead, "n", "d"]), factor),
            (weights, grad, (pairs, queries, [*lead, "n", "e"]), 1),
        )

        def gradient(like: Tensor, left: Tensor, right: Tensor, labels: Any, times: Any) -> Tensor:
            return _summed_to(c, matmul.contract(c, left, right, labels, lambda x, _: x * times, torch.float32), like)

        found = [gradient(given[place], *terms[place]) for place in wanted]
        for tensor in c.program.tensors[first:]:
            tensor.label = "attention" if tensor.label != "pack" else tensor.label
        delta.label = "delta"
        c.program.stored.update(found)
        return found

    tape = c.define((), lambda _: constant(0, torch.float32), name="tape")
    c.tapes[tape] = gradients
    return result, tape


def _summed_to(c: Context, term: Tensor, like: Tensor) -> Tensor:
    """Over the batch dimensions along which `like` was broadcast, and over the heads that share each of its own."""
    own = (ONE,) * (len(term.shape) - len(like.shape)) + like.shape
    groups = [c.sizes.quotient(whole, size) for whole, size in zip(term.shape, own, strict=True)]
    rank = len(own)

    def element(index: Index) -> Number:
        return at(term, [index[dim] * group + index[rank + dim] for dim, group in enumerate(groups)])

    (total,) = reduced(c, "sum", (*own, *groups), range(rank, 2 * rank), element)
    return c.define(like.shape, lambda i: at(total, (*i, *(ZERO,) * rank)), like.dtype, f"grad_{like.base.name}")


def _repeated_heads(c: Context, x: Tensor, heads: Poly) -> Tensor:
    group, dim = c.sizes.quotient(heads, x.shape[-3]), len(x.shape) - 3
    return c.define(replaced(x.shape, dim, heads), lambda i: Load(x, replaced(i, dim, i[dim] // group), ()), x.dtype)
