"""The inputs that a workload keeps in safetensors files."""

from __future__ import annotations

from itertools import takewhile
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from kernelpro.definitions.locating import tensor_file
from kernelpro.definitions.reading import Benchmark, read_benchmark
from kernelpro.definitions.schema import Workload, shape_of
from kernelpro.records import InputError


def tensor_files(benchmark: Benchmark, workload: Workload) -> dict[str, Path]:
    """By input, those that are there."""
    beside = benchmark.workloads_path or benchmark.path
    found = {name: tensor_file(stored.path, benchmark.path, beside) for name, stored in workload.stored.items()}
    return {name: path for name, path in found.items() if path}


def missing_inputs(benchmark: Benchmark, workload: Workload) -> list[str]:
    present = tensor_files(benchmark, workload)
    return [name for name in workload.stored if name not in present]


def portable_files(definition: Path) -> dict[str, bytes]:
    """All that a definition needs on another machine, under names by which it is found in one folder."""
    benchmark = read_benchmark(definition)
    paths = {definition.name: definition}
    if benchmark.workloads_path:
        paths[definition.with_suffix(".jsonl").name] = benchmark.workloads_path
    for workload in benchmark.workloads:
        for name, path in tensor_files(benchmark, workload).items():
            written = Path(workload.stored[name].path).parts
            inside = [*takewhile(lambda part: part not in ("/", ".."), reversed(written))]
            paths["/".join(reversed(inside))] = path
    return {name: path.read_bytes() for name, path in paths.items()}


def read_tensors(benchmark: Benchmark, workload: Workload) -> dict[str, torch.Tensor]:
    sizes, tensors = benchmark.definition.sizes(workload.axes), {}
    for name, path in tensor_files(benchmark, workload).items():
        key, spec = workload.stored[name].tensor_key, benchmark.definition.inputs[name]
        try:
            with safe_open(path, "pt") as file:
                tensor = file.get_tensor(key).clone()
        except (SafetensorError, OSError) as error:
            raise InputError(f"cannot read the tensor {key!r} from {path}: {error}") from None
        dtype, shape = str(tensor.dtype).removeprefix("torch."), shape_of(spec, sizes)
        if not dtype.startswith(spec.dtype) or tensor.shape != shape:
            raise InputError(
                f"{path}: {key!r} is {dtype} {list(tensor.shape)}, "
                f"but workload {workload.uuid} needs {spec.dtype} {list(shape)}"
            )
        tensors[name] = tensor.view(torch.uint8) if spec.is_packed else tensor
    return tensors
