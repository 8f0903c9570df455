"""Which assertions on indices cannot be fused into the kernels that use those indices."""

from __future__ import annotations

from kernelpro.compiler.ir.expr import Checked, Load, Tensor
from kernelpro.compiler.ir.index import ONE, Axis
from kernelpro.compiler.ir.traversal import find


def checked_apart(tensors: list[Tensor], stored: set[Tensor]) -> set[Tensor]:
    """Those that a slice, say, would run for only some of the indices. PyTorch checks them all."""
    checks, whole = {tensor for tensor in tensors if isinstance(tensor.body, Checked)}, set(stored)
    for tensor in reversed(tensors) if checks else ():
        if tensor in whole and tensor.body is not None:
            whole.update(load.tensor for load in find(Load, tensor.body) if _reads_all(tensor, load))
    return checks - whole


def _reads_all(reader: Tensor, load: Load) -> bool:
    if reader.body is load and reader.op in ("view", "reshape", "flatten", "unflatten"):
        return True
    spans = [(place.atom, size) for place, size in zip(load.index, load.tensor.shape, strict=True) if size is not ONE]
    is_plain = all(isinstance(axis, Axis) and axis.extent is size for axis, size in spans)
    return is_plain and len(dict(spans)) == len(spans) and not load.guards and reader.op not in ("tril", "triu")
