"""How many instructions a program issues, counted from its Triton IR."""

from __future__ import annotations

import math
import re

from kernelpro.profilers.estimate.footprint import Footprint
from kernelpro.profilers.estimate.sample_points import places
from kernelpro.profilers.readers import ttir

# Instructions for each element, where that is not 1. The special-function unit's slow rate is counted in.
_WEIGHTS: dict[str, float] = {
    **dict.fromkeys(("constant", "splat", "broadcast", "expand_dims", "reshape", "trans", "bitcast", "yield"), 0),
    **dict.fromkeys(("join", "split", "make_range", "return", "dot", "load", "store", "negf", "absf", "trunci"), 0),
    **dict.fromkeys(("descriptor_load", "descriptor_store", "for", "if", "assume"), 0),
    **dict.fromkeys(("addf", "mulf", "subf"), 0.75),  # many pairs become one FMA
    **dict.fromkeys(("exp", "exp2", "log2", "sqrt", "rsqrt", "divf", "fptosi", "fp_to_fp"), 5),
    **dict.fromkeys(("divsi", "divui", "remsi", "remui"), 4),  # by a constant
    **dict.fromkeys(("precise_divf", "precise_sqrt"), 12),
    **dict.fromkeys(("log", "erf", "sin", "cos", "extern_elementwise", "histogram"), 22),
    **dict.fromkeys(("scan", "gather"), 6),
    **dict.fromkeys(("mulhiui", "addptr", "sitofp", "uitofp"), 2),
}
_ROUNDED_ARITHMETIC = re.compile(r"__nv_f(add|sub|mul)_r[nzdu]")  # one instruction each, unlike the rest of libdevice
_DIVISION = 22  # by a number that is not known when compiling
_PROLOGUE = 12  # of every thread
_EXCHANGE = 25  # for every thread, to reduce across warps through shared memory


def warp_instructions(work: Footprint, threads: int, fp64_cost: float) -> float:
    """For one program. What a loop does not change is counted once, and a vector shares its address arithmetic."""
    vectors = [access.request.vector for access in work.accesses if access.request and access.tile.shape]
    vector = sum(vectors) / len(vectors) if vectors else 4
    repeats: dict[ttir.TtirValue, float] = {}
    constants: set[ttir.TtirValue] = set()
    data: set[ttir.TtirValue] = set()  # as against addresses and masks
    total = float(_PROLOGUE * threads)
    for place in places(work.function.body):
        op, kind = place.op, place.op.name.partition(".")[2]
        for region in op.regions if op.name.startswith("scf.") else ():
            repeats.update(dict.fromkeys(region.arguments, work.executions[region.ops[0]] if region.ops else 0))
        is_data = "load" in kind or bool(data.intersection(op.operands)) or any(v.type.is_float for v in op.results)
        changes = max((repeats.get(operand, 1) for operand in op.operands), default=1)
        count = work.executions[op] if "load" in kind else min(changes, work.executions[op])
        repeats.update(dict.fromkeys(op.results, count))
        data.update(op.results if is_data else ())
        constants.update(op.results if kind == "constant" else ())
        if not op.results:
            continue
        result = op.results[0].type
        weight = 1 if _ROUNDED_ARITHMETIC.search(op.text) else _WEIGHTS.get(kind, 1)
        if kind[:3] in ("div", "rem") and not result.is_float and op.operands[1] not in constants:
            weight = _DIVISION
        if result.element_bytes == 8 and not result.pointer:
            weight *= fp64_cost if result.is_float else 2
        if kind == "reduce":
            total += count * _reduction(op, threads)
        else:
            total += count * weight * max(threads, result.elements / (1 if is_data else vector))
    for access in work.accesses:
        if access.request:
            total += access.executions * max(threads, access.tile.elements / access.request.vector)
    return total / 32


def threads_across(reduce: ttir.TtirOp, threads: int) -> float:
    """How many threads hold parts of one row that is being reduced."""
    tile, axis = reduce.operands[0].type, int(reduce.attribute("axis") or 0)
    length = tile.shape[axis]
    vector = min(4, max(1, tile.elements // threads))
    is_last = math.prod(tile.shape[axis + 1 :]) == 1
    return max(1, min(threads, length / vector) if is_last else min(length, threads * vector * length / tile.elements))


def _reduction(op: ttir.TtirOp, threads: int) -> float:
    combine = max(1, len(op.regions[0].ops) - 1)
    across = threads_across(op, threads)
    rows = max(1, op.results[0].type.elements * across / threads)
    shuffles = math.log2(min(32, across)) * (combine + 2 * len(op.operands))
    exchange = _EXCHANGE if across > 32 else 0
    return op.operands[0].type.elements * combine + threads * (rows * shuffles + exchange)
