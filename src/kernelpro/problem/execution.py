"""Which lines of the user's Python a forward runs, and which globals and closure variables those lines use."""

from __future__ import annotations

import dis
import gc
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

from kernelpro.problem.matching import is_library

# What is done with a variable, in order: ("attribute", name), ("item", key) or ("call", *arguments). It ends where the
# value goes on to anything else, which may then use all of it.
Use = tuple[tuple[Any, ...], ...]
CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
IGNORED = ("PRECALL", "PUSH_NULL", "EXTENDED_ARG", "NOP")
# Shape propagation, imports and SymPy run other packages' code, and only the first time that they meet something.
NOT_THE_FORWARD = ("__torch_dispatch__", "_find_and_load", "node")


def is_users(module_name: Any) -> bool:
    """Whether code of this module counts as part of the op. That of an installed model library does."""
    return not is_library(module_name) and not str(module_name).startswith("kernelpro.problem.")


@lru_cache(maxsize=1024)
def is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def _key(code: CodeType) -> tuple[Any, ...]:
    """The same for the copy of a function's code that capture runs in its place."""
    return code.co_filename, code.co_firstlineno, code.co_name, code.co_code


class Execution:
    def __init__(self, on_first_call: Callable[[FrameType], None]) -> None:
        self.on_first_call = on_first_call
        self.codes: dict[tuple[Any, ...], CodeType] = {}
        self.lines: dict[tuple[Any, ...], set[int]] = defaultdict(set)
        self.raised: list[BaseException] = []
        self.autocasts: dict[Any, bool] = {}  # for each that the forward entered: whether it acts otherwise on a GPU

    @contextmanager
    def followed(self) -> Iterator[None]:
        users: dict[Any, bool] = {}
        autocast = {torch.autocast.__init__.__code__, torch.autocast.__enter__.__code__}

        aside: list[FrameType] = []

        def until_return(frame: FrameType, event: str, argument: Any) -> Any:
            if event == "return":
                aside.clear()
            return until_return

        def on_call(frame: FrameType, event: str, argument: Any) -> Any:
            if aside:
                return None
            if (name := frame.f_globals.get("__name__")) not in users:
                users[name] = is_users(name)
            if not users[name]:
                if name == torch.autocast.__module__ and frame.f_code in autocast:
                    self.autocasts.setdefault(frame.f_locals["self"], _is_for_one_device(frame))
                if frame.f_code.co_name in NOT_THE_FORWARD:
                    aside.append(frame)
                    frame.f_trace_lines = False
                    return until_return
                return None
            if (key := _key(frame.f_code)) not in self.codes:
                self.codes[key] = frame.f_code
                self.on_first_call(frame)
            lines = self.lines[key]

            def on_line(frame: FrameType, event: str, argument: Any) -> Any:
                lines.add(frame.f_lineno)
                if event == "exception":
                    self.raised.append(argument[1])
                return on_line

            return on_line

        previous, was_collecting = sys.gettrace(), gc.isenabled()
        gc.disable()  # a collection would run anyone's finalisers
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(previous)
            if was_collecting:
                gc.enable()

    def ran(self, code: CodeType) -> bool:
        return _key(code) in self.codes

    def _run_instructions(self, code: CodeType) -> Iterator[tuple[int, Sequence[dis.Instruction]]]:
        instructions, lines = _instructions(code), self.lines.get(_key(code), ())
        for place, instruction in enumerate(instructions):
            if instruction.positions and instruction.positions.lineno in lines:
                yield place, instructions

    def uses(self, code: CodeType, free: Sequence[str] | None = None) -> dict[str, set[Use]]:
        """Of globals and closure variables, by the lines of `code` that ran and those of the functions inside it."""
        free = [name for name in code.co_freevars if free is None or name in free]
        found: dict[str, set[Use]] = defaultdict(set)
        for place, instructions in self._run_instructions(code):
            name, action = instructions[place].argval, instructions[place].opname
            if action in ("LOAD_GLOBAL", "LOAD_NAME") or (action == "LOAD_DEREF" and name in free):
                found[name].add(tuple(_steps(instructions, place + 1)))
        for inner in (x for x in code.co_consts if isinstance(x, CodeType)):
            for name, uses in self.uses(inner, free).items():
                found[name] |= uses
        return found

    def names(self) -> set[str]:
        """All that the code which ran could have given to an attribute."""
        return {x for code in self.codes.values() for x in (*code.co_names, *code.co_consts) if isinstance(x, str)}

    def _any_place(self, test: Callable[[Sequence[dis.Instruction], int], bool]) -> bool:
        return any(test(ops, place) for code in self.codes.values() for place, ops in self._run_instructions(code))

    def compares_identities(self) -> bool:
        """Whether it may have asked if two tensors are one object."""

        def test(instructions: Sequence[dis.Instruction], place: int) -> bool:
            if instructions[place].opname != "IS_OP":
                return instructions[place].opname == "LOAD_GLOBAL" and instructions[place].argval == "id"
            operand = next(x for x in reversed(instructions[:place]) if x.opname not in ATTRIBUTES)
            return operand.opname not in (*CONSTANTS, "LOAD_GLOBAL")

        return self._any_place(test)

    def asks_for_device(self) -> bool:
        """Whether it may run otherwise on a GPU, as after `x.device.type == "cuda"`."""

        def test(instructions: Sequence[dis.Instruction], place: int) -> bool:
            nearby = [x.argval for x in instructions[place : place + 3]]
            if nearby[:2] != ["device", "type"] or instructions[place + 2].opname not in CONSTANTS:
                return False
            return any(kind in str(nearby[2]) for kind in ("cuda", "cpu"))

        return any(self.autocasts.values()) or self._any_place(test)


def _is_for_one_device(frame: FrameType) -> bool:
    """Of a call of `autocast`. Given a tensor's device type and a dtype, it does the same on any device."""
    given = frame.f_locals
    if "enabled" not in given:  # it was made earlier, as a decorator is, and without a GPU turned itself off
        return bool(given["self"]._enabled) or (given["self"].device == "cuda" and not torch.cuda.is_available())
    constants = frame.f_back.f_code.co_consts if frame.f_back else ()
    return bool(given["enabled"] and (given["dtype"] is None or given["device_type"] in constants))


@lru_cache(maxsize=1024)
def compares_with_booleans(code: CodeType) -> bool:
    """As in `self.training is True`, which only a real bool passes."""
    return any(type(a.argval) is bool and b.opname == "IS_OP" for a, b in pairwise(_instructions(code)))


@lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [x for x in dis.get_instructions(code) if x.opname not in IGNORED]


def _steps(instructions: Sequence[dis.Instruction], place: int) -> Iterator[tuple[Any, ...]]:
    while True:
        end = next(n for n in range(place, len(instructions)) if instructions[n].opname not in CONSTANTS)
        constants, action = [x.argval for x in instructions[place:end]], instructions[end]
        if action.opname in ATTRIBUTES and not constants:
            yield "attribute", action.argval
        elif len(constants) == 1 and (action.opname == "BINARY_SUBSCR" or action.argrepr == "[]"):
            if isinstance(constants[0], slice):
                return
            yield "item", constants[0]
        elif action.opname == "CALL" and action.arg == len(constants):
            yield "call", *constants
            return
        else:
            return
        place = end + 1
