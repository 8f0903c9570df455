"""A seeded slice of PyTorch's OpInfo samples, and the ops in which the whole set has found a fault."""

import random
import runpy
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

PAIRS_OF_A_TYPE = 20
ONCE_WRONG = ("sign-bool", "nan_to_num-int64", "nn.functional.avg_pool1d-int64", "div.floor_rounding-float32")
ONCE_WRONG += ("to_sparse-uint8",)


@pytest.fixture(scope="module")
def opinfo():
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("opinfo.py"))))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "uint8", "bool"])
def test_samples_agree_with_eager(opinfo, dtype, tmp_path):
    chance, kinds = random.Random(dtype), Counter()
    pairs = {name: pair for pair in opinfo.pairs() if (name := opinfo.name_of(*pair)).endswith(f"-{dtype}")}
    for name in [*chance.sample(sorted(pairs), PAIRS_OF_A_TYPE), *(name for name in ONCE_WRONG if name in pairs)]:
        if samples := opinfo.samples(*pairs[name]):
            outcome = opinfo.check(*pairs[name], chance.choice(samples), tmp_path)
            assert outcome.kind not in ("wrong", "crash"), outcome.detail
            kinds[outcome.kind] += 1
    assert kinds["generated"] >= PAIRS_OF_A_TYPE // 4


def test_a_wrong_rule_is_noticed(opinfo, tmp_path, monkeypatch):
    monkeypatch.setitem(opinfo.lower.pointwise.ARITHMETIC, "neg", lambda x: -x)  # 0.0 stays positive
    pair = next(pair for pair in opinfo.pairs() if opinfo.name_of(*pair) == "neg-float32")
    assert opinfo.check(*pair, opinfo.samples(*pair)[0], tmp_path).kind == "wrong"
