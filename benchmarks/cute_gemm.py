"""The CuTe GEMM against cuBLAS in bf16, in one run. With no GPU it only compiles, and prints what the SASS shows.

    python benchmarks/cute_gemm.py [SIZE]
    python benchmarks/cute_gemm.py grouped

`grouped` sets its grouped form beside the built-in coder's Triton kernel, on examples/moe_weight_gradient.py.

Exits with status 1 if the kernel is rejected or under 80% of cuBLAS, and with 3 if it could not be run.
"""

import sys
import tempfile
from pathlib import Path

import kernelpro
from kernelpro.compiler.backends.cuda.launchers import example_source, with_launchers
from kernelpro.compiler.candidates import Compiler
from kernelpro.hardware import default_target
from kernelpro.problem import load_problem, reduced_problems
from kernelpro.profilers.readers import sass
from kernelpro.records import Terms

WANTED_SHARE = 0.8
OP = """import torch

M = N = K = {size}

class Model(torch.nn.Module):
    def forward(self, a, b):
        return torch.nn.functional.linear(a, b)

def get_inputs():
    return [torch.randn(M, K, dtype=torch.bfloat16), torch.randn(N, K, dtype=torch.bfloat16)]
"""


def checked(size, folder):
    op, kernel = folder / "gemm.py", folder / "kernel.py"
    op.write_text(OP.format(size=size))
    problem = load_problem(op)
    seeds = Compiler(problem, reduced_problems(problem), default_target(), Terms(), "cute").seeds()
    if not seeds:
        sys.exit("The GEMM is for Hopper, and for products with enough tiles to fill it.")
    kernel.write_text(seeds[0].source)
    return kernelpro.check(op, kernel)


def grouped():
    op = Path(__file__).parents[1] / "examples" / "moe_weight_gradient.py"
    with tempfile.TemporaryDirectory() as folder:
        (kernel := Path(folder, "kernel.py")).write_text(with_launchers(example_source(grouped=True)))
        result = kernelpro.check(op, kernel)
        print(f"The grouped GEMM on {result.machine.gpu or 'no GPU'}: {result.verdict}")
        for finding in result.findings:
            print(f"  {finding.rule}: {finding.message}")
        if result.verdict != "accept":
            return 1 if result.verdict == "reject" else 3
        settings, limits = kernelpro.Settings(knowledge="off"), kernelpro.Limits(budget=4)
        in_triton, _ = kernelpro.optimize_file(op, settings, limits, Path(folder, "triton"))
    cute_ms = result.measurement.time_ms
    print(f"CuTe: {cute_ms:.4f} ms. Triton: {in_triton.time_ms:.4f} ms. {in_triton.time_ms / cute_ms:.2f}x, measured.")
    return 0


def main(size=4096):
    with tempfile.TemporaryDirectory() as folder:
        result = checked(size, Path(folder))
    print(f"{size}^3 bf16 on {result.machine.gpu or 'no GPU'}: {result.verdict}")
    for finding in result.findings:
        print(f"  {finding.rule}: {finding.message}")
    if result.verdict == "reject" or not (measurement := result.measurement):
        return 1
    for binary in filter(None, (step.binary for step in measurement.steps)):
        counts = {name: sass.count(binary.opcodes, name) for name in ("HGMMA", "UTMALDG", "USETMAXREG")}
        print(
            f"{counts}, {binary.registers} registers, {binary.spill_bytes} bytes spilled, {binary.shared_bytes} shared"
        )
    if measurement.timing != "measured":
        print("Compiled, not run: there is no time to report.")
        return 3
    times = {"CuTe": measurement.time_ms, "cuBLAS": measurement.baselines_ms["eager"]}
    for name, time_ms in times.items():
        print(f"{name:>6}: {time_ms:.4f} ms, {2 * size**3 / time_ms / 1e9:.0f} TFLOP/s")
    share = times["cuBLAS"] / times["CuTe"]
    print(f"{share:.0%} of cuBLAS, against a target of {WANTED_SHARE:.0%}")
    return int(share < WANTED_SHARE)


if __name__ == "__main__":
    sys.exit(grouped() if sys.argv[1:] == ["grouped"] else main(*map(int, sys.argv[1:])))
