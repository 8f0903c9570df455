"""What a captured graph takes for granted about its tensors, beyond their types and sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kernelpro.problem.executed_lines import Execution
from kernelpro.problem.graph import Op, Uncapturable, Value
from kernelpro.problem.recorder import RETURN_THEIR_INPUT, Recorder
from kernelpro.problem.scalars import Term

VIEW_OR_COPY = {"contiguous", "reshape", "reshape_as", "flatten", "ravel"}  # which one, the strides decide
READ_STRIDES = {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter"}
NEED_STRIDES = {"view", "view_as"}  # PyTorch raises for some layouts, and kernels take any


def clauses_and_branches(
    recorder: Recorder, execution: Execution, externals: Mapping[str, Value], result: Any, device: torch.device
) -> tuple[list[str], list[Term]]:
    """Python that must be true of the inputs and weights, and comparisons that must hold of sizes and scalars."""
    texts = {value: text for text, value in externals.items()}
    clauses, branches = [], []
    reads_layout = any(op.name in READ_STRIDES for op in recorder.ops)
    reads_layout |= any(op.name in NEED_STRIDES for op in recorder.ops) and execution.catches_errors()
    for question, value, answer in recorder.asked:
        if value in texts:
            clauses.append(f"{'' if answer else 'not '}{texts[value]}.{question}")
        reads_layout |= value not in texts and question.startswith("is_contiguous")
    if externals and (execution.asks_for_device() or any(question == "is_cpu" for question, _, _ in recorder.asked)):
        if device.type == "cpu":
            raise Uncapturable("the forward may take another path on a GPU, so it can be captured only on one")
        clauses.append(f"not {next(iter(externals))}.is_cpu")
    if len(externals) > 1 and execution.compares_identities():
        clauses.append(f"len({{{', '.join(f'id({text})' for text in externals)}}}) == {len(externals)}")
    for op in _where_aliasing_shows(recorder, {value.id for value in texts}, result):
        if op.name in VIEW_OR_COPY:
            reads_layout = True
        else:
            settings = [x for x in (op.arguments["p"], op.arguments["train"]) if isinstance(x, Term)]
            branches += [Term("!=", (x, 0), True) for x in settings]
    for text, value in externals.items() if reads_layout else ():
        if torch.empty_strided(value.shape, value.strides, device="meta").is_contiguous():
            clauses += [f"{text}.is_contiguous()"] if len(value.shape) else []
        else:
            clauses.append(f"{text}.stride() == {value.strides} and {text}.shape == {value.shape}")
    if reads_layout and any(op.name in VIEW_OR_COPY and op.shares is None for op in recorder.ops):
        dims = [Term("dim", (x.id, dim), size) for x in texts for dim, size in enumerate(x.shape) if size > 1]
        branches += [Term(">", (dim, 1), True) for dim in dims]  # at a size of 1, what was a copy may be a view
    return list(dict.fromkeys(clauses)), branches


def _where_aliasing_shows(recorder: Recorder, externals: set[int], result: Any) -> Iterator[Op]:
    """The ops that return their input's memory in some calls only, where a later write or the caller would notice."""
    ops = recorder.ops
    roots: dict[int, int] = {}
    last_write: dict[int, int] = {}
    for number, op in enumerate(ops):
        if op.shares is not None:
            roots |= {value.id: roots.get(op.shares, op.shares) for value in op.results}
        last_write |= {roots.get(x, x): number for x in op.writes}
    returned = {roots.get(x.id, x.id) for x in tree_leaves(result) if isinstance(x, Value)}
    for number, op in (*enumerate(ops), *recorder.skipped):
        if op.name in VIEW_OR_COPY | RETURN_THEIR_INPUT:
            source, made = (roots.get(x.id, x.id) for x in (op.tensors()[0], op.results[0]))
            is_written = max(last_write.get(source, -1), last_write.get(made, -1)) >= number
            if is_written or (op.name in VIEW_OR_COPY and source in externals and made in returned):
                yield op
