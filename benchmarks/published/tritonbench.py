"""The kernels of thunlp/TritonBench (603e28a), timed by its authors with Triton 3.1 on what seems to be an A100 80 GB.

Each kernel is taken at one size: the middle one of those that took over 50 µs.
"""

import json
import re
import runpy
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from published.cases import LEAST_MS, Case, isolated
from published.triton_calls import on_fake_tensors

from kernelpro.hardware import load_target
from kernelpro.intercept.fake_gpu import fake_gpu

CPU_SECONDS = 20


def cases(checkout: Path, only: str) -> Iterator[Case]:
    folder = checkout / "performance_metrics" / "perf_G"
    with tempfile.TemporaryDirectory() as kernels:
        (package := Path(kernels, "TritonBench_v1")).mkdir()
        for path in (checkout / "data" / "TritonBench_G_v1").glob("*.py"):  # each ends in a test, which needs a GPU
            (package / path.name).write_text(re.split("#{100,}", path.read_text())[0])
        sys.path[:0] = [kernels, str(folder)]
        for path in sorted((folder / "golden_results").glob("*.json")):
            rows = json.loads(path.read_text())
            if (long := [at for at, row in enumerate(rows) if row["ms"] > LEAST_MS]) and re.search(only, path.stem):
                at, driver = long[len(long) // 2], folder / "golden_metrics" / f"{path.stem}_perf.py"
                estimated = isolated(partial(_estimated_ms, driver, rows, at), CPU_SECONDS)
                yield Case("TritonBench, a100", path.stem, rows[at]["ms"], estimated)


def _estimated_ms(path: Path, rows: list[dict], at: int) -> float | str:
    target = load_target("a100")
    with fake_gpu(target):
        driver = runpy.run_path(str(path))["performance_metrics"]
    with on_fake_tensors(target) as estimated_ms:
        (metrics := driver()).get_input_tensors()
        given = metrics.input_tensors
        if len(given) != len(rows):  # the sizes that failed on the card have no row
            given = [x for x in given if _sizes(x) == rows[at]["input_size"]]
            if len(given) != 1:
                return "its times cannot be matched with its inputs"
            at = 0
        return estimated_ms(partial(metrics.call_op, metrics.to_cuda(given[at])))


def _sizes(inputs: object) -> list:
    listed = inputs if isinstance(inputs, tuple | list) else [inputs]
    return json.loads(json.dumps([getattr(x, "shape", x) for x in listed], default=str))
