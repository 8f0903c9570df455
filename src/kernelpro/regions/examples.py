"""Valid values for a region's inputs, from what its ops do with them. None of the model's own values is needed."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import sympy
import torch
from torch.fx import Node

from kernelpro.regions import nodes
from kernelpro.regions.cut import Region
from kernelpro.regions.nodes import arguments_of, name_of, value_of
from kernelpro.regions.sizes import Sizes

PASS_VALUES_ON = {*nodes.VIEWS, *nodes.COPIES, "getitem", "cat", "constant_pad_nd", "where", "masked_fill", "clamp"}
GATHERS = {"gather", "index", "index_select", "embedding"}
LONGEST_PATH = 12
ARITHMETIC = {"add", "sub", "mul", "div", "floor_divide", "remainder"}
NEED_POSITIVE = {"sqrt", "rsqrt", "log", "log2", "log1p", "reciprocal"}
POSITIVE_ARGUMENTS = {"running_var", "rstd", "save_invstd", "total_weight"}
SCATTERS = {"index_copy", "index_copy_", "index_put", "index_put_", "scatter"}
FREE_INTEGERS = 5  # an integer that is no index is drawn from below this


def drawing(source: Node, region: Region, sizes: Sizes, text: Callable[[sympy.Expr], str]) -> str:
    """Python that makes a tensor for this input, with its dimensions in the same order in memory."""
    tensor, uses = value_of(source), list(_uses(source, set(region.body), ()))
    order = nodes.memory_order(source) or list(range(tensor.ndim))
    shape = [text(sizes.shape(source)[dim]) for dim in order]
    listed = f"[{', '.join(shape)}]"
    if tensor.dtype == torch.bool:
        made = f"(torch.rand({listed}) < 0.75)"
    elif not tensor.is_floating_point():
        made = _integers(shape, uses, sizes, text)
    elif any(_needs_positive(user, operand) for user, operand, _ in uses):
        made = f"(torch.rand({listed}) + 0.5)"
    elif terms := [x for user, operand, path in uses if (x := _summed_terms(user, operand, sizes)) and len(path) < 4]:
        made = f"(torch.randn({listed}) / ({text(terms[0])}) ** 0.5)"
    else:
        made = f"torch.randn({listed})"
    made += "" if tensor.dtype in (torch.bool, torch.int64, torch.float32) else f".to({tensor.dtype})"
    return made if order == sorted(order) else f"{made}.permute({[order.index(dim) for dim in sorted(order)]})"


Use = tuple[Node, Node, tuple[Node, ...]]  # an op, its operand, and the ops that made that of the input


def _uses(node: Node, body: set[Node], path: tuple[Node, ...]) -> Iterator[Use]:
    for user in (user for user in node.users if user in body and len(path) < LONGEST_PATH):
        if not nodes.is_item(user):
            yield user, node, path
        is_gathered = name_of(user) in GATHERS and user.args[0] is node
        is_offset = name_of(user) in ARITHMETIC and (
            len(nodes.operands_of(user)) == 1 or not value_of(node).is_floating_point()
        )
        if name_of(user) in PASS_VALUES_ON or is_gathered or is_offset:
            yield from _uses(user, body, (*path, user))


def _needs_positive(user: Node, operand: Node) -> bool:
    given = arguments_of(user)
    if name_of(user) == "pow":
        return isinstance(given["exponent"], float) and not given["exponent"].is_integer()
    is_divisor = name_of(user) == "div" and given["other"] is operand
    return is_divisor or name_of(user) in NEED_POSITIVE or any(given.get(x) is operand for x in POSITIVE_ARGUMENTS)


def _summed_terms(user: Node, operand: Node, sizes: Sizes) -> sympy.Expr | None:
    """For the second operand of a matmul, which is scaled so that the result has the size of the first."""
    given = arguments_of(user)
    if name_of(user) == "convolution" and given["weight"] is operand:
        return sympy.prod(sizes.shape(operand)[1:])
    return (
        sizes.shape(operand)[-2]
        if name_of(user) in nodes.MATMULS and operand in map(given.get, ("mat2", "batch2"))
        else None
    )


def _integers(shape: list[str], uses: list[Use], sizes: Sizes, text: Callable[[sympy.Expr], str]) -> str:
    bounds, is_scattered_by = [], False
    for user, operand, path in uses:
        if (bound := _indexed_size(user, operand, sizes)) is None:
            continue
        steps = [step for step in path if name_of(step) in ARITHMETIC]
        ranges = [nodes.base_of(x) for step in steps for x in nodes.operands_of(step)]
        if len(steps) == 1 and (added := [x for x in ranges if name_of(x) == "arange"]):
            bounds.append(text(bound - sizes.shape(added[0])[0] + 1))
        else:
            bounds.append(f"({text(bound + 1)}) // 2" if steps else text(bound))
        is_scattered_by |= name_of(user) in SCATTERS and not arguments_of(user).get("accumulate")
    bounds = list(dict.fromkeys(bounds)) or [str(FREE_INTEGERS)]
    least = bounds[0] if len(bounds) == 1 else f"min({', '.join(bounds)})"
    if is_scattered_by and shape:  # of two writes to one place, either may win
        return f"torch.rand([{', '.join([*shape[:-1], least])}]).argsort()[..., : {shape[-1]}].contiguous()"
    return f"torch.randint({least}, [{', '.join(shape)}])"


def _indexed_size(user: Node, operand: Node, sizes: Sizes) -> sympy.Expr | None:
    given = arguments_of(user)
    if given.get("index") is operand and "dim" in given:
        return sizes.shape(given["self"])[given["dim"]]
    if given.get("indices") is operand and "weight" in given:
        return sizes.shape(given["weight"])[0]
    if isinstance(given.get("indices"), list | tuple) and operand in given["indices"]:
        return sizes.shape(given["self"])[given["indices"].index(operand)]
    return sizes.shape(given["self"])[-1] if given.get("target") is operand else None
