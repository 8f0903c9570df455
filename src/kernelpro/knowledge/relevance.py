"""Whether an entry is worth a place in a prompt. Retrieval ranks all entries, however weakly they match."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection
from dataclasses import dataclass

from kernelpro.knowledge.entry import Entry

LEAST_OVERLAP = 0.5  # of two ops' operations, as a share of those that either has
OPERATORS = {
    ast.MatMult: "matmul",
    ast.RShift: "shift",
    ast.BitAnd: "bitand",
    ast.For: "loop",
    ast.comprehension: "loop",
}
SYNONYMS = {
    **dict.fromkeys(("mm", "bmm", "addmm", "linear", "einsum"), "matmul"),
    **dict.fromkeys(("layernorm", "rmsnorm", "groupnorm", "rsqrt"), "norm"),
    **dict.fromkeys(("topk", "kthvalue", "argsort"), "sort"),
    "scaleddotproductattention": "attention",
    **dict.fromkeys(("softmax", "logsoftmax"), "softmax"),
}
OPERATIONS = {
    *SYNONYMS.values(),
    *OPERATORS.values(),
    "groupedmm",
    "scaledmm",
    "crossentropy",
    "logsumexp",
    "embedding",
}
OPERATIONS |= {"sum", "mean", "var", "std", "max", "amax", "min", "argmax", "cumsum", "gather", "scatter", "indexadd"}
OPERATIONS |= {"conv1d", "conv2d", "conv3d", "maxpool2d", "avgpool2d", "batchnorm2d"}


@dataclass(frozen=True)
class OpWords:
    operations: frozenset[str]  # that shape a kernel; pointwise ops and views do not
    names: frozenset[str]  # the words in what its author called things

    @staticmethod
    def of(source: str) -> OpWords:
        code = [line for line in ast.parse(source).body if not getattr(line, "name", "").startswith("get_")]
        nodes = [node for line in code for node in ast.walk(line)]
        calls = [re.sub(r".*\.|_", "", ast.unparse(x.func)).lower() for x in nodes if isinstance(x, ast.Call)]
        operations = {SYNONYMS.get(call, call) for call in calls} | {OPERATORS.get(type(x), "") for x in nodes}
        named = [getattr(x, "name", None) or getattr(x, "arg", None) or getattr(x, "attr", "") for x in nodes]
        return OpWords(frozenset(operations & OPERATIONS), frozenset(_words(" ".join(named))))

    def __str__(self) -> str:
        return " ".join(sorted(self.operations | self.names))


def is_relevant(entry: Entry, op: OpWords, rules: Collection[str], is_rejected: bool) -> bool:
    """`rules` are the findings of the kernel in hand. Code is long, so it must be for the same kind of op."""
    if not set(rules).isdisjoint(entry.triggers.findings) and (is_rejected or entry.code is None):
        return True
    theirs = OpWords.of(entry.check.op).operations
    is_alike = len(theirs & op.operations) > LEAST_OVERLAP * len(theirs | op.operations)
    phrases = [words for words in map(_words, entry.triggers.ops) if len(words) > 1]
    return entry.code is not None and (is_alike or any(words <= op.names | op.operations for words in phrases))


def mentions(entry: Entry, query: str) -> bool:
    """Whether it has enough of the query's words to be an answer."""
    words = {word for word in _words(query) if len(word) > 2}
    return len(words & _words(f"{entry.name} {entry.reason} {entry.triggers}")) >= LEAST_OVERLAP * len(words)


def _words(text: str) -> set[str]:
    return {word.lower().removesuffix("s") for word in re.findall(r"[A-Z]?[a-z0-9]+|[A-Z]+(?![a-z])", text)}
