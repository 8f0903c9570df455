"""The compiler against PyTorch's OpInfo samples, with extreme values: no wrong result, no crash, and what is generated.

python benchmarks/opinfo.py [NAME ...] [--samples N] [--jobs N] [--log FILE]
"""

import argparse
import gc
import json
import random
import runpy
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace

import torch

opinfo = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent.parent / "tests/compiler/opinfo.py")))
PAIRS = {opinfo.name_of(op, dtype): (op, dtype) for op, dtype in opinfo.pairs()}
FAULTS = ("wrong", "crash")


def run(name, most):
    op, dtype = PAIRS[name]
    samples = opinfo.samples(op, dtype)
    chosen = random.Random(name).sample(samples, most) if 0 < most < len(samples) else samples
    kinds, faults = Counter(), []
    with tempfile.TemporaryDirectory() as folder:
        for sample in chosen:
            outcome = opinfo.check(op, dtype, sample, Path(folder), compiles=not kinds["generated"])
            kinds[outcome.kind] += 1
            faults += [f"{outcome.kind}: {outcome.detail}"] if outcome.kind in FAULTS else []
    return {"name": name, "most": most if chosen is not samples else 0, "kinds": kinds, "faults": faults[:2]}


def summarise(records):
    samples, ops = defaultdict(Counter), defaultdict(Counter)
    for record in records:
        dtype, kinds = PAIRS[record["name"]][1], Counter(record["kinds"])
        samples[dtype] += kinds
        ops[dtype]["generated" if kinds["generated"] else "pytorch" if kinds["pytorch"] else "skipped"] += 1
    print(f"\ntorch {torch.__version__}\n")
    print("| Type | Ops generated | Left to PyTorch | Samples generated | Left to PyTorch | Wrong | Crashes |")
    print("|---" * 7 + "|")
    for dtype in opinfo.DTYPES:
        counts = [table[dtype][kind] for table in (ops, samples) for kind in ("generated", "pytorch")]
        counts += [samples[dtype][kind] for kind in FAULTS]
        print(f"| {str(dtype).removeprefix('torch.')} | {' | '.join(f'{count:,}' for count in counts)} |")
    skipped = sum(kinds["skipped"] for kinds in samples.values())
    print(f"\nSkipped: {skipped:,} samples that are random, or have no tensor or an argument that is not a literal.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these ops")
    parser.add_argument("--samples", type=int, default=0, help="at most so many for an op and a type; 0 for all")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--log", type=Path, help="results are added to this file, and what passed is not run again")
    arguments = parser.parse_args()
    names = [name for name, (op, _) in PAIRS.items() if not arguments.names or op.name in arguments.names]
    lines = arguments.log.read_text().splitlines() if arguments.log and arguments.log.exists() else []
    passed = [x for x in map(json.loads, lines) if not x["faults"]]
    done = {x["name"]: x for x in passed if not x["most"] or x["most"] >= arguments.samples > 0}
    pending = [name for name in names if name not in done]
    gc.freeze()
    with ProcessPoolExecutor(arguments.jobs, get_context("fork")) as pool:
        for record in pool.map(run, pending, [arguments.samples] * len(pending)):
            done[record["name"]] = record
            if arguments.log:
                with arguments.log.open("a") as log:
                    print(json.dumps(record), file=log)
            for fault in record["faults"]:
                print(f"{record['name']} {fault}", flush=True)
    summarise(done[name] for name in names)
    raise SystemExit(any(done[name]["faults"] for name in names))


if __name__ == "__main__":
    main()
