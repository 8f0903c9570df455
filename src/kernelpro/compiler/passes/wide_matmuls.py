"""Prepare a matmul whose wide result is only reduced, such as logits, to be worked through in chunks of rows.

No tensor of that size may then pass from the forward to the backward pass. Under a scalar loss, the gradients are
linear in one number, so the forward works them out and the backward pass scales them. Otherwise the matmul is done
again. `chunks.py` makes the loop.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

import torch

from kernelpro.compiler.ir.chains import Chain
from kernelpro.compiler.ir.expr import Dot, Expr, Load, Reduce, Tensor, cast, constant
from kernelpro.compiler.ir.formula import Number
from kernelpro.compiler.ir.index import ONE, ZERO
from kernelpro.compiler.ir.program import Program, live_tensors, returned, sources
from kernelpro.compiler.ir.traversal import rewrite

LEAST_WIDTH = 4  # times the length of the matmul's sum


def prepare_chunks(program: Program, least_elements: int) -> None:
    tensors = live_tensors(program)
    if not least_elements or any(x.replaces for x in tensors):
        return
    forward = _ancestors(tensors, program.outputs.values())
    matmuls = [x for x in tensors if x in forward and _is_wide(x, least_elements)]
    if not matmuls:
        return
    like = max(matmuls, key=lambda x: x.numel.hint)
    matmuls, width = [x for x in matmuls if x.numel is like.numel], like.shape[-1]
    later = _descendants(tensors, [*matmuls, *program.cotangents.values()])
    wide = {x for x in later if x.numel is like.numel and x.shape.count(width) == 1}
    needed = (*returned(program), *(y for x in tensors if x.call and not x.is_view for y in sources(x)))
    readers = [x for x in tensors if x not in wide and not wide.isdisjoint(sources(x))]
    is_reduced = all(not x.is_view and not isinstance(x.body, Dot | Chain) for x in readers if x in forward)
    if not wide.isdisjoint(needed) or not is_reduced:
        return
    results = {
        x for x in program.contractions if x in wide and x in forward and not set(sources(x)).isdisjoint(matmuls)
    }
    program.stored |= results | {x for x in readers if x in forward and x.body and not x.body.has_loop}
    program.wide = dict.fromkeys(wide, width)
    scalar = next((x for x in program.cotangents.values() if x.numel is ONE and len(program.cotangents) == 1), None)
    # In fp16, gradients underflow until the loss's scale is in them.
    if scalar and all(x.dtype != torch.float16 for x in wide) and _move_to_forward(program, tensors, scalar):
        return
    copies = _copies(program, [x for x in tensors if x in wide and x in forward], lambda x: x, rounded=results)
    for tensor in (x for x in tensors if x not in forward and x.body is not None):
        assert tensor.body is not None
        tensor.body = rewrite(tensor.body, lambda x: _loading(x, copies))
    program.stored -= {copies[x] for x in results}
    program.stored |= {x for x in readers if width in x.shape and isinstance(x.body, Dot | Reduce)}  # sums over rows


def _is_wide(tensor: Tensor, least_elements: int) -> bool:
    dot = tensor.body
    if not isinstance(dot, Dot) or dot.taps or tensor.numel.hint < least_elements:
        return False
    is_linear = dot.right.axes == {dot.inner, tensor.axes[-1]} and tensor.axes[-1] not in dot.left.axes
    return is_linear and tensor.shape[-1].hint >= LEAST_WIDTH * dot.inner.extent.hint


def _ancestors(tensors: list[Tensor], roots: Iterable[Tensor]) -> set[Tensor]:
    found = set(roots)
    for tensor in reversed(tensors):
        found.update(sources(tensor) if tensor in found else ())
    return found


def _descendants(tensors: list[Tensor], roots: Iterable[Tensor]) -> set[Tensor]:
    found = set(roots)
    for tensor in tensors:
        found.update([] if found.isdisjoint(sources(tensor)) else [tensor])
    return found


def _move_to_forward(program: Program, tensors: list[Tensor], cotangent: Tensor) -> bool:
    wide = program.wide.keys()
    linear, needed = _descendants(tensors, [cotangent]) - {cotangent}, _ancestors(tensors, wide)
    last = [x for x in tensors if x in linear and x not in needed and not wide.isdisjoint(sources(x))]
    behind_last = _ancestors(tensors, last)
    moved = [x for x in tensors if x in linear and x in behind_last]
    # Were the loss itself needed, as under a root, no chunk's gradient could be had before the last chunk.
    rows = next(iter(wide)).numel.hint // next(iter(program.wide.values())).hint
    totals = [x for x in _descendants(tensors, wide - linear) if x.numel.hint < rows]
    if any(x.body is None for x in moved) or not _ancestors(tensors, moved).isdisjoint(totals):
        return False

    def at_one(expr: Expr) -> Expr:
        return constant(1, expr.dtype) if isinstance(expr, Load) and expr.tensor is cotangent else expr

    copies = _copies(program, moved, at_one)
    for tensor in last:
        early = copies[tensor]
        tensor.body = (Number(early[tensor.index]) * cotangent[(ZERO,) * len(cotangent.shape)]).expr
        early.name = f"unscaled_{tensor.name}"
        program.stored.add(early)
        program.early.add(early)
    return True


def _loading(expr: Expr, copies: dict[Tensor, Tensor]) -> Expr:
    is_copied = isinstance(expr, Load) and expr.tensor in copies
    return Load(copies[expr.tensor], expr.index, expr.guards) if isinstance(expr, Load) and is_copied else expr


def _copies(
    program: Program, tensors: list[Tensor], rule: Callable[[Expr], Expr], rounded: Collection[Tensor] = ()
) -> dict[Tensor, Tensor]:
    """The same definitions again, made from each other. Those in `rounded` have the bits that storing would leave."""
    copies: dict[Tensor, Tensor] = {}
    for tensor in tensors:
        assert tensor.body is not None
        body = rewrite(tensor.body, lambda x: rule(_loading(x, copies)))
        copy = copies[tensor] = replace(tensor, body=cast(body, tensor.dtype) if tensor in rounded else body, call=None)
        program.tensors.insert(program.tensors.index(tensor), copy)
        for marked in (x for x in (program.stored, program.packed) if tensor in x):
            marked.add(copy)
        program.wide |= {copy: program.wide[tensor]} if tensor in program.wide else {}
    return copies
