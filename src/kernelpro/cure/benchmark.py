"""Compare ways of decoding the same prompts: the target alone, drafting without repair, and CURE."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from kernelpro.cure.decoder import Decoder, Generation, Round
from kernelpro.cure.repair import Settings

TARGET_ONLY, NO_REPAIR, CURE, NO_RESYNC = "target only", "no repair", "CURE", "CURE without resync"


@dataclass(frozen=True)
class Arm:
    """One way of decoding, summed over the prompts."""

    name: str
    node_budget: int
    prompts: int
    identical: int  # prompts whose tokens equal the target's own
    tokens: int
    target_passes: int
    accepted_length: float  # tokens gained by a pass, not counting the pass over the prompt
    mean_nodes: float
    repairs_won: int
    ms_per_token: float  # wall clock, the prompt's pass included
    cpu_ms_per_token: float  # this process's CPU time, which other load on the machine disturbs less


@dataclass(frozen=True)
class _Timed:
    generation: Generation
    wall_s: float
    cpu_s: float


def compare(
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    settings: Settings,
    budgets: Sequence[int] = (),
    on_prompt: Callable[[int], None] | None = None,
) -> list[Arm]:
    """`budgets` are further node budgets for CURE. The arms take turns on each prompt, so drift hits them alike."""
    for prompt in prompts:
        decoder.check(prompt, max_new_tokens)
    ways: list[tuple[str, Settings | None]] = [
        (TARGET_ONLY, None),
        (NO_REPAIR, replace(settings, node_budget=settings.block, repairs=0)),
        *((CURE, replace(settings, node_budget=budget)) for budget in sorted({*budgets, settings.node_budget})),
        (NO_RESYNC, replace(settings, resynchronise=False)),
    ]
    for _, way in ways:  # kernels compile and libraries load on first use
        _timed(decoder, prompts[0], max_new_tokens, way)
    rows = []
    for done, prompt in enumerate(prompts, start=1):
        rows.append([_timed(decoder, prompt, max_new_tokens, way) for _, way in ways])
        if on_prompt:
            on_prompt(done)
    columns = list(zip(*rows, strict=True))
    return [
        _summed(name, way.node_budget if way else 1, runs, columns[0])
        for (name, way), runs in zip(ways, columns, strict=True)
    ]


def plain_greedy(decoder: Decoder, prompt: Sequence[int], max_new_tokens: int) -> Generation:
    """The target decoded by transformers itself, with its own cache and attention."""
    ids = torch.tensor([prompt], device=decoder.target.device)
    output = decoder.target.model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_new_tokens,
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        no_repeat_ngram_size=0,
        pad_token_id=min(decoder.stop_tokens, default=0),
    )
    tokens = tuple(output[0, len(prompt) :].tolist())
    return Generation(tokens, (Round(nodes=1, tokens=1, repair_won=False),) * (len(tokens) - 1))


def _timed(decoder: Decoder, prompt: Sequence[int], max_new_tokens: int, settings: Settings | None) -> _Timed:
    """Both kinds of decoding end by reading tokens back, which waits for the GPU."""
    decoder.drafter.synchronise([])  # or the drafter would still hold this prompt from the arm before
    wall, cpu = time.perf_counter(), time.process_time()
    if settings:
        generation = decoder.generate(prompt, max_new_tokens, settings)
    else:
        generation = plain_greedy(decoder, prompt, max_new_tokens)
    return _Timed(generation, time.perf_counter() - wall, time.process_time() - cpu)


def _summed(name: str, node_budget: int, runs: Sequence[_Timed], plain: Sequence[_Timed]) -> Arm:
    rounds = [round_ for run in runs for round_ in run.generation.rounds]
    tokens = sum(len(run.generation.tokens) for run in runs)
    return Arm(
        name=name,
        node_budget=node_budget,
        prompts=len(runs),
        identical=sum(run.generation.tokens == own.generation.tokens for run, own in zip(runs, plain, strict=True)),
        tokens=tokens,
        target_passes=sum(run.generation.target_passes for run in runs),
        accepted_length=sum(round_.tokens for round_ in rounds) / max(len(rounds), 1),
        mean_nodes=sum(round_.nodes for round_ in rounds) / max(len(rounds), 1),
        repairs_won=sum(round_.repair_won for round_ in rounds),
        ms_per_token=1000 * sum(run.wall_s for run in runs) / tokens,
        cpu_ms_per_token=1000 * sum(run.cpu_s for run in runs) / tokens,
    )
