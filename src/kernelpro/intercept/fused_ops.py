"""Keep attention and recurrent layers whole in a traced graph, as they are on a GPU. Fake tensors take them apart."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from kernelpro.intercept.torch_calls import RECURRENT, LibraryCall, recurrent_result, tensors_in


@torch.library.custom_op("kernelpro::recurrent", mutates_args=())
def _recurrent(
    name: str,
    input: Tensor,
    hx: list[Tensor],
    params: list[Tensor],
    num_layers: int,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    """`torch.compile` leaves these layers to cuDNN. This op stands for them, and is only ever given fake tensors."""
    raise NotImplementedError


@_recurrent.register_fake
def _(name: str, input: Tensor, hx: list[Tensor], params: Any, layers: int, bidirectional: bool, first: bool) -> Any:
    return list(recurrent_result({"input": input, "hx": hx, "bidirectional": bidirectional}))


def _whole_layer(name: str, sequence: Tensor, hx: Any, params: Any, *options: Any) -> tuple[Tensor, ...]:
    _, layers, _, _, bidirectional, batch_first = options
    return tuple(_recurrent(name, sequence, tensors_in(hx), params, layers, bidirectional, batch_first))


def _whole_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The CPU's fused op has a derivative, and needs no build with CUDA. It is costed as the GPU's."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    operands = [x if x.dim() == 4 else x.reshape(-1, 1, *x.shape[-2:]) for x in (query, key, value)]
    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    result = fused(*operands, is_causal=is_causal, attn_mask=attn_mask, scale=scale)[0]
    return result[..., : value.shape[-1]].reshape(*query.shape[:-1], value.shape[-1])


@contextmanager
def keeping_fused_ops() -> Iterator[None]:
    attention = torch.ops.aten.scaled_dot_product_attention.default
    keys = torch._C.DispatchKey
    with ExitStack() as stack:
        stack.callback(attention._dispatch_cache.clear)
        attention._dispatch_cache.clear()
        kernels = dict.fromkeys((keys.CompositeImplicitAutograd, keys.Autograd), _whole_attention)
        stack.enter_context(patch.dict(attention.py_kernels, kernels))
        stack.enter_context(patch.object(torch.nn.functional, "scaled_dot_product_attention", _under_autocast))
        for name in RECURRENT:
            stack.enter_context(patch.object(torch._VF, name.removeprefix("aten."), partial(_whole_layer, name)))
        yield


def _under_autocast(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
    return _whole_attention(query.to(dtype), key.to(dtype), value.to(dtype), *args, **kwargs)


def as_library_call(call: LibraryCall) -> LibraryCall:
    """The op that a stand-in stands for."""
    return replace(call, name=call.arguments["name"]) if call.name == "kernelpro.recurrent" else call
