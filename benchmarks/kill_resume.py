"""`kill -9` searches at random moments. Each must lose no finished node, leave no process, and resume.

python benchmarks/kill_resume.py [--kills 20]
"""

import argparse
import ctypes
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from kernelpro.search.store import RunStore

OP = """
import torch

def scaled_softmax(x):
    return torch.softmax(x * 0.5, -1)

def get_inputs():
    return [torch.randn(24, 200)]
"""
BUDGET = 8
KILLS_PER_RUN = 4
SET_CHILD_SUBREAPER = 36
GRACE_S = 10.0


def launch(op, out):
    command = [sys.executable, "-m", "kernelpro", "optimize", op, "--out", out, "--budget", str(BUDGET)]
    command += ["--knowledge", "off", "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def announced(line):
    return {int(number) for number in re.findall(r"^ *\d+ s  #(\d+)", line, re.MULTILINE)}


def stored(out):
    return {node.id: node for node, _ in RunStore(out / "run.db").nodes()}


def survivors():
    """Every orphan becomes a child of this process."""
    _, alive = psutil.wait_procs(psutil.Process().children(recursive=True), timeout=GRACE_S)
    alive = [process for process in alive if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]
    for process in alive:
        process.kill()
    return len(alive)


def kill_once(op, out, chance, pace):
    """Half the kills fall before a search's first candidate, and half while candidates are finishing."""
    before, search, seen = stored(out), launch(op, out), set()
    if chance.random() < 0.5:
        time.sleep(chance.uniform(0, pace["first"]))
    else:
        while not seen and (line := search.stderr.readline()):
            seen |= announced(line)
        time.sleep(chance.uniform(0, 2 * pace["each"]))
    search.kill()
    search.wait()
    left = survivors()
    seen |= announced(search.communicate()[1])
    after = stored(out)
    lost = len(seen - after.keys()) + sum(after.get(number) != node for number, node in before.items())
    return Counter(kills=search.returncode == -9, finished_at_kill=len(after), nodes_lost=lost, processes_left=left)


def finish(op, out):
    before, search = stored(out), launch(op, out)
    printed, progress = search.communicate()
    after = stored(out)
    kept = all(after.get(number) == node for number, node in before.items()) and not announced(progress) & set(before)
    resumed = search.returncode == 0 and json.loads(printed)["candidates"] == len(after) and kept
    return Counter(runs=1, runs_completed=resumed, processes_left=survivors())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    ctypes.CDLL(None).prctl(SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    chance, totals = random.Random(arguments.seed), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        op = Path(scratch, "op.py")
        op.write_text(OP)
        began = time.monotonic()
        if not finish(op, Path(scratch, "unharmed"))["runs_completed"]:
            sys.exit("the search fails even when it is left alone")
        times = sorted(node.elapsed_s for node in stored(Path(scratch, "unharmed")).values())
        pace = {"first": time.monotonic() - began - (times[-1] - times[0]), "each": (times[-1] - times[0]) / len(times)}
        while totals["kills"] < arguments.kills:
            out = Path(scratch, f"run{totals['runs']}")
            for _ in range(min(KILLS_PER_RUN, arguments.kills - totals["kills"])):
                if len(stored(out)) < BUDGET:
                    totals.update(kill_once(op, out, chance, pace))
            totals.update(finish(op, out))
            print(dict(totals), file=sys.stderr)
    print(json.dumps(totals))
    sys.exit(bool(totals["nodes_lost"] or totals["processes_left"] or totals["runs"] != totals["runs_completed"]))


if __name__ == "__main__":
    main()
