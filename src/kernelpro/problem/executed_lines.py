"""Which lines of the user's Python a forward runs, and which globals and closure variables those lines use."""

from __future__ import annotations

import dis
import gc
import re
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
# The special methods behind each operator, instruction and built-in function, without their underscores.
BINARY = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow", "@": "matmul"}
BINARY |= {"&": "and", "|": "or", "^": "xor", "<<": "lshift", ">>": "rshift"}
OPERATORS = {
    **{symbol: f"{name} r{name}" for symbol, name in BINARY.items()},
    **{f"{symbol}=": f"i{name} {name} r{name}" for symbol, name in BINARY.items()},
    **{"<": "lt gt", ">": "lt gt", "<=": "le ge", ">=": "le ge", "==": "eq", "!=": "ne"},
    **{"UNARY_NEGATIVE": "neg", "UNARY_INVERT": "invert", "GET_ITER": "iter", "UNPACK_SEQUENCE": "iter"},
    **dict.fromkeys(("BINARY_SUBSCR", "BINARY_SLICE", "[]"), "getitem"),
    **dict.fromkeys(("STORE_SUBSCR", "STORE_SLICE"), "setitem"),
    **{"abs": "abs", "len": "len", "pow": "pow rpow", "sum": "add radd"},
}


def is_users(module_name: Any) -> bool:
    """Whether code of this module counts as part of the op. That of an installed model library does."""
    return not is_library(module_name) and not str(module_name).startswith(
        ("kernelpro.problem.", "kernelpro.intercept.")
    )


@lru_cache(maxsize=1024)
def is_installed(file: str) -> bool:
    return any(map(_holds_packages, Path(file).parents))


@lru_cache(maxsize=1024)
def _holds_packages(folder: Path) -> bool:
    is_searched = str(folder) in sys.path and folder.is_absolute()  # as after `pip install --target`
    return folder.name in ("site-packages", "dist-packages") or (is_searched and any(folder.glob("*.dist-info")))


def _key(code: CodeType) -> tuple[Any, ...]:
    """The same for the copy of a function's code that capture runs in its place."""
    return code.co_filename, code.co_firstlineno, code.co_name, code.co_code


class Execution:
    def __init__(self, on_first_call: Callable[[FrameType], None]) -> None:
        self.on_first_call = on_first_call
        self.codes: dict[tuple[Any, ...], CodeType] = {}
        self.lines: dict[tuple[Any, ...], set[int]] = defaultdict(set)
        self.raised: list[BaseException] = []
        self.layer_names: dict[str, set[str]] = defaultdict(set)  # used by the code of PyTorch's layers, by its module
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
                if str(name).startswith("torch.nn.modules."):
                    self.layer_names[str(name)].update(frame.f_code.co_names)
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

    def installed_code(self) -> set[tuple[str, int]]:
        """The file and first line of each function of an installed library that ran."""
        return {(x.co_filename, x.co_firstlineno) for x in self.codes.values() if is_installed(x.co_filename)}

    def ran(self, code: CodeType) -> bool:
        return _key(code) in self.codes

    def _run_instructions(self, code: CodeType) -> Iterator[tuple[int, Sequence[dis.Instruction]]]:
        instructions, lines = instructions_of(code), self.lines.get(_key(code), ())
        for place, instruction in enumerate(instructions):
            if instruction.positions and instruction.positions.lineno in lines:
                yield place, instructions

    def uses(self, code: CodeType, free: Sequence[str] | None = None) -> dict[str, set[Use]]:
        """Of globals, closure variables and imports, by the lines that ran of `code` and of the functions in it."""
        free = [name for name in code.co_freevars if free is None or name in free]
        found: dict[str, set[Use]] = defaultdict(set)
        imported = {} if is_installed(code.co_filename) else _imported(code)
        for place, instructions in self._run_instructions(code):
            name, action = instructions[place].argval, instructions[place].opname
            if action.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_CLOSURE")) and name in imported:
                found[imported[name]].add(tuple(_steps(instructions, place + 1)))
            if action in ("LOAD_GLOBAL", "LOAD_NAME") or (action == "LOAD_DEREF" and name in free):
                found[name].add(tuple(_steps(instructions, place + 1)))
        for inner in (x for x in code.co_consts if isinstance(x, CodeType)):
            for name, uses in self.uses(inner, free).items():
                found[name] |= uses
        return found

    def names(self) -> set[str]:
        """All that the code which ran could have given to an attribute."""
        return {x for code in self.codes.values() for x in (*code.co_names, *code.co_consts) if isinstance(x, str)}

    def operators(self) -> set[str]:
        """The special methods that the operators and built-in functions in the code which ran could have called."""
        ran = [ops[place] for code in self.codes.values() for place, ops in self._run_instructions(code)]
        used = {x.argrepr if x.opname == "BINARY_OP" else x.opname for x in ran}
        used |= {x.argval for x in ran if x.opname in ("COMPARE_OP", "LOAD_GLOBAL")}
        return {f"__{name}__" for x in used for name in OPERATORS.get(x, "").split()}

    def _any_place(self, test: Callable[[Sequence[dis.Instruction], int], bool]) -> bool:
        return any(test(ops, place) for code in self.codes.values() for place, ops in self._run_instructions(code))

    def catches_errors(self) -> bool:
        """Whether the op's own code has an `except` or a `finally`, so that an error may not end the call."""
        pairs = (
            x
            for code in self.codes.values()
            if not is_installed(code.co_filename)
            for x in pairwise(instructions_of(code))
        )
        return any(a.opname == "PUSH_EXC_INFO" and b.opname != "WITH_EXCEPT_START" for a, b in pairs)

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
            constant = instructions[place]
            if constant.opname not in CONSTANTS or not re.search(r"'(cuda|cpu)(:\d+)?'", repr(constant.argval)):
                return False
            before, after = instructions[max(place - 1, 0)], instructions[place + 1 : place + 3]
            return before.argval == "startswith" or any(x.opname in ("COMPARE_OP", "CONTAINS_OP") for x in after)

        return any(self.autocasts.values()) or ("device" in self.names() and self._any_place(test))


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
    return any(type(a.argval) is bool and b.opname == "IS_OP" for a, b in pairwise(instructions_of(code)))


@lru_cache(maxsize=1024)
def instructions_of(code: CodeType) -> list[dis.Instruction]:
    return [x for x in dis.get_instructions(code) if x.opname not in IGNORED]


def _imported(code: CodeType) -> dict[str, str]:
    """For each variable that an import in `code` binds: what it imports, as `part_of` takes it."""
    instructions, found, module = instructions_of(code), dict[str, str](), ""
    for place, (instruction, following) in enumerate(pairwise(instructions)):
        if instruction.opname == "IMPORT_NAME":
            level, names = (x.argval for x in instructions[place - 2 : place])
            is_dotted_alias = not names and following.opname == "IMPORT_FROM"
            module = "." * level + (instruction.argval.rpartition(".")[0] if is_dotted_alias else instruction.argval)
        if instruction.opname in ("IMPORT_NAME", "IMPORT_FROM"):
            after = next(x for x in instructions[place + 1 :] if x.opname not in ("SWAP", "POP_TOP"))
            name = f" {instruction.argval}" if instruction.opname == "IMPORT_FROM" else ""
            found |= {after.argval: f"import {module}{name}"} if after.opname.startswith("STORE_") else {}
    return found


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
