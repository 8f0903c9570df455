"""What `random` means for an input, as a Python expression. Each benchmark's evaluator has its own rules."""

from __future__ import annotations

import re
from collections.abc import Sequence

from kernelpro.definitions.reading import Benchmark
from kernelpro.definitions.schema import TensorSpec

# SOL-ExecBench goes by the input's name. The first pattern that matches counts.
BY_NAME = {
    r".*norm\d*_weight": "torch.ones({shape})",
    r".*norm\d*_bias": "torch.zeros({shape})",
    r"(x|text|aspect_ratio|drop|attention)_mask": "torch.randint(0, 2, {shape})",
    r"cos|cos_cached|rope_cos": "torch.randn({shape}).cos()",
    r"sin|sin_cached|rope_sin": "torch.randn({shape}).sin()",
    r"(.*_)?(rstd|std|var|variance)\d*": "(torch.randn({shape}).abs() + 0.1)",
    r"A": "torch.empty({shape}).uniform_(-1.0, -0.001)",
    r"A_log": "torch.empty({shape}).uniform_(-5.0, -1.0)",
    r"A_cumsum": "torch.empty({shape}).uniform_(-0.1, 0.0).cumsum(-1)",
    r"g": "torch.empty({shape}).uniform_(-5.0, 0.0)",
    r"(attn|attention|routing)_weights": "torch.randn({shape}).softmax(-1)",
}
WEIGHT_MATRIX = r"(weight|.*_(weights?|projs?|weight_matrix))\d*"
BINARY = ("binary", "{0, 1}", "0 or 1", "1.0 for valid", "0.0 for masked")


def as_tuple(sizes: Sequence[str]) -> str:
    return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"


def random_input(benchmark: Benchmark, name: str, sizes: Sequence[str]) -> str:
    """`sizes` is the input's shape in the op file's variables."""
    spec, shape = benchmark.definition.inputs[name], as_tuple(sizes)
    dtype = f"torch.{spec.dtype}"
    if spec.dtype == "bool":
        return f"torch.randint(0, 2, {shape}, dtype={dtype})"
    if spec.is_integer:
        bound = 128 if spec.dtype == "int8" else 1024
        return f"torch.randint(int(-{bound}.0), int({bound}.0), {shape}, dtype={dtype})"  # a float is not resized
    if spec.is_packed:
        return f"example_fp4({shape})"
    if spec.dtype.startswith("float8"):
        return f"torch.randn({shape}).clamp(-2.0, 2.0).to({dtype})"
    if benchmark.definition.op_type == "sampling" and name == "probs":
        return f"torch.randn({shape}).softmax(-1).to({dtype})"
    if benchmark.format == "SOL-ExecBench" and (values := _by_name(name, spec, sizes)):
        return f"{values}.to({dtype})"
    return f"torch.randn({shape}, dtype={dtype})"


def _by_name(name: str, spec: TensorSpec, sizes: Sequence[str]) -> str | None:
    shape, words = as_tuple(sizes), (spec.description or "").lower()
    is_causal = name in ("attention_mask", "causal_mask") or ("attention mask" in words and "causal" in words)
    if is_causal and len(sizes) > 1 and sizes[-1] == sizes[-2]:
        return f"torch.full({shape}, torch.finfo(torch.{spec.dtype}).min, dtype=torch.{spec.dtype}).triu(1)"
    if name.endswith("_mask") and any(phrase in words for phrase in BINARY):
        return f"torch.randint(0, 2, {shape})"
    if values := next((values for pattern, values in BY_NAME.items() if re.fullmatch(pattern, name)), None):
        return values.format(shape=shape)
    if "softmax" in words and "output" in words:
        return f"torch.randn({shape}).softmax(-1)"
    if len(sizes) > 1 and re.fullmatch(WEIGHT_MATRIX, name):
        return f"(torch.randn({shape}) / {sizes[-1]} ** 0.5)"
    return None
