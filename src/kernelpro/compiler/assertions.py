"""Which assertions on indices cannot be fused into the kernels that use those indices."""

from __future__ import annotations

from kernelpro.compiler.index import ONE, Axis
from kernelpro.compiler.ir import Attend, Checked, Dot, Load, Tensor
from kernelpro.compiler.traversal import find, walk


def checked_apart(tensors: list[Tensor], stored: set[Tensor]) -> set[Tensor]:
    """Those that a slice would run for only some of the indices, and those that would land in a product's loop.

    Triton does not pipeline a loop that has an assertion in it.
    """
    checks = {tensor for tensor in tensors if isinstance(tensor.body, Checked)}
    whole, in_product = set(stored), set[Tensor]()
    for tensor in reversed(tensors) if checks else ():
        if tensor.body is None:
            continue
        has_product = any(isinstance(expr, Dot | Attend) for expr in walk(tensor.body))
        for load in find(Load, tensor.body):
            if tensor in whole and _reads_all(tensor, load):
                whole.add(load.tensor)
            if (has_product or tensor in in_product) and load.tensor not in stored:
                in_product.add(load.tensor)
    return (checks - whole) | (checks & in_product)


def _reads_all(reader: Tensor, load: Load) -> bool:
    if reader.body is load and reader.label in ("view", "reshape", "flatten", "unflatten"):
        return True
    spans = [(place.atom, size) for place, size in zip(load.index, load.tensor.shape, strict=True) if size is not ONE]
    is_plain = all(isinstance(axis, Axis) and axis.extent is size for axis, size in spans)
    return is_plain and len(dict(spans)) == len(spans) and not load.guards and reader.label not in ("tril", "triu")
