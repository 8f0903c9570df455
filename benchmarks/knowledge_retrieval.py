"""Retrieval's time in a large base.

python benchmarks/knowledge_retrieval.py [--entries 10000] [--base FILE]

The entries are synthetic, and are stored without being executed. They draw on a small vocabulary, so that a query
matches most of them, which is BM25's slowest case.
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

from kernelpro.hardware import load_target
from kernelpro.knowledge.database import Base
from kernelpro.knowledge.embedding import sentence_model
from kernelpro.knowledge.entry import Check, Entry, Triggers
from kernelpro.knowledge.retrieval import Query, Retriever
from kernelpro.records import Terms

OPS = ["softmax", "matmul", "convolution", "norm", "sum", "mean", "pool", "gelu"]
OPS += ["silu", "relu", "attention", "scan", "embedding", "rotary", "loss", "add"]
APIS = ["tl.dot", "tl.sum", "tl.max", "tl.exp", "tl.where", "tl.trans", "tl.cumsum", "tl.sqrt", "tl.maximum"]
APIS += ["tl.zeros", "tl.sigmoid", "tl.atomic_add"]
RULES = ["ub-overflow", "l1-overflow", "grid-limit", "scalar-access", "register-spills", "small-grid"]
RULES += ["uncoalesced-access"]


def described(chance):
    rule, ops, apis = chance.choice(RULES), chance.sample(OPS, 3), chance.sample(APIS, 4)
    tile = f"{2 ** chance.randint(0, 8)} x {2 ** chance.randint(4, 15)}"
    return rule, ops, apis, f"{'_'.join(ops)} has {rule} with a {tile} tile of {chance.randint(1, 999)} KiB"


def synthetic(number, chance):
    rule, ops, apis, reason = described(chance)
    triggers = Triggers(targets=(chance.choice(["cuda", "ascend"]),), ops=ops, apis=apis, findings=(rule,))
    check = Check(op="pass\n" * 200)
    return Entry(name=f"entry-{number}", triggers=triggers, reason=reason, moves=("smaller-tile",), check=check)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=10_000)
    parser.add_argument("--base", type=Path, help="keep the base here, since embedding it takes most of the time")
    options = parser.parse_args()
    chance, target, model = random.Random(0), load_target("ascend910b"), sentence_model(download=True)
    queries = []
    for _ in range(100):
        rule, ops, apis, reason = described(chance)
        queries.append(Query(" ".join([rule, *ops, *apis]), f"{reason}; " * 4))
    with tempfile.TemporaryDirectory() as folder:
        base = Base(options.base or Path(folder) / "knowledge.db")
        if not base.digest()[1]:
            base.change("fill", [synthetic(number, chance) for number in range(options.entries)])
        Retriever(base, model).search(queries[0])
        for name, embedder in [("with the sentence model", model), ("without", None)][model is None :]:
            retriever, times = Retriever(base, embedder), []
            for query in queries:
                start = time.perf_counter()
                assert len(retriever.search(query, target, Terms())) == 6
                times.append((time.perf_counter() - start) * 1e3)
            first, *rest = times
            figures = f"median {statistics.median(rest):.1f} ms, slowest {max(rest):.1f}, first {first:.1f}"
            print(f"{base.digest()[1]} entries, {name}: {figures}")


if __name__ == "__main__":
    main()
