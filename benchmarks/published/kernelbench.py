"""The eager and `torch.compile` times that ScalingIntelligence/KernelBench publishes, for the problems beside them.

Its commit 423217d has two H100 tables, and 6500bbc has older ones, of smaller problems, for other cards. Problems whose
number ends in 3 are left out, since they are kept for measuring the compiler.
"""

import io
import json
import pickle
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from hashlib import sha256
from pathlib import Path

import torch
from published.cases import Case, isolated
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from kernelpro.hardware import Target, load_target
from kernelpro.intercept.fake_gpu import fake_cuda_tensors
from kernelpro.intercept.torch_calls import storage_id, unknown_contents
from kernelpro.intercept.triton_launches import Launch
from kernelpro.problem import load_problem
from kernelpro.profilers.estimate import call_cost
from kernelpro.profilers.estimate.call_cost import Recording, estimate
from kernelpro.profilers.estimate.compiled import record_compiled
from kernelpro.profilers.estimate.dry_run import record

CARDS = {
    "H100_Modal": "h100",
    "H100_PCIe_LambdaLabs": "h100-pcie",
    "A100-80GB_modal": "a100",
    "A100_modal": "a100-40gb",
    "A10G_modal": "a10g",
    "B200_together": "b200",
    "H100_together": "h100",
    "L40S_modal": "l40s",
    "L4_modal": "l4",
    "T4_modal": "t4",
}
TABLES = {"eager": "baseline_time_torch.json", "compile": "baseline_time_torch_compile_inductor_default.json"}
CPU_SECONDS = 60


def cases(kind: str, checkout: Path, only: str, kept: Path | None, timings: Path | None = None) -> Iterator[Case]:
    """One dry run, for an H100, is costed for every card. `kept` is a folder for those dry runs."""
    tables = _h200_table(kind, timings) if timings else _tables(kind, checkout)
    if not (checkout / "src" / "kernelbench" / "timing.py").exists():
        call_cost.HEAD_START_US = 0  # the older timer flushes no cache, so it starts on an idle GPU
    for path in sorted(checkout.glob("KernelBench/level[123]/*.py"), key=_number):
        name = f"{path.parent.name}/{path.stem}"
        times = {card: table[name] for card, table in tables.items() if name in table}
        if _number(path)[1] % 10 == 3 or not times or not re.search(only, name):
            continue
        estimated = isolated(partial(_estimated_ms, kind, path, list(times), kept), CPU_SECONDS)
        for card, measured_ms in times.items():
            found = estimated if isinstance(estimated, str) else estimated[card]
            yield Case(f"{card}, level {_number(path)[0]}", name, measured_ms, found)


def _number(path: Path) -> tuple[int, int]:
    return int(path.parent.name[-1]), int(path.stem.partition("_")[0])


def _tables(kind: str, checkout: Path) -> dict[str, dict[str, float]]:
    paths = {
        CARDS[path.parent.name]: path
        for path in sorted(checkout.glob(f"results/timing/*/{TABLES[kind]}"))
        if path.parent.name in CARDS
    }
    return {
        card: {
            f"{level}/{name.removesuffix('.py')}": times["mean"]
            for level, problems in json.loads(path.read_text()).items()
            for name, times in problems.items()
            if times
        }
        for card, path in paths.items()
        if kind == "eager" or load_target(card).arch == 90  # the kernels are compiled for one architecture
    }


def _h200_table(kind: str, timings: Path) -> dict[str, dict[str, float]]:
    rows = [json.loads(line) for line in timings.read_text().splitlines()]
    key = f"{kind}_ms"
    return {"h200": {f"level{row['level']}/{row['problem']}": row[key] for row in rows if key in row}}


def _estimated_ms(kind: str, path: Path, cards: list[str], kept: Path | None) -> dict[str, float]:
    file = kept and kept / f"{kind}-{sha256(path.read_bytes()).hexdigest()[:16]}.pickle"
    if file and file.exists():
        data = file.read_bytes()
    else:
        _Pickler(buffer := io.BytesIO()).dump(_recording(kind, path, load_target("h100")))
        data = buffer.getvalue()
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
    with fake_cuda_tensors():
        recording = pickle.loads(data)
        return {card: sum(step.time_ms for step in estimate(recording, load_target(card))) for card in cards}


def _recording(kind: str, path: Path, target: Target) -> Recording:
    if kind == "compile":
        recording = record_compiled(load_problem(path), target, "match")
    else:
        with fake_cuda_tensors():
            instance = load_problem(path).unallocated("cuda")
        with instance.fake_mode:
            recording = record(lambda: instance.model(*instance.inputs), target)
    work = [replace(x, kernel=None) if isinstance(x, Launch) else x for x in recording.work]
    return replace(recording, work=tuple(replace(x, contents=unknown_contents) for x in work), output=None)


class _Pickler(pickle.Pickler):
    def reducer_override(self, x: object) -> object:
        if not isinstance(x, torch.Tensor):
            return NotImplemented
        layout = (x.storage_offset(), tuple(x.shape), x.stride())
        return _fake_tensor, (storage_id(x), x.untyped_storage().nbytes(), x.dtype, layout, x.device)


def _fake_tensor(number: int, size: int, dtype: torch.dtype, layout: tuple, device: torch.device) -> FakeTensor:
    return FakeTensor(_mode(), torch.empty(0, dtype=dtype, device="meta").set_(_storage(number, size), *layout), device)


_mode = cache(FakeTensorMode)


@cache
def _storage(number: int, size: int) -> torch.UntypedStorage:
    return torch.UntypedStorage(size, device="meta")
