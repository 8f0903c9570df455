"""The times in linkedin/Liger-Kernel's CSV (ead96b6). No constant of the estimate may be set from these.

Of each series of Liger's own forward calls, the shortest and the longest time over 50 µs are taken. Each is estimated
with the kernels and the script of the commit that added it to the file.
"""

import csv
import importlib
import json
import re
import runpy
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import torch
import triton.testing
from published.cases import LEAST_MS, Case, isolated
from published.triton_calls import on_fake_tensors

from kernelpro.hardware import target_named
from kernelpro.intercept.fake_gpu import fake_gpu
from kernelpro.intercept.triton_launches import compiling_only

COMMIT, TABLE = "ead96b6", "benchmark/data/all_benchmark_data.csv"
CPU_SECONDS = 40


class _Timed(BaseException):
    """Carries the estimate out of the script."""


def cases(clone: Path, only: str) -> Iterator[Case]:
    def git(*arguments: str) -> bytes:
        return subprocess.run(["git", "-C", clone, *arguments], capture_output=True, check=True).stdout

    for name in ("torch.distributed.tensor", "transformers.models.llama.modeling_llama"):  # once, not in each process
        importlib.import_module(name)
    series = defaultdict(list)
    for row in csv.DictReader(git("show", f"{COMMIT}:{TABLE}").decode().splitlines()):
        is_wanted = (row["metric_name"], row["kernel_operation_mode"]) == ("speed", "forward")
        if is_wanted and row["kernel_provider"].startswith("liger") and float(row["y_value_50"]) > LEAST_MS:
            keys = ("kernel_name", "kernel_provider", "gpu_name", "x_name", "extra_benchmark_config_str", "timestamp")
            series[tuple(row[key] for key in keys)].append(row)
    for (name, *_, timestamp), rows in sorted(series.items()):
        if not re.search(only, name):
            continue
        commit = git("log", "--reverse", "--format=%H", f"-S{timestamp}", COMMIT, "--", TABLE).split()[0].decode()
        rows.sort(key=lambda row: float(row["y_value_50"]))
        with tempfile.TemporaryDirectory() as folder:
            for part in ("src", "benchmark/scripts", "test"):
                Path(folder, part).mkdir(parents=True)
                subprocess.run(
                    ["tar", "xC", Path(folder, part)], input=git("archive", f"{commit}:{part}", "*.py"), check=True
                )
            (metadata := Path(folder, "src", "liger_kernel-0.dist-info")).mkdir()
            (metadata / "METADATA").write_text(f"Name: liger-kernel\nVersion: {rows[0]['liger_version']}\n")
            for row in rows[:: max(1, len(rows) - 1)]:
                estimated = isolated(partial(_estimated_ms, Path(folder), row), CPU_SECONDS)
                yield Case("Liger", f"{name} {row['x_value']} {row['gpu_name']}", float(row["y_value_50"]), estimated)


def _estimated_ms(folder: Path, row: dict[str, str]) -> float | str:
    target, scripts = target_named(row["gpu_name"]), folder / "benchmark" / "scripts"
    sys.path[:0] = [str(folder / "src"), str(scripts), str(folder)]
    # The package's own __init__ patches the models of the transformers release of its day.
    sys.modules["liger_kernel.transformers"] = package = ModuleType("liger_kernel.transformers")
    package.__path__ = [str(folder / "src" / "liger_kernel" / "transformers")]
    if (folder / "src" / "liger_kernel" / "utils.py").exists():
        importlib.import_module("liger_kernel.utils").infer_device = lambda: "cuda"
    if not (path := scripts / f"benchmark_{row['kernel_name']}.py").exists():
        return "no script has its name"
    with fake_gpu(target):
        script = runpy.run_path(str(path))
    timers = [function for name, function in script.items() if name.startswith("bench_speed")]
    setups = [function for name, function in script.items() if name.startswith("setup_")]
    timer = timers[0] if timers else script["build_speed_bench_fn"](setups[0])
    settings = json.loads(row["extra_benchmark_config_str"])
    given = SimpleNamespace(
        x=int(row["x_value"]),
        kernel_provider=row["kernel_provider"],
        kernel_operation_mode="forward",
        extra_benchmark_config={
            name: getattr(torch, x[6:]) if str(x).startswith("torch.") else x for name, x in settings.items()
        },
    )
    with on_fake_tensors(target) as estimated_ms, torch.no_grad():

        def do_bench(call: object, *args: object, **kwargs: object) -> None:
            raise _Timed(estimated_ms(call))

        try:  # some scripts call the kernels before they time them
            with patch.object(triton.testing, "do_bench", do_bench), compiling_only(target, False, id, id):
                timer(given)
        except _Timed as timed:
            return timed.args[0]
    return "its script does not call do_bench"
