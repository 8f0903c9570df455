"""A verified kernel file as a solution in the definition's format."""

from __future__ import annotations

import json
import re

from kernelpro.definitions.op_file import free_names
from kernelpro.definitions.reading import Benchmark
from kernelpro.hardware import Target
from kernelpro.records import Candidate

SOLUTION = "solution.json"
SOURCE = "kernel.py"


def solution_text(benchmark: Benchmark, candidate: Candidate, target: Target) -> str:
    """Its entry point returns the outputs. To pass destinations, the formats' default, would cost a copy of each."""
    definition, is_triton = benchmark.definition, candidate.backend == "triton"
    source, entry = _with_entry_point(benchmark, candidate.source)
    chip = re.sub(r"[^A-Z0-9]+", "_", target.name.upper())
    spec: dict[str, object]
    if benchmark.format == "SOL-ExecBench":
        hardware = ["B200", "LOCAL"] if chip == "B200" else ["LOCAL"]
        spec = {"languages": ["triton" if is_triton else "pytorch"], "target_hardware": hardware}
    else:
        hardware = [chip if target.simulated else f"NVIDIA_{chip}"]
        spec = {"language": "triton" if is_triton else "python", "target_hardware": hardware}
    spec |= {
        "entry_point": f"{SOURCE}::{entry}",
        "dependencies": ["torch", "triton", *([] if is_triton else ["cupy"])],
        "destination_passing_style": False,
    }
    solution = {
        "name": f"{definition.name}_kernelpro_{chip.lower()}",
        "definition": definition.name,
        "author": "kernelpro",
        "description": candidate.summary,
        "spec": spec,
        "sources": [{"path": SOURCE, "content": source}],
    }
    return json.dumps(solution, indent=2) + "\n"


def _with_entry_point(benchmark: Benchmark, source: str) -> tuple[str, str]:
    """One file, since one benchmark imports a solution as a package and the other as a module."""
    entry, model = free_names(["solve", "SOLVER"], re.findall(r"\w+", source)).values()
    names = free_names(benchmark.definition.inputs, (model, "outputs", "isinstance", "dict", "tuple", "torch"))
    views = [names[name] + ".view(torch.uint8)" * spec.is_packed for name, spec in benchmark.definition.inputs.items()]
    parameters, outputs = ", ".join(names.values()), ascii(list(benchmark.definition.outputs))
    function = (
        f"def {entry}({parameters}):\n"
        f"    outputs = {model}({', '.join(views)})\n"
        f"    return tuple(outputs[name] for name in {outputs}) if isinstance(outputs, dict) else outputs\n"
    )
    return f"{source.rstrip()}\n\n\n{model} = ModelNew()\n\n\n{function}", entry
