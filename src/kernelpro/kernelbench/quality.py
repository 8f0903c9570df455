"""Is a coder good enough? Its first attempt at each problem: whether it passed, and what analysers say of it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, median

from scipy import stats

from kernelpro.agents.exchanges import Exchanges
from kernelpro.agents.replies import code_in
from kernelpro.api.folder import DATABASE
from kernelpro.kernelbench import analysers
from kernelpro.kernelbench.batch import HEADER, Batch, open_batch
from kernelpro.kernelbench.compare import cliffs_delta, holm, mcnemar_of, signed_rank_p
from kernelpro.search.store import RunStore

NOT_THE_MODELS_DOING = ("unreachable", "unavailable", "bad-request")
PASSES = "pass@1"


@dataclass(frozen=True)
class Attempt:
    passed: bool
    has_code: bool
    metrics: dict[str, float]  # empty unless the code parses
    prompt_tokens: float
    prompt_entropy: float  # bits a word


@dataclass(frozen=True)
class Group:
    problems: int
    pass_at_1: float
    with_code: int
    analysed: int
    means: dict[str, float]  # over the attempts that were analysed
    prompt_tokens: float  # the mean, as is the next
    prompt_entropy: float


@dataclass(frozen=True)
class Difference:
    """From the first coder: McNemar's test and the odds ratio for pass@1; else Wilcoxon's and Cliff's delta."""

    pairs: int
    effect: float
    p: float
    p_holm: float = 1.0


@dataclass(frozen=True)
class CoderQuality:
    batch: str
    coder: str
    groups: dict[str, Group]  # "all", and the halves by the prompt's length and entropy
    differences: dict[str, Difference] = field(default_factory=dict)


def compare_coders(paths: Sequence[Path]) -> list[CoderQuality]:
    """For the batches that a model wrote, on the problems that all attempted. The first's prompts set the halves."""
    folders = [path.parent if path.is_file() else path for path in paths]
    batches = [open_batch(folder) for folder in folders if (folder / HEADER).exists()]
    batches = [batch for batch in batches if batch.header.staff.coder]
    attempts = [_attempts(batch) for batch in batches]
    common = [problem for problem in attempts[0] if all(problem in each for each in attempts)] if attempts else []
    if not common:
        return []
    first = {problem: attempts[0][problem] for problem in common}
    groups = {
        "all": common,
        **_halves("short", "long", {problem: attempt.prompt_tokens for problem, attempt in first.items()}),
        **_halves("low-entropy", "high-entropy", {problem: each.prompt_entropy for problem, each in first.items()}),
    }
    coders = [
        CoderQuality(
            str(batch.folder),
            str(batch.header.staff),
            {name: _group([own[problem] for problem in problems]) for name, problems in groups.items() if problems},
            _differences([(first[problem], own[problem]) for problem in common]) if position else {},
        )
        for position, (batch, own) in enumerate(zip(batches, attempts, strict=True))
    ]
    adjusted = iter(holm([difference.p for coder in coders for difference in coder.differences.values()]))
    return [
        replace(coder, differences={name: replace(d, p_holm=next(adjusted)) for name, d in coder.differences.items()})
        for coder in coders
    ]


def entropy(text: str) -> float:
    """Shannon's, over words and signs, so that it does not depend on a model's tokeniser."""
    return float(stats.entropy(list(Counter(re.findall(r"\w+|\S", text)).values()), base=2))


def _attempts(batch: Batch) -> dict[str, Attempt]:
    """By problem. Later attempts have seen feedback, so they are no independent samples."""
    found = {}
    for entry in batch.entries():
        store = RunStore(batch.folder / entry.op.folder / DATABASE)
        exchanges = Exchanges(store).by_id
        written = [(node, exchanges[node.candidate.exchange]) for node, _ in store.nodes() if node.candidate.exchange]
        answered = [(node, exchange) for node, exchange in written if exchange.cause not in NOT_THE_MODELS_DOING]
        if answered and not entry.is_constant:
            node, exchange = answered[0]
            reply = exchange.messages[-1].text if exchange.messages[-1].role == "assistant" else ""
            code = node.candidate.source or max(code_in(reply), key=len, default="")
            found[f"{entry.op.folder} {entry.op.digest}"] = Attempt(
                node.verdict.verdict == "accept",
                bool(code.strip()),
                analysers.measure(code),
                exchange.usage.input_tokens / max(exchange.usage.requests, 1),
                entropy(f"{exchange.system}\n{exchange.messages[0].text}"),
            )
    return found


def _halves(low: str, high: str, values: Mapping[str, float]) -> dict[str, list[str]]:
    middle = median(values.values())
    return {
        f"{low} prompts": [problem for problem, value in values.items() if value <= middle],
        f"{high} prompts": [problem for problem, value in values.items() if value > middle],
    }


def _group(attempts: Sequence[Attempt]) -> Group:
    analysed = [attempt.metrics for attempt in attempts if attempt.metrics]
    return Group(
        len(attempts),
        fmean(attempt.passed for attempt in attempts),
        sum(attempt.has_code for attempt in attempts),
        len(analysed),
        {name: fmean(metrics[name] for metrics in analysed) for name in analysers.METRICS if analysed},
        fmean(attempt.prompt_tokens for attempt in attempts),
        fmean(attempt.prompt_entropy for attempt in attempts),
    )


def _differences(pairs: Sequence[tuple[Attempt, Attempt]]) -> dict[str, Difference]:
    passes = mcnemar_of([(a.passed, b.passed) for a, b in pairs])
    found = {PASSES: Difference(len(pairs), passes.odds_ratio, passes.p)}
    analysed = [(a.metrics, b.metrics) for a, b in pairs if a.metrics and b.metrics]
    for name in analysers.METRICS if analysed else ():
        first, other = [a[name] for a, _ in analysed], [b[name] for _, b in analysed]
        changes = [b - a for a, b in zip(first, other, strict=True) if b != a]
        found[name] = Difference(len(analysed), cliffs_delta(first, other), signed_rank_p(changes))
    return found
