"""Read one kernel of a PTX module as a flat list of instructions, with its calls inlined and its names resolved."""

from __future__ import annotations

import math
import re
from collections import ChainMap
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import count
from typing import Any

import numpy as np

from kernelpro.intercept.errors import CudaBuildError
from kernelpro.ptx.numbers import BITS

SOURCE_NAME = "kernels.cu"
_FUNCTION = re.compile(r"\.(entry|func)\s+(?:\(([^)]*)\)\s*)?([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)([{;])")
_VARIABLE = re.compile(
    r"\.(global|const|shared|local|param)\s+((?:\.\w+\s+(?:\d+\s+)?)+)([\w$%]+)\s*((?:\[\d*\])*)(?:\s*=\s*([^;]*))?"
)
_STATEMENT = re.compile(r"\s*(?:([{}])|\.loc\s+([^\n]*)|([\w$]+)\s*:(?!:)|([^;]*);)")
_INSTRUCTION = re.compile(r"(?:@(!?[\w$%]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\s*(\{[^}]*\}|\([^)]*\)|\[[^\]]*\]|[^,]+)\s*,?")


@dataclass(frozen=True)
class Register:
    name: str
    bits: int  # 1 for a predicate
    negated: bool = False


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    space: str
    size: int  # in bytes; 0 for dynamic shared memory
    initial: bytes | None = b""  # None if it holds addresses


@dataclass(frozen=True)
class Address:
    base: Register | Variable | int
    offset: int


@dataclass(frozen=True, eq=False)
class Instruction:
    opcode: str
    modifiers: tuple[str, ...]  # without the types
    types: tuple[str, ...]
    # The classes above, numbers, tuples for vectors, and strings for special registers such as %tid.x and the sink `_`.
    operands: tuple[Any, ...]
    guard: Register | None
    line: int  # of the source, or 0

    def __str__(self) -> str:
        return ".".join((self.opcode, *self.modifiers, *self.types))


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    parameters: tuple[Variable, ...]
    instructions: tuple[Instruction, ...]
    most_threads: int  # from __launch_bounds__

    @cached_property
    def registers_read(self) -> frozenset[str]:
        def names(operand: Any) -> list[str]:
            if isinstance(operand, tuple):
                return [name for part in operand for name in names(part)]
            operand = operand.base if isinstance(operand, Address) else operand
            return [operand.name] if isinstance(operand, Register) else []

        return frozenset(names(tuple(x.operands[x.opcode == "atom" :] for x in self.instructions)))

    def uses(self, *words: str) -> bool:
        """Whether one of them is an opcode or a modifier of some instruction."""
        return not self._words.isdisjoint(words)

    @cached_property
    def _words(self) -> frozenset[str]:
        return frozenset(word for x in self.instructions for word in (x.opcode, *x.modifiers))


@lru_cache(maxsize=64)
def kernel_in(ptx: str, name: str) -> Kernel:
    own_file = re.search(rf'\.file\s+(\d+)\s+"[^"]*{SOURCE_NAME}"', ptx)
    text = re.sub(r"//[^\n]*|/\*.*?\*/|^\s*\.file[^\n]*", "", ptx, flags=re.DOTALL | re.MULTILINE)
    functions, outside, end = dict[str, _Function](), "", 0
    while header := _FUNCTION.search(text, end):
        outside += text[end : header.start()]
        end = _after_block(text, header.start(6)) if header[6] == "{" else header.end()
        if header[6] == "{":
            functions[header[3]] = _Function(header, text[header.end() : end - 1])
    if name not in functions or functions[name].header[1] != "entry":
        raise CudaBuildError(f'no kernel is named {name}; is it declared extern "C"?')
    header = functions[name].header
    parameters = _variables(header[4] or "")
    module = ChainMap[str, Any]({variable.name: variable for variable in _variables(outside + text[end:])})
    reader = _Reader(functions, module, own_file[1] if own_file else "")
    reader.read(name, {variable.name: variable for variable in parameters}, ())
    bounds = re.search(r"\.(?:max|req)ntid\s+([\d, ]+)", header[5])
    most_threads = math.prod(map(int, bounds[1].split(","))) if bounds else 1024
    return Kernel(name, parameters, tuple(_resolved(*statement) for statement in reader.statements), most_threads)


@dataclass(frozen=True)
class _Function:
    header: re.Match[str]
    body: str


def _after_block(text: str, start: int) -> int:
    depth = 0
    for brace in re.compile(r"[{}]").finditer(text, start):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            return brace.end()
    raise CudaBuildError("a brace in the PTX is never closed")


