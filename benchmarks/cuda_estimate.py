"""Hold the estimate of CUDA kernels against ncu's times for tests/fixtures/recordings/planted.cu on an H200."""

import csv
import lzma
from pathlib import Path

import torch
from estimate import print_summaries
from torch._subclasses.fake_tensor import FakeTensorMode

from kernelpro.hardware import load_target
from kernelpro.intercept.fake_gpu import fake_cuda_tensors
from kernelpro.profilers.estimate.dry_run import record

RECORDINGS = Path(__file__).parents[1] / "tests" / "fixtures" / "recordings"
SIDE = 8192
N = SIDE * SIDE
# The arguments after the tensors, as in the file's main().
SCALARS = {
    **dict.fromkeys(("strided_copy", "bank_conflicts", "healthy_transpose"), (SIDE,)),
    **{"register_spills": (N // 64, 8), "small_grid": (N // 4,), "no_tensor_cores": (2048,), "tail_wave": (20000,)},
}


def estimated_ms(code, row):
    name = row["Kernel Name"]
    grid, block = (tuple(map(int, row[column].strip("()").split(","))) for column in ("Grid Size", "Block Size"))

    def call():
        import cupy

        kernel = cupy.RawKernel(code, name)
        kernel.max_dynamic_shared_size_bytes = shared_bytes = 200 << 10 if name == "low_occupancy" else 0
        tensors = (x, x[N // 2 :], y) if name == "no_tensor_cores" else (x, y)
        kernel(grid, block, (*(t.data_ptr() for t in tensors), *SCALARS.get(name, ())), shared_mem=shared_bytes)

    with fake_cuda_tensors(), FakeTensorMode():
        x, y = (torch.empty(N, device="cuda") for _ in range(2))
        return record(call, load_target("h200")).work[-1].cost.time_ms


def main():
    code = (RECORDINGS / "planted.cu").read_text().partition("int main")[0].replace("#include <cstdio>", "")
    with lzma.open(RECORDINGS / "planted.raw-base-units.csv.xz", "rt") as file:
        rows = list(csv.DictReader(line for line in file if line.startswith('"')))[1:]
    ratios = []
    for row in (row for row in rows if row["Kernel Name"] != "fill"):
        time_ms = float(row["gpu__time_duration.sum"].replace(",", "")) / 1e6
        ratios.append(estimated_ms(code, row) / time_ms)
        print(f"{row['Kernel Name']}: {ratios[-1]:.2f} of {time_ms:.3f} ms")
    print_summaries({"CUDA": ratios})


if __name__ == "__main__":
    main()
