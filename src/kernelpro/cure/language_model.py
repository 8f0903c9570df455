"""A Hugging Face causal model whose KV cache and attention are ours, so that it can score a tree.

The model runs with `use_cache=False` and an attention function registered here, which stores keys and values in one
tensor for all layers. That is the layout that `kv-compact` moves in one launch.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from kernelpro.records import InputError

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # new queries, and all slots' keys and values

IMPLEMENTATION = "kernelpro_cure"
SLOTS_AT_A_TIME = 128
UNSUPPORTED_OPTIONS = {"softcap": "soft-caps its scores", "s_aux": "has sinks", "position_bias": "adds a position bias"}


@dataclass
class _Pass:
    owner: CachedModel
    start: int
    attend: Attend
    layers_seen: int = 0


_current_pass: ContextVar[_Pass] = ContextVar("current_pass")


class CachedModel:
    """One sequence's state. Between passes the wrapped model is left as it was given."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.name = model.name_or_path or type(model).__name__
        config = model.config.get_text_config()
        self.vocabulary_size: int = config.vocab_size
        self.context_limit = _context_limit(config)
        self.layers: int = config.num_hidden_layers
        self.query_heads = 0
        self.cache = torch.empty(0)  # [layer, key or value, request, head, slot, channel], once a pass has run
        self._parameters = inspect.signature(model.forward).parameters
        self._check_takes_a_tree()

    @property
    def device(self) -> torch.device:
        return self.model.device

    def extend(self, tokens: Sequence[int], start: int) -> Tensor:
        """Put `tokens` in the slots from `start` on, and return the logits that follow the last."""
        end = start + len(tokens)
        positions = torch.arange(start, end, device=self.device)
        visible = positions[:, None] >= torch.arange(end, device=self.device) if start else None
        ids = torch.tensor(tokens, device=self.device)
        return self.run(ids, positions, start, partial(masked_attention, visible=visible), last_only=True)[-1]

    @torch.no_grad()
    def run(self, tokens: Tensor, positions: Tensor, start: int, attend: Attend, last_only: bool = False) -> Tensor:
        """One pass over `tokens`, whose keys and values go to the slots from `start` on. Returns their logits."""
        options = {"logits_to_keep": 1} if last_only and "logits_to_keep" in self._parameters else {}
        state, usual = _Pass(self, start, attend), self.model.config._attn_implementation
        handle = _current_pass.set(state)
        self.model.config._attn_implementation = IMPLEMENTATION
        try:
            output = self.model(input_ids=tokens[None], position_ids=positions[None], use_cache=False, **options)
        finally:
            self.model.config._attn_implementation = usual
            _current_pass.reset(handle)
        if state.layers_seen != self.layers:
            raise self.refusal(f"only {state.layers_seen} of its {self.layers} layers use replaceable attention")
        return output.logits[0]

    def reserve(self, slots: int) -> None:
        """Grow by little at a time, since tree attention passes over the unused slots too."""
        if (extra := slots + -slots % SLOTS_AT_A_TIME - self.cache.shape[4]) > 0:
            self.cache = torch.nn.functional.pad(self.cache, (0, 0, 0, extra))

    def clear(self) -> None:
        self.cache = torch.zeros_like(self.cache[..., :SLOTS_AT_A_TIME, :], memory_format=torch.contiguous_format)

    def store(self, layer: int, start: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        _, heads, count, head_size = key.shape
        if not self.cache.numel():
            self.cache = key.new_zeros(self.layers, 2, 1, heads, SLOTS_AT_A_TIME, head_size)
        if layer >= self.layers or value.shape != key.shape or (heads, head_size) != self.cache.shape[3::2]:
            raise self.refusal("its keys and values are not of one size, once in each layer")
        self.reserve(start + count)
        keys, values = self.cache[layer]
        keys[:, :, start : start + count], values[:, :, start : start + count] = key, value
        return keys, values

    def refusal(self, reason: str) -> InputError:
        return InputError(f"{self.name} cannot take a tree mask: {reason}")

    @torch.no_grad()
    def _check_takes_a_tree(self) -> None:
        """A path through a tree must score as the model itself scores that path alone, whatever its architecture."""
        if self.model.training:
            raise InputError(f"{self.name} is in training mode, where dropout makes decoding random: call .eval()")
        if "position_ids" not in self._parameters or getattr(self.model.config, "alibi", False):
            raise self.refusal("it takes no position for each token (it is recurrent, or uses ALiBi)")
        if not self.model._can_set_attn_implementation():
            raise self.refusal("its attention does not go through transformers' attention interface")
        tokens = torch.arange(1, 6, device=self.device) % self.vocabulary_size
        path = [0, 3, 4]  # nodes 1 and 2 are another branch
        visible = torch.ones(5, 5, dtype=torch.bool, device=self.device).tril()
        visible[3:, 1:3] = False
        found = self.run(tokens, visible.sum(-1) - 1, 0, partial(masked_attention, visible=visible))[path].float()
        expected = self.model(input_ids=tokens[None, path], use_cache=False).logits[0].float()
        tolerance = max(1e-3, 16 * torch.finfo(self.model.dtype).eps)
        if not (found - expected).abs().max() <= tolerance * expected.abs().max():
            raise self.refusal("a path through a test tree scored differently from the same tokens alone")


def masked_attention(query: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None) -> Tensor:
    """Attention over as many slots as `visible` has columns. Without it, the queries are a sequence's start."""
    slots = query.shape[2] if visible is None else visible.shape[-1]
    return torch.nn.functional.scaled_dot_product_attention(
        query, keys[:, :, :slots], values[:, :, :slots], visible, is_causal=visible is None, enable_gqa=True
    )


def _attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    state = _current_pass.get()
    for option, reason in UNSUPPORTED_OPTIONS.items():
        if options.get(option) is not None:
            raise state.owner.refusal(f"its attention {reason}")
    keys, values = state.owner.store(state.layers_seen, state.start, key, value)
    state.layers_seen += 1
    state.owner.query_heads = query.shape[1]
    usual_scale = query.shape[-1] ** -0.5
    if (scale := options.get("scaling") or usual_scale) != usual_scale:
        query = query * (scale / usual_scale)
    return state.attend(query, keys, values).transpose(1, 2).contiguous(), None


def _context_limit(config: Any) -> int | None:
    """The longest sequence over which every token sees all before it, with one position encoding."""
    limits = [getattr(config, name, None) for name in ("max_position_embeddings", "attention_chunk_size")]
    if "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"]):
        limits.append(getattr(config, "sliding_window", None))
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        limits.append(rope.get("original_max_position_embeddings"))
    return min(filter(None, limits), default=None)


AttentionInterface.register(IMPLEMENTATION, _attention)
