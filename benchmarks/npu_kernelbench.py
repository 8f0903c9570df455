"""One CSV row for each problem of a batch for an Ascend target, with Huawei's planner's verdict beside the checker's.

kernelpro bench KERNELBENCH --level 1 --target ascend910b --precision match --knowledge off --budget 1 --out BATCH
python benchmarks/npu_kernelbench.py KERNELBENCH BATCH --planner ENVIRONMENT > benchmarks/results/npu_level1.csv

A problem's verdict is the worst of its kernels'. The totals go to standard error.
"""

import argparse
import ast
import csv
import sys
from collections import Counter
from pathlib import Path

import torch
from npu_cases import recorded, verdict
from npu_planner import Job, ask
from triton.runtime.jit import mangle_type

from kernelpro.kernelbench.batch import open_batch
from kernelpro.kernelbench.problems import find_ops
from kernelpro.problem import load_problem

WORST_FIRST = ["refused", "timeout", "overflows", "single-buffered", "fits"]


def kernels_only(source):
    """The planner's environment has no torch."""
    statements = ast.parse(source).body
    imports = [node for node in statements if isinstance(node, ast.Import | ast.ImportFrom | ast.Try)]
    kernels = [node for node in statements if isinstance(node, ast.FunctionDef) and node.decorator_list]
    return "\n\n".join(text for text in map(ast.unparse, [*imports, *kernels]) if "triton" in text)


def job_for(launch, source, module):
    compiled_in = {parameter.name for parameter in module[launch.name].params if parameter.is_constexpr}
    constants = {
        name: value
        for name, value in launch.arguments.items()
        if name in compiled_in or (not isinstance(value, torch.Tensor | float) and value == 1)
    }
    signature = {name: mangle_type(value) for name, value in launch.arguments.items() if name not in constants}
    signature = {name: "*i1" if kind == "*u1" else kind for name, kind in signature.items()}
    return Job(kernels_only(source), launch.name, signature, constants)


def worst_answer(problem, source, environment):
    recording, module = recorded(problem, source)
    distinct = {launch.ttir: launch for launch in recording.launches}.values()
    answers = ask(environment, [job_for(launch, source, module) for launch in distinct])
    return min(answers, key=lambda answer: WORST_FIRST.index(answer.verdict))


def row(entry, path, batch, environment):
    result, delivered = entry.result, batch.folder / entry.op.folder / "kernel.py"
    answer = entry.is_correct and worst_answer(load_problem(path), delivered.read_text(), environment)
    return {
        "problem": result.problem,
        "verified_on": result.verified_on,
        "candidates": result.candidates,
        "generated_kernels": result.generated_kernels,
        "library_calls": " ".join(result.library_calls),
        "checker": verdict(result.findings) if answer else "",
        "planner": answer.verdict if answer else "",
        "simulated_ms": result.time_ms and round(result.time_ms, 4),
        "simulated_floor_ms": result.floor_ms and round(result.floor_ms, 4),
        "findings": " ".join(sorted({finding.rule for finding in result.findings if finding.severity != "info"})),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernelbench", type=Path)
    parser.add_argument("batch", type=Path)
    parser.add_argument("--planner", type=Path, required=True)
    options = parser.parse_args()
    batch, paths = open_batch(options.batch), find_ops(options.kernelbench, [], [])
    by_folder = {op.folder: path for op, path in paths.items()}
    rows = [row(entry, by_folder[entry.op.folder], batch, options.planner) for entry in batch.entries()]
    writer = csv.DictWriter(sys.stdout, rows[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    whole = [row for row in rows if row["verified_on"] and row["generated_kernels"] and not row["library_calls"]]
    print(f"{len(whole)} of {len(rows)} are generated whole, verified, and pass the checker", file=sys.stderr)
    for (ours, theirs), count in Counter((row["checker"], row["planner"]) for row in whole).most_common():
        print(f"  checker {ours}, planner {theirs}: {count}", file=sys.stderr)


if __name__ == "__main__":
    main()
