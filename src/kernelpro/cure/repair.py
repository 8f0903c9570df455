"""Grow a draft into a tree, by branching where the drafter was least sure."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernelpro.records import InputError

MAX_BLOCK = 16  # the longest path that tree-mask reaches along
MAX_BRANCHES = 5
MAX_NODES = 1024

Redraft = Callable[[Sequence[int], Sequence[int], int], list[list[int]]]


@dataclass(frozen=True)
class Settings:
    """The defaults are the paper's."""

    block: int = 16  # nodes on the original path: the last verified token, and the draft
    node_budget: int = 91  # nodes in the tree, those of the original path included
    margin: float = 1.0  # a position is fragile if its best logit leads the second by less
    repairs: int = 1  # fragile positions repaired in each block
    resynchronise: bool = True

    def __post_init__(self) -> None:
        if not 2 <= self.block <= MAX_BLOCK:
            raise InputError(f"the block must have 2 to {MAX_BLOCK} tokens, not {self.block}")
        if not self.block <= self.node_budget <= MAX_NODES:
            raise InputError(
                f"the node budget must be from {self.block} (the block, which is always kept) to {MAX_NODES}, "
                f"not {self.node_budget}"
            )
        if not 0 < self.margin < math.inf:
            raise InputError(f"the margin must be a positive number, not {self.margin}")
        if self.repairs < 0:
            raise InputError(f"the number of repairs cannot be negative ({self.repairs})")


@dataclass(frozen=True)
class Choice:
    """What the drafter thought of one position."""

    tokens: Sequence[int]  # best first
    margin: float


@dataclass(frozen=True)
class DraftTree:
    """Node 0 is the last verified token. The original draft comes next, so it wins ties."""

    tokens: tuple[int, ...]
    parents: tuple[int, ...]

    def with_branch(self, fork: int, tokens: Sequence[int]) -> DraftTree:
        first = len(self.tokens)
        parents = (fork, *range(first, first + len(tokens)))[: len(tokens)]
        return DraftTree((*self.tokens, *tokens), (*self.parents, *parents))

    def padded(self, multiple: int) -> DraftTree:
        """With copies of node 1, which change nothing: a copy loses the tie to its original."""
        extra = -len(self.tokens) % multiple
        return DraftTree(self.tokens + self.tokens[1:2] * extra, self.parents + (0,) * extra)


def repaired_tree(root: int, choices: Sequence[Choice], redraft: Redraft, settings: Settings) -> DraftTree:
    draft = [choice.tokens[0] for choice in choices]
    tree = DraftTree((root,), (-1,)).with_branch(0, draft)
    fragile = [(choice.margin, place) for place, choice in enumerate(choices) if choice.margin < settings.margin]
    for margin, place in sorted(fragile)[: settings.repairs]:
        room = settings.node_budget - len(tree.tokens)
        swaps = choices[place].tokens[1:][: min(branch_count(margin, settings.margin), room)]
        if not swaps:
            continue
        # Short of room, every branch is cut: most of a branch's worth is in its first tokens.
        length = min(len(draft) - place, room // len(swaps))
        for swap, suffix in zip(swaps, redraft(draft[:place], swaps, length - 1), strict=True):
            tree = tree.with_branch(place, [swap, *suffix])
    return tree


def branch_count(margin: float, threshold: float) -> int:
    """One branch at the threshold, rising to the most at a dead heat."""
    uncertainty = min(max(1 - margin / threshold, 0.0), 1.0)
    return round(1 + uncertainty * (MAX_BRANCHES - 1))
