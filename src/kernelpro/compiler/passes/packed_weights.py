"""Prepare a matmul's packed integer operands for being unpacked in its loop."""

from __future__ import annotations

from dataclasses import replace

import torch

from kernelpro.compiler.ir.expr import Apply, Dot, Expr, Load, Tensor, cast
from kernelpro.compiler.ir.index import Atom, Div, Mod, Poly, named, product, total
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.program import Program, live_tensors
from kernelpro.compiler.ir.runs import coefficients
from kernelpro.compiler.ir.sizes import Sizes
from kernelpro.compiler.ir.traversal import find, rewrite, tensors_read

MOST_PER_WORD = 16


def round_dequantised(program: Program) -> None:
    """Round each 16-bit op between integer weights and their matmul, as PyTorch does. It can then be done in pairs."""
    tensors = live_tensors(program)
    pointwise = {x: tensors_read(x.body) for x in tensors if x.body is not None and not x.body.has_loop}
    from_integers: set[Tensor] = set()
    for tensor in tensors:
        sources = [x for x in pointwise.get(tensor, ()) if x.numel.hint == tensor.numel.hint]
        if any(x in from_integers or not (x.dtype.is_floating_point or x.dtype == torch.bool) for x in sources):
            from_integers.add(tensor)
    operands = {x for tensor in tensors if isinstance(tensor.body, Dot) for x in tensors_read(tensor.body)}
    for tensor in (x for x in reversed(tensors) if x in operands and x in from_integers):
        operands.update(pointwise[tensor] if tensor not in program.stored else ())
        is_arithmetic = isinstance(tensor.body, Apply) and tensor.body.name in ("add", "sub", "mul")
        if tensor.body and is_arithmetic and tensor.dtype in (torch.float16, torch.bfloat16):
            tensor.body = cast(tensor.body, tensor.dtype) if tensor not in program.stored else tensor.body


def with_whole_words(kernel: Kernel, sizes: Sizes) -> Kernel:
    """If a row of the example holds whole words, every call's must. `(row * K + k) // 8` is then contiguous in k."""
    packed = [load for load in find(Load, *kernel.dots, *kernel.across) if not load.dtype.is_floating_point]
    divisions = {x for load in packed for place in load.index for x in place.atoms if isinstance(x, Div)}
    rows: dict[Poly, Poly] = {}
    for division in sorted(divisions, key=lambda atom: atom.age):
        if division.bottom.is_constant and MOST_PER_WORD % division.bottom.hint == 0:
            terms = (Poly((term,)) for term in division.top.terms)
            rows |= {x: words for x in terms if (words := _in_words(x, division.bottom, sizes))}

    def divided(index: Poly) -> Poly:
        changed: dict[Atom, Poly] = {}
        for atom in (x for monomial, _ in index.terms for x in monomial if isinstance(x, Div | Mod) and x.axes):
            top = total(rows.get(term := Poly((pair,)), term) for pair in divided(atom.top).terms)
            changed[atom] = top // atom.bottom if isinstance(atom, Div) else top % atom.bottom
        return index.substitute(changed)

    def rule(expr: Expr) -> Expr:
        return expr.rebuild(expr.operands(), tuple(map(divided, expr.indices())))

    stores = (replace(store, value=rewrite(store.value, rule)) for store in kernel.stores)
    return replace(kernel, stores=tuple(stores)) if rows else kernel


def _in_words(term: Poly, length: Poly, sizes: Sizes) -> Poly | None:
    """`term` as a multiple of `length`, if its coefficient is one in the example."""
    (size,) = coefficients(term)
    if not term.axes or size.is_constant or size.hint % length.hint or term.terms[0][1] < 0:
        return None
    words = named(size // length)
    sizes.conditions[words * length, "==", size] = None
    return product(atom.poly for atom in term.terms[0][0] if atom.axes) * words * length
