"""The NPU's limits and preferences, one small rule each. An error is something that does not compile or launch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy

from kernelpro.hardware.ascend import CUBE_SIDE
from kernelpro.profilers.estimate.sample_points import Points
from kernelpro.profilers.readers.ttir import TtirOp, Type
from kernelpro.records import Finding, Severity
from kernelpro.tools.npu.addresses import Pattern, Unknown
from kernelpro.tools.npu.latency import Latency
from kernelpro.tools.npu.lowering import combiner, function_name
from kernelpro.tools.npu.npu_launch import NpuLaunch
from kernelpro.tools.npu.npu_program import BLOCK_BYTES, Memory
from kernelpro.tools.npu.planner import Demand

ALIGNED_BYTES = 512  # of a global address, for full bandwidth
FULL_COPY_BYTES = 16 * 1024
EXACT_IN_FP32 = 2**24
MEMORY_NAMES = {"ub": "the Unified Buffer", "l1": "L1", "l0c": "L0C"}
DOT_TYPES = ("i8", "f16", "bf16", "f32")
ASCEND_LIBDEVICE = (
    *("log1p", "log10", "expm1", "pow", "fmod", "trunc", "round", "nearbyint", "tan", "atan"),
    *("atan2", "asin", "acos", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "isinf"),
    *("isnan", "signbit", "copysign", "ilogb", "ldexp", "nextafter", "hypot", "erfinv", "lgamma", "cyl_bessel_i0"),
)
UNSUPPORTED_OPS = {
    "tt.dot_scaled": "tl.dot_scaled",
    "tt.elementwise_inline_asm": "inline assembly",
    "tt.descriptor_gather": "a descriptor's gather",
    "tt.descriptor_scatter": "a descriptor's scatter",
}


@dataclass(frozen=True)
class Seen:
    message: str
    fix: str
    line: int | None = None
    saving_ms: float | None = None


Check = Callable[[NpuLaunch, Latency], Iterator[Seen]]
RULES: dict[str, tuple[Severity, Check]] = {}


def rule(name: str, severity: Severity) -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        RULES[name] = severity, check
        return check

    return register


def findings(kernel: NpuLaunch, time: Latency) -> Iterator[Finding]:
    """The first thing that each rule sees."""
    for name, (severity, check) in RULES.items():
        if seen := next(check(kernel, time), None):
            where = f"{kernel.launch.name}, line {seen.line}" if seen.line else kernel.launch.name
            message = f"{where}: {seen.message} (simulated {kernel.target.name})."
            yield Finding(name, severity, message, seen.fix, kernel.launch.name, seen.saving_ms)


def _overflow(kernel: NpuLaunch, memory: Memory, fix: str) -> Iterator[Seen]:
    demand, limit = kernel.memory.single[memory], kernel.capacity[memory]
    if demand.bytes > limit:
        factor = 2 ** math.ceil(math.log2(demand.bytes / limit))
        message = f"needs {demand.bytes:,} bytes of {MEMORY_NAMES[memory]}, which holds {limit:,}; {_largest(demand)}"
        yield Seen(message, fix.format(factor=factor), demand.at_peak[0].buffer.line)


def _largest(demand: Demand) -> str:
    tiles = [
        f"{_shape(held.buffer.shape)} {held.buffer.element} from line {held.buffer.line} ({held.bytes:,} bytes)"
        for held in demand.at_peak[:3]
    ]
    return f"the largest tiles at the peak are {', '.join(tiles)}"


def _shape(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def _ops(kernel: NpuLaunch, *names: str) -> Iterator[TtirOp]:
    return (op for op in kernel.function.walk() if op.name in names)


def _accesses(kernel: NpuLaunch, pattern: Pattern) -> Iterator[tuple[TtirOp, Type]]:
    accesses = kernel.addresses.accesses.values()
    return ((access.op, access.pointer.type) for access in accesses if access.pattern == pattern)


@rule("ub-overflow", "error")
def unified_buffer(kernel: NpuLaunch, time: Latency) -> Iterator[Seen]:
    return _overflow(kernel, "ub", "Make the tile {factor} times smaller, and loop over the sub-tiles in each program.")


@rule("l1-overflow", "error")
def operands(kernel: NpuLaunch, time: Latency) -> Iterator[Seen]:
    return _overflow(kernel, "l1", "Make the step along K {factor} times smaller.")


@rule("l0c-overflow", "error")
def accumulators(kernel: NpuLaunch, time: Latency) -> Iterator[Seen]:
    return _overflow(kernel, "l0c", "Make the output tile {factor} times smaller: 128 x 256 is the most, in all.")


@rule("grid-limit", "error")
def grid(kernel: NpuLaunch, time: Latency) -> Iterator[Seen]:
    if kernel.launch.programs > kernel.chip.max_programs:
        counted = f"{_shape(kernel.launch.grid)} = {kernel.launch.programs:,}"
        line = next((op.line for op in _ops(kernel, "tt.get_program_id")), None)
        fix = (
            f"Launch {kernel.cores} programs that loop: for tile in range(tl.program_id(0), tiles, tl.num_programs(0))."
        )
        yield Seen(f"the grid has {counted} programs, and the limit is {kernel.chip.max_programs:,}", fix, line)


@rule("unsupported-dtype", "error")
def types(kernel: NpuLaunch, time: Latency) -> Iterator[Seen]:
    for op in kernel.function.walk():
        for value in (*op.results, *op.operands):
            if value.type.element == "f64" or value.type.element.startswith("f8"):
                name = "fp64" if value.type.element == "f64" else "fp8"
                yield Seen(f"uses {name}; the NPU's floats have 16 or 32 bits", "Use fp32, fp16 or bf16.", op.line)
    for op in _ops(kernel, "tt.dot"):
        if (element := op.operands[0].type.element) not in DOT_TYPES:
            yield Seen(f"tl.dot on {element}; it takes int8, fp16, bf16 or fp32", "Cast the operands.", op.line)
        if (precision := op.attribute("inputPrecision")) not in (None, "ieee"):
            yield Seen(f"tl.dot asks for {precision}, which the NPU lacks", 'Pass input_precision="ieee".', op.line)


@rule("single-buffered", "warning")
def double_buffering(kernel: NpuLaunch, time: Latency) -> Iterator[Seen]:
    for memory, limit in kernel.capacity.items():
        if (demand := kernel.memory.double[memory]).bytes > limit and not kernel.overflows:
            yield Seen(
                f"double buffering needs {demand.bytes:,} bytes of {MEMORY_NAMES[memory]}, which holds {limit:,}; "
                "compiler 1.2.0 then runs copies and arithmetic in turn, and 1.1.0 fails",
                "Halve the tile that the loop loads.",
                demand.at_peak[0].buffer.line,
                sum(time.units_ms.values()) - max(time.units_ms.values()),
            )


@rule("unsupported-op", "warning")
def operations(kernel: NpuLaunch, time: Latency) -> Iterator[Seen]:
    for op in kernel.function.walk():
        wide_atomic = op.name == "tt.atomic_rmw" and op.operands[1].type.element == "i64"
        if what := UNSUPPORTED_OPS.get(op.name) or (wide_atomic and "an int64 atomic"):
            yield Seen(f"Triton-Ascend lists {what} as unsupported", "Write it with plain loads and ops.", op.line)
        elif op.name == "tt.reduce" and combiner(op) == "custom":
            message = "this reduction has a combine function of several ops, which the vendor's compiler refuses"
            yield Seen(message, "Use tl.sum, tl.max or tl.argmax, in two passes if need be.", op.line)
        elif op.name == "tt.extern_elementwise" and function_name(op) not in ASCEND_LIBDEVICE:
            message = f"the NPU's libdevice has no {function_name(op)}"
            yield Seen(message, "Use tl's own function, such as tl.exp or tl.erf.", op.line)


@rule("libdevice-import", "info")
def libdevice(kernel: NpuLaunch, time: Latency) -> Iterator[Seen]:
    for op in _ops(kernel, "tt.extern_elementwise"):
        message = f"libdevice.{function_name(op)} compiles on the NPU only if it is triton.language.extra.ascend's"
        yield Seen(message, "Import that libdevice, and upstream's on ImportError.", op.line)


@rule("scalar-access", "warning")
def scalar_access(kernel: NpuLaunch, time: Latency) -> Iterator[Seen]:
    for op, tile in _accesses(kernel, "scalar"):
        yield Seen(
            f"the offsets along the last axis have no constant step, so {tile.elements:,} elements move one by one",
            "Keep //, % and loaded indices off the last axis: mask instead of wrapping, and take rows from the grid.",
            op.line,
            time.units_ms.get("scalar"),
        )


@rule("strided-access", "warning")
def strided_access(kernel: NpuLaunch, time: Latency) -> Iterator[Seen]:
    for op, tile in _accesses(kernel, "strided"):
        stride = kernel.addresses.accesses[op].stride
        step = "is not known to be 1" if stride is Unknown.RUNTIME else f"is {stride}"
        yield Seen(
            f"the last axis's stride {step}, so each {tile.element_bytes}-byte element takes {BLOCK_BYTES} bytes",
            "Put the contiguous axis last, and rearrange the tile with tl.trans or tl.split.",
            op.line,
            time.units_ms.get("copy", 0) / 2,
        )


@rule("scalar-fallback", "warning")
def scalar_fallback(kernel: NpuLaunch, time: Latency) -> Iterator[Seen]:
    for instruction, _ in kernel.program.body.instructions():
        largest = max(instruction.buffers, key=lambda buffer: buffer.elements)
        if instruction.unit == "scalar" and instruction.name not in ("load", "store") and largest.elements >= 256:
            yield Seen(
                f"{instruction.name} on {largest.elements:,} {largest.element} values has no vector instruction",
                "Keep int64 and % to scalars, compute tiles in int32 or fp32, and do not scan along the last axis.",
                instruction.origin.line,
                time.units_ms["scalar"],
            )


@rule("padded-tile", "warning")
def padding(kernel: NpuLaunch, time: Latency) -> Iterator[Seen]:
    for op, tile in _accesses(kernel, "contiguous"):
        if tile.elements >= 256 and not kernel.addresses.accesses[op].dense:
            width = [size for size in tile.shape if size > 1][-1] * tile.element_bytes
            if width < BLOCK_BYTES:
                message = f"rows of {width} bytes are padded to {BLOCK_BYTES}, in a {_shape(tile.shape)} tile"
                yield Seen(message, "Put the long axis last, or load the tile flat.", op.line)


@rule("computed-mask", "warning")
def masks(kernel: NpuLaunch, time: Latency) -> Iterator[Seen]:
    for op, access in kernel.addresses.accesses.items():
        if access.computed_mask and not access.range_mask:
            work = "load the whole tile, in bounds or not" if access.stored is None else "load, select and store back"
            message = f"this mask is not a range, so the core must {work} ({access.pointer.type.elements:,} elements)"
            yield Seen(message, "Mask with `offsets < n` or `offsets >= k` alone, and tl.where for the rest.", op.line)


@rule("idle-cores", "warning")
def too_few_programs(kernel: NpuLaunch, time: Latency) -> Iterator[Seen]:
    programs, cores = kernel.launch.programs, kernel.cores
    if programs * 2 <= cores and time.time_ms * 1e3 > kernel.target.launch_us:
        message = f"{programs} programs leave {cores - programs} of {cores} cores idle"
        yield Seen(message, f"Split the work among {cores} programs.", None, time.time_ms * (1 - programs / cores))


@rule("surplus-programs", "warning")
def too_many_programs(kernel: NpuLaunch, time: Latency) -> Iterator[Seen]:
    programs, cores = kernel.launch.programs, kernel.cores
    if 4 * cores < programs <= kernel.chip.max_programs:
        message = (
            f"{programs:,} programs run on {cores} cores in {math.ceil(programs / cores):,} waves, each started anew"
        )
        yield Seen(message, f"Launch {cores} programs that each loop over their tiles.", None, time.starts_ms)


@rule("no-overlap", "info")
def overlap(kernel: NpuLaunch, time: Latency) -> Iterator[Seen]:
    if not any(_ops(kernel, "scf.for", "scf.while")) and time.time_ms * 1e3 > kernel.target.launch_us:
        waiting = sum(time.units_ms.values()) - max(time.units_ms.values(), default=0)
        message = f"with 0 loops, copies and arithmetic run in turn, which costs about {waiting:.3g} ms"
        yield Seen(
            message, "Loop over sub-tiles, so that the next one loads while this one is computed.", None, waiting
        )


@rule("small-copies", "info")
def copy_size(kernel: NpuLaunch, time: Latency) -> Iterator[Seen]:
    main = max(kernel.footprint.accesses, key=lambda access: access.bytes, default=None)
    if main and main.executions * kernel.launch.programs > 4 * kernel.cores:
        size = main.tile.elements * main.tile.element_bytes
        if size < FULL_COPY_BYTES:
            message = f"its main copy moves {size:,} bytes, and full bandwidth takes {FULL_COPY_BYTES:,}"
            yield Seen(message, "Take more rows or a longer tile in each step.", main.place.op.line)


@rule("unaligned-access", "info")
def alignment(kernel: NpuLaunch, time: Latency) -> Iterator[Seen]:
    first_programs = numpy.arange(min(4, kernel.launch.programs))
    points = Points(kernel.launch, kernel.function, first_programs, numpy.zeros((1, len(first_programs))))
    for op, tile in _accesses(kernel, "contiguous"):
        if tile.elements * tile.element_bytes >= ALIGNED_BYTES and not tile.descriptor:
            addresses = points[op.operands[0]]
            one_copy = kernel.addresses.accesses[op].dense
            starts = (addresses.reshape(len(addresses), -1) if one_copy else addresses)[..., 0]
            if (aligned := math.gcd(ALIGNED_BYTES, *starts.ravel().tolist())) < ALIGNED_BYTES:
                message = f"copies start at multiples of {aligned} bytes, and full bandwidth takes {ALIGNED_BYTES}"
                yield Seen(message, f"Pad rows to a multiple of {ALIGNED_BYTES} bytes, or load flat.", op.line)


@rule("cube-padding", "info")
def cube_tiles(kernel: NpuLaunch, time: Latency) -> Iterator[Seen]:
    for dot in kernel.footprint.dots:
        if min(dot.m, dot.n, dot.k) < CUBE_SIDE:
            message = f"a {dot.m} x {dot.n} x {dot.k} matmul is rounded up to sides of {CUBE_SIDE}"
            yield Seen(message, f"Use multiples of {CUBE_SIDE}, or multiply and sum without tl.dot.", dot.place.op.line)


@rule("costly-maximum", "info")
def maximum(kernel: NpuLaunch, time: Latency) -> Iterator[Seen]:
    for op in _ops(kernel, "arith.maxnumf", "arith.minnumf"):
        if (tile := op.results[0].type).elements >= 1024:
            message = f"ignoring NaN here takes up to three more tiles of {tile.bytes:,} bytes"
            yield Seen(message, "Pass propagate_nan=tl.PropagateNan.ALL, as PyTorch does.", op.line)


@rule("atomic-result", "warning")
def atomic_results(kernel: NpuLaunch, time: Latency) -> Iterator[Seen]:
    used = {operand for op in kernel.function.walk() for operand in op.operands}
    for op in _ops(kernel, "tt.atomic_rmw"):
        if op.results[0] in used:
            message = "the value that this atomic returns takes a lock across cores, and is reported to be unreliable"
            yield Seen(message, "Store one partial result for each core, and reduce them in a second kernel.", op.line)


@rule("inexact-division", "warning")
def integer_division(kernel: NpuLaunch, time: Latency) -> Iterator[Seen]:
    ends = Points(kernel.launch, kernel.function, numpy.array([kernel.launch.programs - 1]), numpy.full((1, 1), 0.999))
    for instruction, _ in kernel.program.body.instructions():
        op = instruction.origin
        is_division = op.name == "arith.divsi" and instruction.name == "div" and instruction.unit == "vector"
        if is_division and (largest := int(ends[op.operands[0]].max())) > EXACT_IN_FP32:
            message = f"// on an int32 tile goes through fp32, exact up to {EXACT_IN_FP32:,}, and gets {largest:,}"
            yield Seen(message, "Divide scalars, or keep the tile's values small.", op.line)
