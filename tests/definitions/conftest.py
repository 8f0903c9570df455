import json

import pytest

NORM = """import torch

@torch.no_grad()
def run(x, gain, eps):
    assert x.shape[1] == 48
    y = x.float()
    return {"scale": y.abs().amax(-1), "out": (y * (y.square().mean(-1, keepdim=True) + eps).rsqrt() * gain).half()}
"""


@pytest.fixture
def norm():
    """Its reference returns the outputs in another order than they are declared in."""
    return {
        "name": "norm_w48",
        "op_type": "rmsnorm",
        "axes": {"rows": {"type": "var"}, "width": {"type": "const", "value": 48}},
        "inputs": {
            "x": {"shape": ["rows", "width"], "dtype": "float16"},
            "gain": {"shape": ["width"], "dtype": "float16"},
            "eps": {"shape": None, "dtype": "float32"},
        },
        "outputs": {
            "out": {"shape": ["rows", "width"], "dtype": "float16"},
            "scale": {"shape": ["rows"], "dtype": "float32"},
        },
        "reference": NORM,
    }


@pytest.fixture
def norm_workloads():
    inputs = {"x": {"type": "random"}, "gain": {"type": "random"}, "eps": {"type": "scalar", "value": 1e-3}}
    return [{"uuid": f"rows-{rows}", "axes": {"rows": rows}, "inputs": inputs} for rows in (9, 300, 1, 20)]


@pytest.fixture
def as_sol(tmp_path):
    def write(definition, workloads=(), folder="problem"):
        (folder := tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (folder / "definition.json").write_text(json.dumps(definition, indent=1))
        if workloads:
            (folder / "workload.jsonl").write_text("".join(json.dumps(workload) + "\n" for workload in workloads))
        return folder

    return write


@pytest.fixture
def as_trace(tmp_path):
    def write(definition, workloads=()):
        name = definition["name"]
        path, lines = (tmp_path / "trace" / tree / "kind" / name for tree in ("definitions", "workloads"))
        for file in (path, lines):
            file.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".json").write_text(json.dumps(definition))
        traces = [{"definition": name, "solution": None, "workload": x, "evaluation": None} for x in workloads]
        if traces:
            lines.with_suffix(".jsonl").write_text("\n".join(map(json.dumps, traces)))
        return path.with_suffix(".json")

    return write
