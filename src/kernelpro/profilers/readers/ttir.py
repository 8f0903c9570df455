"""Triton IR, as Triton prints it, read into a tree of typed operations."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

_NAME = r"%[\w.$-]+(?:#\d+)?"
_STATEMENT = re.compile(r'(?:(?P<results>%[^=]*?) = )?"?(?P<name>[a-z_]+\.[\w.]+)"?(?P<text>.*)')
_GPU_ACCESS = re.compile(
    r"(tt\.load|tt\.store|tt\.atomic_\w+|async_copy_global_to_local) "
    r".*?tensor<([\dx]+!tt\.ptr<\w+>), (#blocked\d*|#mma\d*)>(.*)"
)
_TENSOR = re.compile(r"tensor<((?:\d+x)*)(.*)>")


@dataclass(frozen=True)
class Type:
    """A scalar or a tile. For pointers and tensor descriptors, `element` is the type pointed at."""

    shape: tuple[int, ...]
    element: str
    pointer: bool = False
    descriptor: bool = False

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def element_bytes(self) -> int:
        bits = re.search(r"\d+", self.element)
        return max(1, int(bits[0]) // 8) if bits else 8

    @property
    def bytes(self) -> int:
        return self.elements * (8 if self.pointer else self.element_bytes)

    @property
    def is_float(self) -> bool:
        return not self.pointer and not self.descriptor and self.element.startswith(("f", "bf"))


@dataclass(frozen=True, eq=False)
class TtirValue:
    """Compared by identity, since sibling regions reuse names."""

    name: str
    type: Type


@dataclass(frozen=True, eq=False)
class Region:
    arguments: tuple[TtirValue, ...]  # of `scf.for`: the counter, then the carried values
    ops: tuple[TtirOp, ...]


@dataclass(frozen=True, eq=False)
class TtirOp:
    name: str
    results: tuple[TtirValue, ...]
    operands: tuple[TtirValue, ...]  # of `scf.for`: start, stop, step, then the carried values' first values
    text: str  # what follows the name, with its attributes and types
    regions: tuple[Region, ...] = ()
    line: int | None = None  # in the kernel's own source, also for code inlined from a helper
    block: str = ""  # its label; empty for the first block of a region

    @property
    def successors(self) -> list[str]:
        """The labels of the blocks that a branch leads to."""
        return re.findall(r"\^\w+", self.text)

    def attribute(self, name: str) -> str | None:
        found = re.search(rf'\b{name} = "?([\w.-]+)', self.text)
        return found[1] if found else None

    def walk(self) -> Iterator[TtirOp]:
        yield self
        for region in self.regions:
            for op in region.ops:
                yield from op.walk()


@dataclass(frozen=True, eq=False)
class TtirFunction:
    name: str
    arguments: tuple[TtirValue, ...]
    body: tuple[TtirOp, ...]  # the blocks that an early `return` makes follow one another

    def walk(self) -> Iterator[TtirOp]:
        for op in self.body:
            yield from op.walk()


@lru_cache(maxsize=64)
def parse(text: str) -> TtirFunction:
    """The public function of a module."""
    lines = (line.strip() for line in text.splitlines())
    header = next((line for line in lines if line.startswith("tt.func public")), None)
    if header is None:
        raise ValueError("this is not Triton IR: it has no public function")
    name, _, parameters = header.partition("@")[2].partition("(")
    reader = _Reader(lines, _locations(text))
    body, _ = reader.region(_declared(parameters))
    return TtirFunction(name.strip('"'), body.arguments, body.ops)


def parse_type(text: str) -> Type:
    text = text.strip()
    if text.startswith("!tt.tensordesc<"):
        block = text.removeprefix("!tt.tensordesc<")[:-1]
        return replace(parse_type(block if block.startswith("tensor") else f"tensor<{block}>"), descriptor=True)
    if text.startswith("!tt.ptr<"):
        return Type((), text.removeprefix("!tt.ptr<")[:-1].partition(",")[0], pointer=True)
    if tensor := _TENSOR.fullmatch(text):
        return replace(parse_type(_split(tensor[2])[0]), shape=tuple(map(int, tensor[1].split("x")[:-1])))
    return Type((), text)


@dataclass(frozen=True)
class Layout:
    """How the GPU back end deals a tile of addresses to a warp's threads. `order` starts with the fastest axis.

    For a tile in a dot's own layout, only `prefetched` is known.
    """

    per_thread: tuple[int, ...]
    threads: tuple[int, ...]
    order: tuple[int, ...]
    prefetched: bool  # copied to shared memory some iterations ahead


def layouts(ttgir: str) -> dict[tuple[bool, int | None, Type], set[Layout]]:
    """From the GPU dialect: the layouts of accesses, by whether it is a load, its source line and its tile."""
    reader, found = _Reader(iter(()), _locations(ttgir)), defaultdict(set)
    encodings = dict(re.findall(r"^(#blocked\d*) = (.*)$", ttgir, re.MULTILINE))
    for name, tile, encoding, location in _GPU_ACCESS.findall(ttgir):
        groups = re.findall(r"\[([\d, ]+)\]", encodings.get(encoding, ""))
        per_thread, threads, _, order, *_ = [tuple(map(int, group.split(","))) for group in groups] or [()] * 4
        key = ("load" in name or "async" in name, reader.source_line(location), parse_type(f"tensor<{tile}>"))
        found[key].add(Layout(per_thread, threads, order, "async" in name))
    return found


def restaged_operands(ttgir: str) -> set[tuple[int | None, int]]:
    """From the GPU dialect: the operands that threads hand to a dot through shared memory, by its line and position."""
    reader, found = _Reader(iter(()), _locations(ttgir)), set()
    restaged: dict[str, bool] = {}
    for line in ttgir.splitlines():
        statement = _STATEMENT.match(line.strip())
        if not statement or not (operands := re.findall(_NAME, statement["text"])):
            continue
        kind, text = statement["name"].partition(".")[2], statement["text"]
        if kind in ("dot", "warp_group_dot", "tc_gen5_mma"):
            source_line = reader.source_line(text.rpartition(" loc(")[2])
            found |= {(source_line, at) for at, name in enumerate(operands[:2]) if restaged.get(name)}
        elif kind in ("local_store", "tmem_store"):
            restaged[operands[1]] = True
        is_written = kind in ("local_alloc", "tmem_alloc") or (kind == "convert_layout" and "#blocked" in text)
        is_passed_on = kind.startswith("memdesc_") or kind in (
            "local_load",
            "convert_layout",
            "reshape",
            "trans",
            "split",
        )
        for name in re.findall(_NAME, statement["results"] or ""):
            restaged[name] = is_written or (is_passed_on and restaged.get(operands[0], False))
    return found


def _locations(text: str) -> dict[str, str]:
    return dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", text, re.MULTILINE))


class _Reader:
    def __init__(self, lines: Iterator[str], locations: dict[str, str]) -> None:
        self.lines = lines
        self.locations = locations
        self.values: dict[str, TtirValue] = {}

    def region(self, arguments: tuple[TtirValue, ...]) -> tuple[Region, str]:
        """The operations up to the closing brace, and the line that holds it."""
        self.values.update({value.name: value for value in arguments})
        ops: list[TtirOp] = []
        block = ""
        for line in self.lines:
            if line.startswith("}"):
                return Region(arguments, tuple(ops)), line
            if line.startswith("^"):
                declared = _declared(line)
                self.values.update({value.name: value for value in declared})
                arguments = arguments if ops else arguments + declared
                block = re.split(r"[(:]", line)[0] if ops else ""
            elif statement := _STATEMENT.match(line):
                ops.append(self.op(statement["results"] or "", statement["name"], statement["text"].strip(), block))
        raise ValueError("this Triton IR is cut short")

    def op(self, results: str, name: str, text: str, block: str) -> TtirOp:
        last_line = text
        bound = re.findall(rf"({_NAME}) = ", text)
        used = re.findall(_NAME, re.sub(rf'{_NAME} = |"[^"]*"', "", text))
        operands = tuple(self.values[operand] for operand in used if operand in self.values)
        regions = []
        while last_line.endswith("{"):
            sources = operands[:1] + operands[3:] if name == "scf.for" else operands
            region, last_line = self.region(tuple(TtirValue(n, v.type) for n, v in zip(bound, sources, strict=False)))
            regions.append(region)
            bound = []
        typed = last_line if regions and not name.startswith("scf.") else text
        names = _result_names(results)
        types = _result_types(name, _without_location(typed).removesuffix("{"), operands) if names else []
        values = tuple(TtirValue(result, types[min(at, len(types) - 1)]) for at, result in enumerate(names))
        self.values.update({value.name: value for value in values})
        line = self.source_line(last_line.rpartition(" loc(")[2])
        attributes = _without_location(last_line).removeprefix("}") if name == "scf.for" else ""  # follow its body
        return TtirOp(name, values, operands, _without_location(text) + attributes, tuple(regions), line, block)

    def source_line(self, location: str) -> int | None:
        while references := re.findall(r"#loc\d*", location):
            location = self.locations.get(references[-1], "")  # of a call site, the last is the caller
        found = re.search(r'":(\d+):\d+', location)
        return int(found[1]) if found else None


def _without_location(text: str) -> str:
    return re.sub(r"\s*\bloc\(.*\)$", "", text)


def _declared(text: str) -> tuple[TtirValue, ...]:
    declarations = re.findall(rf"({_NAME}): ((?:[^\s,()<]+)(?:<[^%{{(]*>)?)", text)
    return tuple(TtirValue(name, parse_type(kind)) for name, kind in declarations)


def _result_names(text: str) -> list[str]:
    names = []
    for result in filter(None, text.split(", ")):
        name, _, count = result.partition(":")
        names += [f"{name}#{at}" for at in range(int(count))] if count else [name]
    return names


def _result_types(name: str, text: str, operands: tuple[TtirValue, ...]) -> list[Type]:
    if name == "arith.constant" and " : " not in text:
        return [Type((), "i1")]
    if name == "scf.for":
        return [operand.type for operand in operands[3:]]
    if " -> " in f" {text}":
        listed = f" {text}".rpartition(" -> ")[2].strip()
        return [parse_type(kind) for kind in _split(listed[1:].partition(")")[0] if listed[0] == "(" else listed)]
    listed = f" {text}".rpartition(" : ")[2]
    if name == "tt.make_tensor_descriptor":
        block = _split(listed)[-1]
        return [parse_type(block if block.startswith("!") else f"!tt.tensordesc{block}")]
    kinds = [parse_type(kind) for kind in _split(listed.rpartition(" to ")[2])]
    if name in ("arith.cmpi", "arith.cmpf"):
        return [Type(kinds[0].shape, "i1")]
    if name == "tt.load":
        return [replace(kinds[0], pointer=False)]
    return [kinds[0] if name == "tt.addptr" else kinds[-1]]


def _split(text: str) -> list[str]:
    """At the commas that are outside all angle brackets."""
    parts, depth = [""], 0
    for character in text:
        depth += (character == "<") - (character == ">")
        if character == "," and not depth:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts]
