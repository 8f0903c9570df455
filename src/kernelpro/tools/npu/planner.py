"""Place a program's buffers in on-chip memory: by lifetime, in place where an instruction allows it, first fit."""

from __future__ import annotations

from dataclasses import dataclass

import networkx

from kernelpro.tools.npu.npu_program import Body, Buffer, Instruction, Layout, Memory, NpuProgram


@dataclass(frozen=True)
class Allocation:
    buffer: Buffer  # the first of those that share it
    bytes: int
    first: int  # positions among the instructions
    last: int
    copied: bool = False  # to or from global memory
    doubled: bool = False  # by double buffering, if that is on


@dataclass(frozen=True)
class Demand:
    bytes: int
    at_peak: tuple[Allocation, ...]  # largest first


@dataclass(frozen=True)
class MemoryPlan:
    single: dict[Memory, Demand]
    double: dict[Memory, Demand]


def plan_memory(program: NpuProgram) -> MemoryPlan:
    allocations = _allocations(program)
    plans: list[dict[Memory, Demand]] = [{}, {}]
    for plan, double in zip(plans, (False, True), strict=True):
        for memory in ("ub", "l1", "l0c"):
            plan[memory] = _first_fit([a for a in allocations if a.buffer.memory == memory], double)
    return MemoryPlan(*plans)


def _layouts(instructions: list[Instruction]) -> dict[Buffer, Layout]:
    """Tiles that are computed with one another share one layout, the loosest that any of their instructions demands."""
    groups: networkx.utils.UnionFind[Buffer] = networkx.utils.UnionFind()
    demands = []
    for instruction in instructions:
        widest = max(buffer.elements for buffer in instruction.buffers)
        alike = [buffer for buffer in instruction.buffers if buffer.elements == widest]
        if instruction.name not in ("trans", "split", "join", "deinterleave"):
            groups.union(*alike)
        demands += [(buffer, instruction.layout) for buffer in alike]
    loosest: dict[Buffer, Layout] = {}
    for layout in ("rows", "slots"):
        loosest |= {groups[buffer]: layout for buffer, demanded in demands if demanded == layout}
    return {buffer: loosest.get(groups[buffer], "dense") for buffer in groups}


def _allocations(program: NpuProgram) -> list[Allocation]:
    placed = list(program.body.instructions())
    instructions = [instruction for instruction, _ in placed]
    layout = _layouts(instructions)
    first, last, owner = _lifetimes(program.body, instructions)
    pinned = {*owner, *owner.values()}

    def size(buffer: Buffer) -> int:
        wide_bits = buffer.element == "i1" and buffer.shape[-1] >= 8 and layout.get(buffer) == "rows"
        whole = buffer.bytes("dense" if wide_bits else layout.get(buffer, "dense"))
        return whole // 2 if program.shared_by_two and buffer.memory == "ub" and whole > 64 else whole

    allocations: dict[Buffer, Allocation] = {}
    for at, (instruction, block) in enumerate(placed):
        output = instruction.output
        padded = output and size(output) > output.bytes() and instruction.name == "cast"
        if output and output not in pinned and instruction.in_place and not padded:
            dying = [b for b in instruction.inputs if last[b] == at and b not in pinned and size(b) >= size(output)]
            if reusable := [buffer for buffer in dying if buffer.elements == output.elements]:
                owner[output] = owner.get(reusable[0], reusable[0])
        for buffer in (*instruction.buffers, *filter(None, [instruction.scratch])):
            root = owner.get(buffer, buffer)
            known = allocations.get(root) or Allocation(root, size(root), first.get(root, at), at)
            copied = instruction.unit == "copy" and buffer is instruction.buffers[-1 if instruction.output else 0]
            overlaps = buffer.memory == "l1" or (buffer.memory == "ub" and not program.has_cube)
            doubled = copied and overlaps and block is not program.body and buffer not in pinned
            end = max(known.last, last.get(buffer, at))
            allocations[root] = Allocation(
                root, known.bytes, known.first, end, known.copied or copied, known.doubled or doubled
            )
    return list(allocations.values())


def _lifetimes(
    body: Body, instructions: list[Instruction]
) -> tuple[dict[Buffer, int], dict[Buffer, int], dict[Buffer, Buffer]]:
    """Each buffer's first and last instruction, and the carried buffer into which a loop's result is written."""
    position = {instruction: at for at, instruction in enumerate(instructions)}
    first: dict[Buffer, int] = {}
    uses: dict[Buffer, list[int]] = {}
    for at, instruction in enumerate(instructions):
        for buffer in instruction.buffers:
            first.setdefault(buffer, at)
            uses.setdefault(buffer, []).append(at)
    last = {buffer: positions[-1] for buffer, positions in uses.items()}
    owner: dict[Buffer, Buffer] = {}
    loops = [item for item in body.items if isinstance(item, Body)]
    for loop in loops:
        loops += [item for item in loop.items if isinstance(item, Body)]
        inside = [position[instruction] for instruction, _ in loop.instructions()]
        if not inside:
            continue
        start, end = inside[0], inside[-1]
        for buffer, positions in uses.items():
            if first[buffer] < start and any(start <= at <= end for at in positions):
                last[buffer] = max(last[buffer], end)
        for carried, following in loop.carried.items():
            owner.setdefault(carried, carried)
            last[carried], last[following] = max(last[carried], end), max(last[following], end)
            if start <= first[following] and not any(first[following] < at <= end for at in uses[carried]):
                owner.setdefault(following, carried)
    return first, last, owner


def _first_fit(allocations: list[Allocation], double: bool) -> Demand:
    """The vendor's order: buffers that are copied come first, scalars last. Gaps between neighbours count."""
    placed: list[tuple[int, int, Allocation]] = []
    for allocation in sorted(
        allocations, key=lambda allocation: (allocation.buffer.elements == 1, not allocation.copied)
    ):
        for _ in range(2 if double and allocation.doubled else 1):
            offset = 0
            for start, end, other in placed:
                if other.first <= allocation.last and allocation.first <= other.last:
                    if start >= offset + allocation.bytes:
                        break
                    offset = max(offset, end)
            placed.append((offset, offset + allocation.bytes, allocation))
            placed.sort(key=lambda place: place[0])
    moments = [[a for _, _, a in placed if a.first <= born.first <= a.last] for born in allocations]
    fullest = max(moments, key=lambda live: sum(allocation.bytes for allocation in live), default=[])
    largest_first = sorted(fullest, key=lambda allocation: -allocation.bytes)
    return Demand(max((end for _, end, _ in placed), default=0), tuple(largest_first))
