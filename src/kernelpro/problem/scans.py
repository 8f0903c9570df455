"""A loop that carries tensors from one iteration to the next, as a scan.

Its body stays in the graph, between the ops `scan_begin` and `scan_end`. Each `scan_stack` after that gives the values
which one tensor of the body took.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernelpro.problem.graph import Op, Value
from kernelpro.problem.liveness import terms_in
from kernelpro.problem.loop_body import Body, changes_by_iteration, need
from kernelpro.problem.recorder import Recorder
from kernelpro.problem.scalars import holds, term_of, traced, value_of

# What a state may go through: its elements have to stay where they are, in one program's registers.
ELEMENTWISE = {
    "to",
    "_to_copy",
    "type_as",
    "clone",
    "contiguous",
    "alias",
    "where",
    "softplus",
    "rsub",
    "square",
    "copy_",
}
KEEPS_PLACES = {"unsqueeze", "squeeze", "expand", "expand_as"}
SUMS = {"sum", "mean"}
PRODUCTS = {"matmul", "bmm", "einsum"}  # of a matrix and a vector


def as_scan(recorder: Recorder, body: Body) -> tuple[dict[str, Any], list[Any]]:
    """Returns the variables after the loop, and the ops and branches that it has put back as its inside."""
    read = {value for op in body.ops for value in op.tensors()}
    states = {name: state for name, state in body.tensors.items() if state[1] in read}
    need(states and not body.tests and not changes_by_iteration(body.branches))
    need(all(isinstance(x, Tensor) for _, _, x in states.values()))
    firsts, owns = tuple(recorder.value(x) for x, _, _ in states.values()), tuple(x for _, x, _ in states.values())
    nexts = tuple(recorder.value(x) for _, _, x in states.values())
    need([(x.shape, x.dtype) for x in nexts] == [(x.shape, x.dtype) for x in owns])
    slots = _written_slots(body, set(owns))
    ops = [op for op in body.ops if not any(op is x for pair in slots for x in pair)]
    _require_elementwise(ops, set(owns))
    updated = {body.root(op.tensors()[0]) for op in ops if op.writes}
    outside = {body.root(x) for op in ops for x in op.tensors()}
    need(
        outside.isdisjoint(
            [
                *(x.arguments["self"] for x, _ in slots),
                *(x for x, own in zip(firsts, owns, strict=True) if own in updated),
            ]
        )
    )
    need(all(own not in updated or body.root(last) == own for own, last in zip(owns, nexts, strict=True)))
    appended = {id(x): recorder.value(x.appended) for x in body.lists if x.appended is not None}
    kept = (*appended.values(), *(copy.arguments["src"] for _, copy in slots))
    need(updated.isdisjoint(map(body.root, kept)))  # a list would hold the same tensor over and over

    made = partial(recorder.fresh, device=next(iter(states.values()))[0].device)
    finals, line = [made(x.shape, x.dtype) for x in owns], recorder.line()
    begin = Op("scan_begin", {"self": firsts, "trips": term_of(body.trips), "step": body.step}, owns, line=line)
    end = Op("scan_end", {"self": nexts, "kept": kept}, tuple(map(recorder.value, finals)), line=line)
    recorder.ops += (inside := [begin, *ops, end])

    def stack(value: Value, dim: int, is_reversed: bool = False) -> Tensor:
        result = made((*value.shape[:dim], value_of(term_of(body.trips)), *value.shape[dim:]), value.dtype)
        arguments = {"self": end.results[0], "number": kept.index(value), "dim": dim, "is_reversed": is_reversed}
        recorder.ops.append(Op("scan_stack", arguments, (recorder.value(result),), line=recorder.line()))
        return result

    def joined(value: Value, name: str, dim: int) -> Tensor:
        rank = len(value.shape) + (name == "stack")
        need(-rank <= dim < rank)
        return (
            stack(value, dim % rank)
            if name == "stack"
            else stack(value, dim % rank).flatten(dim % rank, dim % rank + 1)
        )

    for collected in (x for x in body.lists if id(x) in appended):
        collected.stacked = partial(joined, appended[id(collected)])
    for select, copy in slots:
        whole, dim = (
            recorder.tensors[select.arguments["self"]],
            select.arguments["dim"] % len(select.arguments["self"].shape),
        )
        is_reversed = body.counter != body.step and body.counter.op == "-"
        start = 0 if body.counter == body.step else _number(body.counter.operands[0])
        lowest = start - body.trips + 1 if is_reversed else start
        need(lowest >= 0)
        whole.narrow(dim, lowest, body.trips).copy_(stack(copy.arguments["src"], dim, is_reversed))
    for branch in body.branches:
        holds(branch.op, *branch.operands)
    results = {
        name: first.copy_(final) if own in updated else final
        for (name, (first, own, _)), final in zip(states.items(), finals, strict=True)
    }
    return results, [*inside, *body.branches]


def _number(term: Any) -> Any:
    return term if isinstance(term, int) else traced(term)


def _written_slots(body: Body, states: set[Value]) -> list[tuple[Op, Op]]:
    """Each `out[:, t] = y`, as its select and its copy. The body may write to nothing else that outlives it."""
    slots, makers = [], body.makers
    for op in (op for op in body.ops if op.writes):
        need(len(op.writes) == 1 and op.tensors()[0].id == op.writes[0])
        if (root := body.root(op.tensors()[0])) in makers or root in states:
            continue
        select = makers.get(op.tensors()[0])
        need(op.name == "copy_" and select and select.name == "select" and select.arguments["self"] == root)
        assert select
        need(select.arguments["index"] == body.counter and op.arguments["src"].shape == select.results[0].shape)
        slots.append((select, op))
    need(len({select.arguments["self"] for select, _ in slots}) == len(slots))
    return slots


def _require_elementwise(ops: list[Op], states: set[Value]) -> None:
    reached, changing = set(states), set(states)
    for op in ops:
        numbers = [term for term in terms_in(op.arguments) if changes_by_iteration(term)]
        need(all(type(term.value) is int and term.op in ("counter", "+", "-", "*") for term in numbers))
        need(op.overload and torch.Tag.nondeterministic_seeded not in op.overload.tags)
        is_pointwise = torch.Tag.pointwise in op.overload.tags or op.name in ELEMENTWISE | KEEPS_PLACES
        if op.name in ("select", "slice", "view", "reshape"):  # that only adds or drops sizes of 1
            before, after = ([size for size in x.shape if size > 1] for x in (op.tensors()[0], op.results[0]))
            is_pointwise = before == after
        if op.name in SUMS:
            need(len(op.arguments.get("dim") or ()) == 1)
        elif op.name in PRODUCTS:
            need(changing.issuperset(op.tensors()) and op.results[0].numel <= max(x.numel for x in states))
        else:
            need(is_pointwise or (op.shares is not None and reached.isdisjoint(op.tensors())))
        reached.update(() if reached.isdisjoint(op.tensors()) else op.results)
        changing.update(op.results if numbers or not changing.isdisjoint(op.tensors()) else ())
