"""Keep the GPU's compiler from contracting `x * scale - max` into a fused multiply-add.

The maximum was taken of rounded products, so the largest unrounded one differs from it by up to half a unit in the last
place. Its exponential is then 3% off for scores of 1e6, and infinite from 2**31 on.
"""

from __future__ import annotations

import torch

from kernelpro.compiler.ir.expr import Alias, Apply, Expr
from kernelpro.compiler.ir.traversal import rewrite
from kernelpro.compiler.loops.ir import Block, Carried, Final, TileLoad, TileReduce


def round_before_subtracting(program: Block) -> Block:
    def rule(expr: Expr) -> Expr:
        match expr:
            case Apply("sub", (value, peak), torch.float32) if _is_product(value) and _may_be_maximum(peak):
                return Apply("exact_sub", expr.arguments, expr.dtype)
        return expr

    changed = rewrite(program, rule)
    assert isinstance(changed, Block)
    return changed


def _is_product(value: Expr) -> bool:
    """Also behind a mask, which LLVM drops if it can tell that it holds."""
    match value:
        case Alias(value=inner) | Apply("neg", (inner,)):
            return _is_product(inner)
        case Apply("where", (_, yes, no)):
            return _is_product(yes) or _is_product(no)
    return isinstance(value, Apply) and value.name == "mul"


def _may_be_maximum(value: Expr) -> bool:
    """One that this kernel works out, or whatever an earlier kernel has stored for a whole row."""
    match value:
        case TileLoad(address):
            tensor = address.tensor
            return not (tensor.text or tensor.call) and (tensor.body is None or tensor.body.has_loop)
        case Carried(variable) | Final(variable=variable):
            return "max" in variable.name
        case TileReduce(kind):
            return "max" in kind
        case Alias(value=inner) | Apply("cast", (inner,)):
            return _may_be_maximum(inner)
        case Apply("fmax" | "maximum"):
            return True
        case Apply("where", (_, yes, no)):
            return _may_be_maximum(yes) or _may_be_maximum(no)
    return False
