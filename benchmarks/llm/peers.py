"""What a user could call in place of each op. A peer takes the op's model and inputs, and returns a `forward`.

What a server would prepare once for all layers, such as a block mask, is made off the clock.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

Forward = Callable[..., Any]
Peer = Callable[[Any, list[Tensor]], Forward]


def eager(model: Any, inputs: list[Tensor]) -> Forward:
    return model


def compiled(model: Any, inputs: list[Tensor]) -> Forward:
    return torch.compile(model, dynamic=False)


def compiled_with_graphs(model: Any, inputs: list[Tensor]) -> Forward:
    return torch.compile(model, dynamic=False, mode="reduce-overhead")


def cudnn_attention(model: Any, inputs: list[Tensor]) -> Forward:
    """The choice is made outside the graph, which would leave it in force for the other peers if it raised."""
    traced = torch.compile(lambda *inputs: model(*inputs), dynamic=False)

    def forward(*inputs: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return traced(*inputs)

    return forward


def flex_causal(model: Any, inputs: list[Tensor]) -> Forward:
    rotated, tokens = model.forward.__globals__["rotated"], inputs[0].shape[2]
    blocks = create_block_mask(lambda batch, head, query, key: query >= key, None, None, tokens, tokens)

    def forward(q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return flex_attention(rotated(q, cos, sin), rotated(k, cos, sin), v, block_mask=blocks)

    return torch.compile(forward, dynamic=False)


def sdpa_decode(model: Any, inputs: list[Tensor]) -> Forward:
    """The heads of a group go in as the rows of one query, so that the cache is not repeated."""
    mask = (torch.arange(inputs[1].shape[2], device="cuda") < inputs[3][:, None])[:, None, None]

    def forward(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(q.view(*k.shape[:2], -1, q.shape[3]), k, v, mask).reshape(
            q.shape
        )

    return forward


def flex_decode(model: Any, inputs: list[Tensor]) -> Forward:
    _, cache, _, lengths = inputs
    blocks = create_block_mask(
        lambda batch, head, query, key: key < lengths[batch], len(lengths), None, 1, cache.shape[2]
    )

    def forward(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensor:
        return flex_attention(q, k, v, block_mask=blocks, enable_gqa=True)

    return torch.compile(forward, dynamic=False)


def flex_paged(model: Any, inputs: list[Tensor]) -> Forward:
    _, pool, _, table, lengths = inputs
    keys = table.shape[1] * pool.shape[1]
    blocks = create_block_mask(lambda batch, head, query, key: key < lengths[batch], len(lengths), None, 1, keys)

    def forward(q: Tensor, k_pool: Tensor, v_pool: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
        k, v = (pool[table].flatten(1, 2).transpose(1, 2) for pool in (k_pool, v_pool))
        return flex_attention(q[:, :, None], k, v, block_mask=blocks, enable_gqa=True)[:, :, 0]

    return torch.compile(forward, dynamic=False)


def liger_cross_entropy(model: Any, inputs: list[Tensor]) -> Forward:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    loss = LigerFusedLinearCrossEntropyLoss()
    return lambda x, labels: loss(model.head.weight, x, labels)


def linear_cross_entropy(model: Any, inputs: list[Tensor]) -> Forward:
    options = torch.nn.LinearCrossEntropyOptions()
    return lambda x, labels: functional.linear_cross_entropy(x, model.head.weight, labels, options=options).float()


def liger_mlp(model: Any, inputs: list[Tensor]) -> Forward:
    from liger_kernel.transformers.functional import liger_rms_norm, liger_swiglu

    def forward(x: Tensor) -> Tensor:
        normed = liger_rms_norm(x, model.norm.weight, model.norm.eps)
        return x + model.down(liger_swiglu(model.gate(normed), model.up(normed)))

    return forward


def grouped_weight_gradient(model: Any, inputs: list[Tensor]) -> Forward:
    return lambda x, grad, counts: torch._grouped_mm(x.T, grad, counts.cumsum(0, dtype=torch.int32))


def grouped_experts(model: Any, inputs: list[Tensor]) -> Forward:
    def forward(x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        ordered, order = experts.flatten().sort(stable=True)
        ends = torch.searchsorted(ordered, torch.arange(len(model.w13), device=x.device), right=True, out_int32=True)
        gate, up = torch._grouped_mm(x[order // experts.shape[1]], model.w13.mT, ends).chunk(2, -1)
        results = torch._grouped_mm(functional.silu(gate) * up, model.w2.mT, ends)[order.argsort()]
        return (results.view(*experts.shape, -1) * weights[..., None]).sum(1)

    return forward


def grouped_experts_compiled(model: Any, inputs: list[Tensor]) -> Forward:
    return torch.compile(grouped_experts(model, inputs), dynamic=False)
