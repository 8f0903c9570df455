"""What the dimensions of an op's tensors mean. It only gives the sizes in a kernel file their names."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from kernelpro.compiler.ir.expr import Tensor
from kernelpro.compiler.ir.program import Program

# By rank. The others' dimensions have no meaning of their own.
IMAGES = {2: "batch channels", 3: "batch channels length", 4: "batch channels height width"}
IMAGES[5] = "batch channels depth height width"
FILTERS = {3: "channels channels kernel_size", 4: "channels channels kernel_h kernel_w"}
FILTERS[5] = "channels channels kernel_d kernel_h kernel_w"
TOKENS = {1: "features", 2: "batch features", 3: "batch seq_len features", 4: "batch height width features"}
QUERIES = {3: "batch seq_len head_dim", 4: "batch heads seq_len head_dim"}
KEYS = {3: "batch kv_len head_dim", 4: "batch kv_heads kv_len head_dim"}

# For the ops whose names match: the meanings for each tensor argument in turn, and those for the result.
MEANINGS: dict[str, tuple[Sequence[dict[int, str]], dict[int, str]]] = {
    r"conv": ([IMAGES, FILTERS], IMAGES),
    r"pool|batch_norm|group_norm|instance_norm|upsample|pixel_": ([IMAGES], IMAGES),
    r"^linear$|layer_norm|rms_norm": ([TOKENS], TOKENS),
    r"^embedding$": ([{2: "vocab_size features"}], TOKENS),
    r"scaled_dot_product": ([QUERIES, KEYS, KEYS], QUERIES),
    r"^(matmul|mm|bmm)$": ([{2: "M K", 3: "batch M K"}, {2: "K N", 3: "batch K N"}], {}),
    r"cross_entropy|nll_loss": ([{2: "batch classes"}], {}),
}


def note_meanings(program: Program, op: str, arguments: dict[str, Any], results: list[Tensor]) -> None:
    tensors = [argument for argument in arguments.values() if isinstance(argument, Tensor)]
    for pattern, (given, made) in MEANINGS.items():
        if re.search(pattern, op):
            for tensor, meanings in (*zip(tensors, given, strict=False), (results[0], made)):
                _note(program, tensor, meanings)


def _note(program: Program, tensor: Tensor, meanings: dict[int, str]) -> None:
    for size, meaning in zip(tensor.shape, meanings.get(len(tensor.shape), "").split(), strict=False):
        program.meanings.setdefault(size, meaning)
