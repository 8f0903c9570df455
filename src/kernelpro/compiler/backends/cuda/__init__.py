"""The built-in coder for `--backend cuda` and `--backend cute`: the same IR, written as CUDA C++."""

from kernelpro.compiler.backends.cuda.coder import CudaCompiler
from kernelpro.compiler.backends.cuda.device_code import gemm_source, launcher_source

__all__ = ["CudaCompiler", "gemm_source", "launcher_source"]
