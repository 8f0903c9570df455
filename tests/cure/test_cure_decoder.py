from dataclasses import replace

import pytest
import torch

from kernelpro.cure.benchmark import plain_greedy
from kernelpro.cure.decoder import Decoder
from kernelpro.cure.drafters import LookupDrafter, ModelDrafter
from kernelpro.cure.repair import Choice, Settings, repaired_tree
from kernelpro.records import InputError

PROMPT = [3, 1, 4, 1, 5, 9, 2, 6]
SMALL = Settings(block=6, node_budget=31)


@pytest.fixture(scope="module")
def target(tiny_model):
    return tiny_model("llama")


@pytest.fixture(scope="module")
def decoder(target, tiny_model):
    return Decoder(target, ModelDrafter(tiny_model("llama", noise=0.03)))


@pytest.mark.parametrize(
    ("kind", "options"),
    [("gpt2", {"scale_attn_by_inverse_layer_idx": True}), ("qwen3", {}), ("mistral", {"sliding_window": 64})],
)
@pytest.mark.parametrize("drafting", ["lookup", "model"])
def test_output_is_plain_greedy_decoding(tiny_model, kind, options, drafting):
    drafter = LookupDrafter(23) if drafting == "lookup" else ModelDrafter(tiny_model(kind, noise=0.03, **options))
    decoder = Decoder(tiny_model(kind, **options), drafter)
    generation = decoder.generate(PROMPT, 40, SMALL)
    assert generation.tokens == plain_greedy(decoder, PROMPT, 40).tokens
    assert drafting == "lookup" or any(round_.repair_won for round_ in generation.rounds)


@pytest.mark.parametrize("settings", [Settings(), Settings(2, 3), Settings(8, 60, margin=9, repairs=3)])
def test_any_settings_give_the_same_tokens_across_cache_growth(decoder, settings):
    prompt = PROMPT * 14
    generation = decoder.generate(prompt, 24, settings)
    assert generation.tokens == plain_greedy(decoder, prompt, 24).tokens
    assert max(round_.nodes for round_ in generation.rounds) <= settings.node_budget


def test_repair_and_resynchronisation_each_raise_the_accepted_length(decoder):
    ways = [SMALL, replace(SMALL, repairs=0), replace(SMALL, resynchronise=False)]
    full, unrepaired, stale = (decoder.generate(PROMPT, 90, settings) for settings in ways)
    assert full.tokens == unrepaired.tokens == stale.tokens
    assert full.accepted_length > max(unrepaired.accepted_length, stale.accepted_length)


def test_a_perfect_drafter_is_accepted_whole_in_one_pass_a_block(target):
    decoder = Decoder(target, ModelDrafter(target))
    assert [round_.tokens for round_ in decoder.generate(PROMPT, 33).rounds] == [16, 16]


def test_target_passes_are_the_calls_really_made(decoder, target):
    calls = []
    with target.register_forward_hook(lambda *_: calls.append(1)):
        assert decoder.generate(PROMPT, 12, SMALL).target_passes == len(calls)


def test_token_limit_and_end_of_sequence_are_exact(target):
    decoder = Decoder(target, ModelDrafter(target))
    whole = plain_greedy(decoder, PROMPT, 9).tokens
    for limit in range(10):
        assert decoder.generate(PROMPT, limit, SMALL).tokens == whole[:limit]
    for stop in set(whole):
        assert decoder.generate(PROMPT, 9, SMALL, stop_tokens=[stop]).tokens == whole[: whole.index(stop) + 1]


def test_the_models_own_end_of_sequence_is_the_default(tiny_model, decoder):
    whole = decoder.generate(PROMPT, 9, SMALL).tokens
    stopping = Decoder(tiny_model("llama", eos_token_id=whole[4]), LookupDrafter(23))
    assert stopping.generate(PROMPT, 9).tokens == whole[: whole.index(whole[4]) + 1]


def test_decoding_reaches_the_last_position_of_the_context(tiny_model):
    model = tiny_model("gpt2", max_position_embeddings=20)
    decoder = Decoder(model, ModelDrafter(tiny_model("gpt2", noise=0.1, max_position_embeddings=20)))
    assert decoder.generate([7], 19).tokens == plain_greedy(decoder, [7], 19).tokens


