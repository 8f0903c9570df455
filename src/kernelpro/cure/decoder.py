"""Greedy speculative decoding: draft a block, repair it into a tree, verify the tree in one pass of the target."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelpro.cure.drafters import Drafter
from kernelpro.cure.kernels import Kernels, reference_kernels
from kernelpro.cure.language_model import CachedModel
from kernelpro.cure.repair import MAX_BLOCK, Choice, DraftTree, Settings, repaired_tree
from kernelpro.records import InputError


@dataclass(frozen=True)
class Round:
    """One verification pass."""

    nodes: int
    tokens: int  # the accepted draft tokens and the target's own next one
    repair_won: bool


@dataclass(frozen=True)
class Generation:
    tokens: tuple[int, ...]  # the new ones, with the end-of-sequence token if one came
    rounds: tuple[Round, ...]

    @property
    def target_passes(self) -> int:
        """The rounds and the pass over the prompt, which gives the first token."""
        return len(self.rounds) + bool(self.tokens)

    @property
    def accepted_length(self) -> float:
        return sum(round_.tokens for round_ in self.rounds) / max(len(self.rounds), 1)


class Decoder:
    """Gives the tokens of plain greedy decoding with `target`, a Hugging Face causal model, in fewer passes."""

    def __init__(self, target: Any, drafter: Drafter, kernels: Kernels | None = None) -> None:
        self.target = CachedModel(target)
        self.drafter = drafter
        self.kernels = kernels or reference_kernels()
        if drafter.vocabulary_size != self.target.vocabulary_size:
            raise InputError(
                f"the target and the drafter have different vocabularies: {self.target.vocabulary_size} tokens "
                f"against {drafter.vocabulary_size}"
            )
        stop = target.generation_config.eos_token_id
        self.stop_tokens = frozenset([stop] if isinstance(stop, int) else stop or ())

    @torch.no_grad()
    def generate(
        self,
        prompt: Sequence[int],
        max_new_tokens: int,
        settings: Settings | None = None,
        stop_tokens: Collection[int] | None = None,
    ) -> Generation:
        """`stop_tokens` are the target's end-of-sequence tokens unless given."""
        settings = settings or Settings()
        stop_tokens = self.stop_tokens if stop_tokens is None else stop_tokens
        prompt = [int(token) for token in prompt]
        self.check(prompt, max_new_tokens)
        if not max_new_tokens:
            return Generation((), ())

        self.target.clear()
        new = [int(self.target.extend(prompt, start=0).argmax())]
        drafters_context = [*prompt, *new]
        rounds = []
        while len(new) < max_new_tokens and new[-1] not in stop_tokens:
            self.drafter.synchronise(drafters_context)
            length = min(settings.block, max_new_tokens - len(new)) - 1
            tree = repaired_tree(new[-1], self._draft(length), self.drafter.redraft, settings)
            path, following = self._verify(tree, prefix_length=len(prompt) + len(new) - 1)
            gained = _through_first([*(tree.tokens[node] for node in path[1:]), following], stop_tokens)
            new += gained
            rounds.append(Round(len(tree.tokens), len(gained), repair_won=path[-1] > length))
            drafters_context += gained if settings.resynchronise else [*tree.tokens[1 : len(path)], following]
        return Generation(tuple(new), tuple(rounds))

    def check(self, prompt: Sequence[int], max_new_tokens: int) -> None:
        """Raises `InputError` if `generate` would."""
        if not prompt:
            raise InputError("the prompt is empty")
        if max_new_tokens < 0:
            raise InputError(f"the number of new tokens cannot be negative ({max_new_tokens})")
        if not 0 <= min(prompt) <= max(prompt) < self.target.vocabulary_size:
            raise InputError(f"the prompt has tokens outside the target's vocabulary of {self.target.vocabulary_size}")
        for role, limit in (("target", self.target.context_limit), ("drafter", self.drafter.context_limit)):
            if limit is not None and len(prompt) + max_new_tokens > limit:
                advice = f"ask for {limit - len(prompt)} at most" if len(prompt) < limit else "shorten the prompt"
                raise InputError(
                    f"a prompt of {len(prompt)} tokens and {max_new_tokens} new ones pass the {role}'s context limit "
                    f"of {limit}: {advice}"
                )

    def _draft(self, length: int) -> list[Choice]:
        if not length:
            return []
        logits = self.drafter.draft(length).to(self.target.device, self.target.model.dtype)
        logits = torch.nn.functional.pad(logits, (0, 0, 0, -length % self.kernels.node_multiple))
        values, tokens, margins = (result[0, :length].tolist() for result in self.kernels.margin(logits[None]))
        return [
            Choice(row[: max(1, sum(value > -math.inf for value in best))], margin)
            for best, row, margin in zip(values, tokens, margins, strict=True)
        ]

    def _verify(self, tree: DraftTree, prefix_length: int) -> tuple[list[int], int]:
        """The longest path that the target agrees with, and its next token. The cache is left holding that path."""
        if len(tree.tokens) == 1:
            return [0], int(self.target.extend(tree.tokens, start=prefix_length).argmax())
        tree = tree.padded(self.kernels.node_multiple)
        tokens, parents = torch.tensor([[tree.tokens], [tree.parents]], device=self.target.device)
        prefix_lengths = torch.tensor([prefix_length], device=self.target.device)
        mask, positions = self.kernels.tree_mask(parents, prefix_lengths)

        def attend(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            return self.kernels.tree_attention(query, keys, values, mask, prefix_lengths)

        self.target.reserve(prefix_length + max(len(tree.tokens), MAX_BLOCK))
        logits = self.target.run(tokens[0], positions[0], prefix_length, attend)
        path, following = self.kernels.verify(logits[None], tokens, parents, mask)
        self.kernels.kv_compact(self.target.cache, prefix_lengths, path)
        return [node for node in path[0].tolist() if node >= 0], int(following)


def _through_first(tokens: list[int], stop_tokens: Collection[int]) -> list[int]:
    ends = (place + 1 for place, token in enumerate(tokens) if token in stop_tokens)
    return tokens[: next(ends, None)]
