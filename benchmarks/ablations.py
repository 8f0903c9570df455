"""MCTS against greedy search, and the profiler's findings against none, on measured times. It needs a GPU.

    python benchmarks/ablations.py DIR [--out FOLDER] [options of `kernelpro bench`, such as --level 2 --ids 5 10]

It runs one batch for each arm, with the built-in coder and no knowledge base, and compares the two ablated arms with
the default. The same command resumes.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch

ARMS = {"default": [], "greedy": ["--search", "greedy"], "no-findings": ["--feedback", "none"]}
KERNELPRO = [sys.executable, "-m", "kernelpro"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("problems", help="a KernelBench checkout, or a folder of op files")
    parser.add_argument("--out", type=Path, default=Path("runs/ablations"))
    chosen, options = parser.parse_known_args()
    if not torch.cuda.is_available():
        sys.exit("Not measured: this machine has no GPU, and a search judged by its own estimate shows nothing.")
    folders = [chosen.out / name for name in ARMS]
    for folder, arm in zip(folders, ARMS.values(), strict=True):
        batch = ["bench", chosen.problems, "--knowledge", "off", *options, *arm, "--out", folder]
        if status := subprocess.call([*KERNELPRO, *batch]):
            return status
    return subprocess.call([*KERNELPRO, "compare", *folders])


if __name__ == "__main__":
    sys.exit(main())
