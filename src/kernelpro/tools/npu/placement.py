"""Which of a kernel's tiles have to exist on a vector core. Offsets and range masks fold into copies and do not."""

from __future__ import annotations

from collections import defaultdict

from kernelpro.profilers.readers.ttir import TtirFunction, TtirOp, TtirValue
from kernelpro.tools.npu.addresses import Addresses, NpuAccess

_OPAQUE = ("tt.reduce", "tt.scan", "tt.gather", "tt.histogram", "tt.dot", "tt.reshape", "tt.trans", "tt.split")


class Placement:
    def __init__(self, function: TtirFunction, addresses: Addresses) -> None:
        self.addresses = addresses
        self.origin = {result: op for op in function.walk() for result in op.results}
        self.sources = _sources(function)
        self.users: dict[TtirValue, list[TtirOp]] = defaultdict(list)
        for op in function.walk():
            for operand in op.operands:
                self.users[operand].append(op)
        self.in_vector: set[TtirValue] = set()
        self.picked: dict[TtirOp, list[TtirValue]] = {}  # the tiles from which an irregular access reads its offsets
        self.has_cube = any(op.name == "tt.dot" for op in function.walk())
        for op in function.walk():
            if op.name == "tt.dot":
                self._need(*(operand for operand in op.operands[:2] if not self.is_plain_load(operand)))
            elif op.name == "tt.reduce":
                self._need(op.operands[0])
            elif (access := addresses.accesses.get(op)) is not None:
                self.picked[op] = [] if access.regular else self._offset_tiles(access)
                self._need(*self.picked[op], access.computed_mask)
                leaves_cube = access.regular and not access.computed_mask and self._is_plain_product(access.stored)
                self._need(None if leaves_cube else access.stored)

    def is_plain_load(self, value: TtirValue) -> bool:
        """Whether a cube core can fetch it from global memory itself."""
        while (op := self.origin.get(value)) and op.name == "tt.trans":
            value = op.operands[0]
        access = self.addresses.accesses.get(op) if op else None
        return bool(access and access.pattern == "contiguous" and access.range_mask and access.stored is None)

    def is_computed_operand(self, value: TtirValue) -> bool:
        multiplied = any(user.name == "tt.dot" and value in user.operands[:2] for user in self.users[value])
        return multiplied and not self.is_plain_load(value)

    def is_accumulator(self, value: TtirValue) -> bool:
        """Whether a loop carries it from zero through nothing but matmuls, so that it stays in L0C."""
        seen, pending, matmuls = set(), [value], 0
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            op = self.origin.get(value)
            if value in self.sources:
                pending += self.sources[value]
            elif op and op.name == "tt.dot":
                matmuls += 1
                pending.append(op.operands[2])
            elif not self.is_constant(value):
                return False
        return matmuls > 0

    def base(self, pointer: TtirValue) -> TtirValue:
        """The kernel's argument that it points into."""
        while (op := self.origin.get(pointer)) or pointer in self.sources:
            given = self.sources.get(pointer) or [v for v in (op.operands if op else ()) if v.type.pointer]
            if not given:
                break
            pointer = given[0]
        return pointer

    def is_constant(self, value: TtirValue) -> bool:
        return value in self.origin and self.origin[value].name == "arith.constant"

    def _is_plain_product(self, value: TtirValue | None) -> bool:
        op = self.origin.get(value) if value else None
        if op and op.name == "arith.truncf":
            value = op.operands[0]
        return value is not None and self.is_accumulator(value)

    def _offset_tiles(self, access: NpuAccess) -> list[TtirValue]:
        """The scalar unit recomputes each offset, back to the tiles that were loaded or carried."""
        seen, tiles = set(), []
        pending = [access.pointer, *([access.mask] if access.mask and not access.computed_mask else [])]
        while pending:
            if (value := pending.pop()) in seen or not value.type.shape:
                continue
            seen.add(value)
            op = self.origin.get(value)
            if op is None or op.name in _OPAQUE or op.name.startswith("scf.") or op in self.addresses.accesses:
                tiles.append(value)
            else:
                pending += op.operands
        return tiles

    def _need(self, *values: TtirValue | None) -> None:
        pending = [value for value in values if value is not None]
        while pending:
            if (value := pending.pop()) in self.in_vector or not value.type.shape:
                continue
            self.in_vector.add(value)
            op = self.origin.get(value)
            if self.is_accumulator(value):
                continue
            if value in self.sources:
                pending += self.sources[value]
            elif op and op.name in ("tt.dot", "tt.reduce"):
                pending += op.operands[2:] if op.name == "tt.dot" else ()
            elif op and op not in self.addresses.accesses:
                pending += op.operands


def _sources(function: TtirFunction) -> dict[TtirValue, list[TtirValue]]:
    """For each value that a loop or a branch hands on, the values that it may be."""
    sources: dict[TtirValue, list[TtirValue]] = defaultdict(list)
    for op in function.walk():
        if op.name == "scf.for":
            body = op.regions[0]
            for carried, result, first, following in zip(
                body.arguments[1:],
                op.results,
                op.operands[3:],
                body.ops[-1].operands if op.results else (),
                strict=True,
            ):
                sources[carried] += [first, following]
                sources[result].append(carried)
        elif op.name == "scf.while":
            test, body = op.regions
            for carried, first, following in zip(test.arguments, op.operands, body.ops[-1].operands, strict=False):
                sources[carried] += [first, following]
            for carried, result, passed in zip(body.arguments, op.results, test.ops[-1].operands[1:], strict=False):
                sources[carried].append(passed)
                sources[result].append(passed)
        elif op.name == "scf.if":
            for region in op.regions if op.results else ():
                for result, given in zip(op.results, region.ops[-1].operands, strict=True):
                    sources[result].append(given)
    return dict(sources)