def _variables(text: str) -> tuple[Variable, ...]:
    found = []
    for space, attributes, name, extents, values in _VARIABLE.findall(text):
        words = re.findall(r"\w+", attributes)
        width = next((BITS[word] // 8 for word in words if word in BITS), 8)
        size = width * math.prod(int(x or 0) for x in re.findall(r"\[(\d*)\]", extents))
        numbers = [_literal(x) for x in re.findall(r"[^{},\s]+", values)]
        parts = [_as_bytes(x, width) for x in numbers if x is not None]
        found.append(Variable(name, space, size, b"".join(parts) if len(parts) == len(numbers) else None))
    return tuple(found)


def _as_bytes(number: int | np.floating[Any], width: int) -> bytes:
    return (number % 256**width).to_bytes(width, "little") if isinstance(number, int) else number.tobytes()


def _literal(text: str) -> int | np.floating[Any] | None:
    if found := re.fullmatch(r"0[fF]([\da-fA-F]{8})|0[dD]([\da-fA-F]{16})", text):
        return np.frombuffer(bytes.fromhex(found[1] or found[2])[::-1], np.float32 if found[1] else np.float64)[0]
    if found := re.fullmatch(r"(-?(?:0[xX][\da-fA-F]+|0[bB][01]+|[1-9]\d*|0))U?", text):
        return int(found[1], 0)
    return np.float64(text) if re.fullmatch(r"-?\d+\.\d*(e[-+]?\d+)?", text) else None


@dataclass
class _Reader:
    """Collects statements with their scopes. A label may be used before it is known, so names are resolved later."""

    functions: dict[str, _Function]
    module: ChainMap[str, Any]
    own_file: str
    statements: list[tuple[str, ChainMap[str, Any], int]] = field(default_factory=list)
    _numbers: count[int] = field(default_factory=count)

    def read(self, name: str, parameters: dict[str, Any], callers: tuple[str, ...], line: int = 0) -> None:
        scope = outermost = self.module.new_child(parameters)
        for brace, location, label, text in _STATEMENT.findall(self.functions[name].body):
            text = text.strip()
            if brace:
                scope = scope.new_child() if brace == "{" else scope.parents
            elif location:
                places = re.findall(r"(?:^|inlined_at\s+)(\d+)\s+(\d+)", location)
                line = next((int(number) for file, number in places if file == self.own_file), line)
            elif label:
                scope[label] = len(self.statements)
            elif text.startswith(".reg"):
                self._declare(text, scope)
            elif text.startswith("."):
                scope.update({variable.name: variable for variable in _variables(text)})
            elif text.startswith("call") and self._inline(text, scope, (*callers, name), line):
                continue
            elif text:
                self.statements.append((re.sub(r"\bret(\.uni)?$", "bra $end", text) if callers else text, scope, line))
        outermost["$end"] = len(self.statements)
        self.statements += [] if callers else [("ret", scope, 0)]

    def _declare(self, text: str, scope: ChainMap[str, Any]) -> None:
        if declared := re.fullmatch(r"\.reg\s*\.(\w+)\s+([^.]*)", text):
            suffix = f"@{next(self._numbers)}"
            for name in re.findall(r"[\w$%]+<?", re.sub(r"<\d+>", "<", declared[2])):
                scope[name] = Register(name + suffix, BITS.get(declared[1], 128))

    def _inline(self, text: str, scope: ChainMap[str, Any], callers: tuple[str, ...], line: int) -> bool:
        call = re.fullmatch(r"call[.\w]*\s+(?:\(([^)]*)\)\s*,\s*)?([\w$]+)\s*(?:,\s*\(([^)]*)\))?", text)
        if not call or call[2] not in self.functions or call[2] in callers:
            return False
        header = self.functions[call[2]].header
        formal = _variables(f"{header[2] or ''}, {header[4] or ''}")
        actual = re.findall(r"[\w$%]+", f"{call[1] or ''} {call[3] or ''}")
        if len(formal) != len(actual):
            return False
        self.read(call[2], {x.name: scope[name] for x, name in zip(formal, actual, strict=True)}, callers, line)
        return True


def _resolved(text: str, scope: ChainMap[str, Any], line: int) -> Instruction:
    if not (parts := _INSTRUCTION.fullmatch(text)):
        return Instruction(text, (), (), (), None, line)
    opcode, *suffixes = parts[2].split(".")
    modifiers = tuple(re.sub(r"::(cta|entry|func)$", "", x) for x in suffixes if x not in BITS)
    operands = tuple(_operand(x.strip(), scope) for x in _OPERAND.findall(parts[3]))
    guard = _operand(parts[1], scope) if parts[1] else None
    return Instruction(opcode, modifiers, tuple(x for x in suffixes if x in BITS), operands, guard, line)


def _operand(text: str, scope: ChainMap[str, Any]) -> Any:
    if text.startswith(("{", "(")) or "|" in text:
        return tuple(_operand(part, scope) for part in re.findall(r"[^{}(),|\s]+", text))
    if address := re.fullmatch(r"\[\s*([\w$%]+)\s*(?:\+\s*(-?\w+)\s*)?\]|([\w$%]+)\+(\d+)", text):
        return Address(_operand(address[1] or address[3], scope), int(address[2] or address[4] or "0", 0))
    if text.startswith("!") and isinstance(predicate := _operand(text[1:], scope), Register):
        return replace(predicate, negated=True)
    numbered = re.sub(r"\d+$", "<", text)
    for names in scope.maps:
        if text in names:
            return names[text]
        if numbered in names:
            return replace(names[numbered], name=text + names[numbered].name)
    return text if (number := _literal(text)) is None else number