def test_redrafted_branches_are_what_the_drafter_would_write_after_each_swap(decoder, target):
    drafter = ModelDrafter(target)
    drafter.synchronise(PROMPT)
    shared = drafter.draft(6).argmax(-1).tolist()[:2]
    expected = [list(plain_greedy(decoder, [*PROMPT, *shared, swap], 3).tokens) for swap in (0, 7, 8)]
    assert drafter.redraft(shared, [0, 7, 8], 3) == expected


def test_lookup_is_unsure_where_matches_part_and_redrafts_along_the_other():
    drafter = LookupDrafter(30)
    drafter.synchronise([20, 1, 2, 3, 4, 5, 21, 1, 2, 3, 8, 9, 22, 1, 2])
    best = drafter.draft(3).topk(2)
    assert best.indices[:, 0].tolist() == [3, 8, 9]
    assert ((best.values[:, 0] - best.values[:, 1]) < 1).tolist() == [False, True, True]
    assert drafter.redraft([3], [4], 2) == [[5, 21]]


@pytest.mark.parametrize(("budget", "nodes"), [(16, 16), (17, 17), (30, 26), (91, 91), (200, 91)])
def test_the_budget_bounds_the_branches_and_never_the_draft(budget, nodes):
    choices = [Choice(range(10 * place, 10 * place + 6), margin=place / 20) for place in range(15)]
    tree = repaired_tree(99, choices, lambda _, swaps, length: [[0] * length] * len(swaps), Settings(16, budget))
    assert len(tree.tokens) == nodes
    assert tree.tokens[:16] == (99, *range(0, 150, 10))
    assert tree.parents[:16] == tuple(range(-1, 15))


@pytest.mark.parametrize(("margin", "swaps"), [(1.0, ()), (0.99, (1,)), (0.5, (1, 2, 3)), (torch.nan, ())])
def test_branches_grow_with_uncertainty(margin, swaps):
    choices = [Choice(range(6), 5.0), Choice(range(6), margin)]
    tree = repaired_tree(9, choices, lambda _, swaps, length: [[]] * len(swaps), Settings())
    assert (tree.tokens[3:], tree.parents[3:]) == (swaps, (1,) * len(swaps))


@pytest.mark.parametrize(
    ("prompt", "count", "message"),
    [([], 1, "empty"), ([23], 1, "vocabulary"), ([1] * 201, 1, "limit of 200: shorten"), ([1] * 190, 11, "10 at most")],
)
def test_bad_prompts_are_refused(decoder, prompt, count, message):
    with pytest.raises(InputError, match=message):
        decoder.generate(prompt, count)


def test_a_sliding_window_and_a_drafters_context_are_limits(tiny_model, target):
    windowed = tiny_model("mistral", sliding_window=12)
    with pytest.raises(InputError, match="target's context limit of 12"):
        Decoder(windowed, LookupDrafter(23)).generate(PROMPT, 5)
    with pytest.raises(InputError, match="drafter's context limit of 12"):
        Decoder(target, ModelDrafter(windowed)).generate(PROMPT, 5)


def test_different_vocabularies_are_refused(target, tiny_model):
    with pytest.raises(InputError, match="different vocabularies: 23 tokens against 24"):
        Decoder(target, ModelDrafter(tiny_model("llama", vocab_size=24)))


@pytest.mark.parametrize(("kind", "reason"), [("bloom", "ALiBi"), ("mamba", "recurrent"), ("gemma2", "soft-caps")])
def test_attention_that_cannot_take_a_tree_is_refused(tiny_model, kind, reason):
    with pytest.raises(InputError, match=f"cannot take a tree mask.*{reason}"):
        Decoder(tiny_model(kind), LookupDrafter(23))


def test_a_model_that_mixes_tokens_outside_attention_is_caught_by_the_test_tree(tiny_model):
    model = tiny_model("llama")
    model.model.embed_tokens.register_forward_hook(lambda module, inputs, output: output.cumsum(1))
    with pytest.raises(InputError, match="scored differently"):
        Decoder(model, LookupDrafter(23))
