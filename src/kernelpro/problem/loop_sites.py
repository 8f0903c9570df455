"""The `for` statement that a running frame is about to enter, and that frame's variables."""

from __future__ import annotations

import ctypes
import dis
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from kernelpro.problem.executed_lines import instructions_of

NOT_A_STATEMENT = {"LIST_APPEND", "SET_ADD", "MAP_ADD", "YIELD_VALUE"}


@dataclass(frozen=True)
class Site:
    key: tuple[str, int]  # the function and the line
    stored: frozenset[str]  # the variables that its body assigns
    words: frozenset[str]  # every name and comparison in its body


def loop_site(frame: FrameType) -> Site | None:
    """None unless the frame's present instruction makes the iterator of a `for` statement."""
    later = [x for x in instructions_of(frame.f_code) if x.offset >= frame.f_lasti]
    if [x.opname for x in later[:2]] != ["GET_ITER", "FOR_ITER"]:
        return None
    body = [x for x in later[2:] if x.offset < later[1].argval]
    if not NOT_A_STATEMENT.isdisjoint(x.opname for x in body):
        return None
    stored = {name for x in body if "STORE_FAST" in x.opname or x.opname == "STORE_DEREF" for name in _stored_by(x)}
    words = {x for instruction in body for x in _names(instruction) if isinstance(x, str)}
    words |= {"is" for x in body if x.opname == "IS_OP"}
    return Site((frame.f_code.co_qualname, frame.f_lineno), frozenset(stored), frozenset(words))


def _names(instruction: dis.Instruction) -> tuple[Any, ...]:
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _stored_by(instruction: dis.Instruction) -> tuple[str, ...]:
    return _names(instruction)[: instruction.opname.count("STORE")]


def is_for_a_loop(frame: FrameType) -> bool:
    """Whether what the frame is calling goes straight to a `for`, or does so through `reversed`."""
    instructions = instructions_of(frame.f_code)
    before = [x.argval for x in instructions if x.offset < frame.f_lasti and x.opname == "LOAD_GLOBAL"]
    later = [x.opname for x in instructions if x.offset > frame.f_lasti][:2]
    is_wrapped = before[-2:] == ["<reversed>", "<range>"] and later == ["CALL", "GET_ITER"]
    return later[:1] == ["GET_ITER"] or is_wrapped


def set_variables(frame: FrameType, values: Mapping[str, Any]) -> None:
    variables = frame.f_locals
    for name, value in values.items():
        variables[name] = value
    if sys.version_info < (3, 13):  # from then on, f_locals writes through
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
