"""Put a scan whose state is a matrix on the tensor cores, if it is linear and has one decay for the whole matrix.

Linear attention, retention and Mamba-2 are such scans. A decay for each channel would have to be divided out of the
keys, which overflows once it is small, so those scans stay step by step.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from operator import mul

import torch

from kernelpro.compiler.ir.chains import block_for
from kernelpro.compiler.ir.expr import Alias, Apply, Expr, Reduce, constant, position, substitute
from kernelpro.compiler.ir.formula import Number
from kernelpro.compiler.ir.index import ONE, Axis
from kernelpro.compiler.ir.kernel import Kernel, TileAxis
from kernelpro.compiler.ir.program import Program
from kernelpro.compiler.ir.recurrences import ChunkedRecurrence, Recurrence, State
from kernelpro.compiler.ir.traversal import find, rewrite

NARROWEST = 16  # channels
WIDEST_BYTES = 256  # of a key; 128 channels of float32 spill 1,500 bytes, and step by step is then faster


def in_chunks_of_steps(kernel: Kernel, program: Program) -> Kernel | None:
    scan, old_col = kernel.recurrence, kernel.col
    assert isinstance(scan, Recurrence) and old_col
    operand_type = torch.bfloat16 if scan.dtype == torch.bfloat16 else torch.float32
    if len(scan.states) != 1 or len(kernel.across) != 1 or scan.states[0].dtype != torch.float32:
        return None
    if not (
        NARROWEST <= old_col.extent.hint <= WIDEST_BYTES // operand_type.itemsize
        and scan.width.hint >= NARROWEST
        and program.features.triton_mma
    ):
        return None
    row, col = TileAxis("row", old_col.extent), TileAxis("col", scan.width)
    batch = Axis("head", kernel.row.extent // scan.width)
    places = {kernel.row: position(batch) * scan.width + col.poly, old_col: row.poly}
    (read,) = kernel.across
    if not isinstance(read, Reduce) or read.kind != "sum" or read.guards:
        return None
    state, first, following, summed = (substitute(x, places) for x in (*scan.states, *scan.exprs, read.body))
    total = _plain(following)
    if not isinstance(total, Apply) or total.name != "add" or not isinstance(state, State):
        return None
    added, kept = sorted(map(_factors, total.arguments), key=lambda factors: state in factors)
    queries = _factors(summed)
    if state not in kept or total not in queries:
        return None
    kept.remove(state)
    queries.remove(total)
    keys, values = [x for x in added if row in x.axes], [x for x in added if row not in x.axes]
    decay, key, value, query = map(_product, (kept, keys, values, queries))
    is_factored = decay.axes.isdisjoint([row, col]) and col not in key.axes | query.axes
    is_factored &= all({scan.step, axis} <= x.axes for x, axis in ((key, row), (value, col), (query, row)))
    if not is_factored or find(State, decay, key, value, query):
        return None
    output = State("read", 1, torch.float32, (scan.step.poly, position(batch), col.poly))
    stores = tuple(replace(x, value=rewrite(x.value, lambda y: y, {read: output})) for x in kernel.stores)
    stores = tuple(store.substitute(places) for store in stores)
    if any(row in x.axes or state in find(State, x.value) for x in stores if scan.step in x.axes):
        return None
    program.sizes.require(row.extent, "<=", block_for(row.extent.hint))
    precision = "tf32x3" if program.features.tf32x3 else "ieee"
    chunked = ChunkedRecurrence(scan.step, state, output, first, decay, key, value, query, operand_type, precision)
    return Kernel(row, col, stores, batch=(batch,) * (batch.extent is not ONE), recurrence=chunked)


def _plain(expr: Expr) -> Expr:
    return _plain(expr.value) if isinstance(expr, Alias) else expr


def _factors(expr: Expr) -> list[Expr]:
    if isinstance(product := _plain(expr), Apply) and product.name == "mul":
        return [factor for argument in product.arguments for factor in _factors(argument)]
    if isinstance(product, Apply) and product.name == "div":
        return [*_factors(product.arguments[0]), (1 / Number(product.arguments[1])).expr]
    return [product]


def _product(factors: list[Expr]) -> Expr:
    return reduce(mul, map(Number, factors)).expr if factors else constant(1, torch.float32)
