"""A Triton kernel's definition, and the Python that launches it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import torch

from kernelpro.compiler.backends.triton.ops import HELPERS
from kernelpro.compiler.backends.triton.printer import TritonPrinter
from kernelpro.compiler.ir.expr import Constant, Expr, Scalar
from kernelpro.compiler.ir.index import ONE, Atom, Axis, Poly, product
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.patches import Patch
from kernelpro.compiler.ir.plan import Schedule
from kernelpro.compiler.ir.quantiles import Quantile
from kernelpro.compiler.ir.windows import VECTOR
from kernelpro.compiler.loops.contraction import round_before_subtracting
from kernelpro.compiler.loops.conversions import cheaper_conversions
from kernelpro.compiler.loops.divisors import Divisor
from kernelpro.compiler.loops.epilogue import HALF_BLOCK_N, can_slice, slice_epilogue
from kernelpro.compiler.loops.hoist import hoist
from kernelpro.compiler.loops.indices import lower_indices
from kernelpro.compiler.loops.ir import BLOCK, BLOCK_K, BLOCK_M, BLOCK_N, LAUNCH, PROGRAM_ID, Builtin, Descriptor
from kernelpro.compiler.loops.k_steps import k_blocks, k_step
from kernelpro.compiler.loops.matmul import K_STEP
from kernelpro.compiler.loops.merge import merge_loops
from kernelpro.compiler.loops.offsets import is_narrow
from kernelpro.compiler.loops.peel import pays_to_peel, peel_edges
from kernelpro.compiler.loops.register_operands import through_registers
from kernelpro.compiler.loops.repeats import load_once
from kernelpro.compiler.loops.statements import Statement
from kernelpro.compiler.loops.tiles import tile_program
from kernelpro.compiler.loops.tma import use_tma, use_tma_stores
from kernelpro.compiler.passes.merging import MOST_LOADS
from kernelpro.compiler.passes.split_reductions import FEW_TOKENS, few_tokens
from kernelpro.compiler.tuning.schedules import is_read_again, scheduled_patch, shaped
from kernelpro.compiler.wrapper.docstrings import docstring, formula
from kernelpro.compiler.wrapper.forward import Forward
from kernelpro.compiler.wrapper.functions import Printed
from kernelpro.compiler.wrapper.launcher import Launcher, NameOf
from kernelpro.compiler.wrapper.naming import KernelNames
from kernelpro.compiler.wrapper.text import Names, Numbered, bracketed, call_lines, indented

LAUNCH_OPTIONS = ("grid", "warmup", "debug", "num_warps", "num_stages", "sanitize_overflow")  # no parameter may be one
RESERVED = (
    *HELPERS,
    *LAUNCH_OPTIONS,
    "WIDE",
    *(x.name for x in (PROGRAM_ID, LAUNCH, BLOCK, BLOCK_M, BLOCK_N, BLOCK_K)),
)
RESERVED += tuple(x + f"_{n}" * (n > 1) for x in (BLOCK_K.name, K_STEP, "RUN") for n in range(1, MOST_LOADS))


class TritonForward(Forward):
    printer_type: ClassVar[type[TritonPrinter]] = TritonPrinter
    contracts: ClassVar[bool] = True  # a product and a sum may become one fused multiply-add

    def print_kernel(self, given: Kernel, names: KernelNames) -> Printed:
        schedule = self._unlimited(given, self.schedule_of(given))
        kernel, patch = shaped(given, schedule), scheduled_patch(given, schedule)
        is_wide, growing = self.index_width(kernel, [axis.extent for axis in (*kernel.rows, kernel.col) if axis])
        statements = self._statements(kernel, schedule, names, is_wide)
        numbered = self.printer_type(Numbered(), lambda _: "")  # it learns the parameters, and their order

        memories = self.steps.memories(kernel)

        def source(name: str, name_of: NameOf | None) -> str:
            printer = self.printer_type(Names(RESERVED), name_of) if name_of else numbered
            printer.stages, printer.is_scan = schedule.num_stages, bool(given.recurrence and not given.launched_step)
            body = printer.lines(statements)
            self.functions.called |= printer.called
            parameters = [*(printer.pointer(x) for x in memories), *printer.descriptors.values()]
            parameters += [LAUNCH.name] * bool(kernel.launched_step)
            parameters += [
                printer.numbers[x] + self._annotation(x, given, is_wide) for x in self._numbers(printer, given)
            ]
            constants = [*(x.name for x in _blocks(kernel)), *printer.divisors.values(), *["WIDE"] * bool(growing)]
            # `debug` would turn it on; it is a parameter too so that torch.compile takes the launch.
            constants += ["sanitize_overflow"] * kernel.asserts
            header = call_lines(f"def {name}(", [*parameters, *(f"{x}: tl.constexpr" for x in constants)], "):", 0)
            decorator = "@triton.jit(debug=True)  # or Triton drops assertions" if kernel.asserts else "@triton.jit"
            decorator += f'(do_not_specialize=["{LAUNCH.name}"])' * bool(kernel.launched_step)
            opening = [
                *(docstring(formula(given, names)) if name_of else ()),
                *_prologue(printer, is_wide, bool(growing)),
            ]
            return "\n".join([decorator, *header, *indented([*opening, *body])])

        def write_launch(text: Launcher, function: str) -> None:
            block_m, block_n = self._tile(text, kernel, schedule)
            block_k, warps, stages = map(str, (schedule.block_k, schedule.num_warps, schedule.num_stages))
            if (
                schedule.for_many_tokens
                and (tokens := few_tokens(given))
                and not all(map(self.is_constant, tokens.atoms))
            ):
                few = ", ".join([block_m, block_n, block_k, warps, stages])
                block_m, block_n, block_k, warps, stages = chosen = "block_m", "block_n", "block_k", "warps", "stages"
                choice = f"({few}) if {text.size(tokens)} <= {FEW_TOKENS} else {schedule.for_many_tokens}"
                text.lines.append(f"{', '.join(chosen)} = {choice}")
            sizes: dict[Expr, str] = {
                BLOCK: block_m,
                BLOCK_M: block_m,
                BLOCK_N: block_n,
                HALF_BLOCK_N: f"{block_n} // 2",
                **{block: str(k_step(kernel, dot, schedule.block_k)) for dot, block in k_blocks(kernel).items()},
                BLOCK_K: block_k,
            }
            divisors = {x: _divisor(text, x, sizes[Builtin(x.block)]) for x in numbered.divisors}
            # TMA's indices have 32 bits, and it masks no step that ends before its block does.
            by_pointer = ["wide"] * bool(growing)
            by_pointer += [f"{size} < {sizes[Builtin(x.block)]}" for x, size in divisors.items() if x.name == K_STEP]
            arguments, descriptors = list(map(text.pointer, memories)), list[str]()
            arguments += [_described(text, tiles, sizes, by_pointer, descriptors) for tiles in numbered.descriptors]
            arguments += [LAUNCH.name] * bool(kernel.launched_step)
            for x in self._numbers(numbered, given):
                is_float = isinstance(x, Scalar) and x.type.is_floating_point
                arguments.append(
                    f"{'float' if is_float else 'int'}({text.scalar(x)})" if isinstance(x, Scalar) else text.atom(x)
                )
            arguments += [f"{block.name}={sizes[block]}" for block in _blocks(kernel)]
            arguments += [f"{numbered.divisors[x]}={size}" for x, size in divisors.items()]
            arguments += ["WIDE=wide"] * bool(growing)
            arguments += [f"num_warps={warps}", *[f"num_stages={stages}"] * bool(kernel.dots)]
            arguments += ["sanitize_overflow=False"] * kernel.asserts
            programs, most = _programs(text, kernel, patch, block_m, block_n), schedule.persistent_programs
            text.lines += call_lines("wide = is_wide(", list(map(text.size, growing))) if growing else []
            text.lines += descriptors
            text.lines.append(f"grid = ({f'min({programs}, {most})' if most else programs},)")
            if step := kernel.launched_step:
                launches = text.size(step.extent)
                text.lines.append(f"for {LAUNCH.name} in range({launches}):")
                text.lines += indented(call_lines(f"{function}[grid](", arguments, indent=8))
            else:
                text.lines += call_lines(f"{function}[grid](", arguments)

        return Printed(source, write_launch)

    def row_tiles(self, kernel: Kernel) -> Poly:
        patch = scheduled_patch(kernel, self.schedule_of(kernel))
        return product(patch.counts) if patch else super().row_tiles(kernel)

    def _statements(self, kernel: Kernel, schedule: Schedule, names: KernelNames, is_wide: bool) -> list[Statement]:
        program = merge_loops(tile_program(kernel, schedule, self.steps, is_wide))
        if schedule.sliced and can_slice(kernel):
            program = slice_epilogue(program, kernel)
        if schedule.tma and not is_wide:
            program = use_tma(program)
        if schedule.tma_stores and can_slice(kernel) and not is_wide:
            program = use_tma_stores(program)
        if self.program.features.wgmma and kernel.dots and kernel.col and not (kernel.chains or kernel.recurrence):
            program = through_registers(program, kernel.col, schedule.block_n)
        if schedule.peeled and pays_to_peel(kernel, is_looped=bool(kernel.across) and not schedule.resident):
            program = peel_edges(program, kernel)
        elif schedule.unpacked:
            program = load_once(cheaper_conversions(program))
        if self.contracts:
            program = round_before_subtracting(program)
        return hoist(lower_indices(program, names, lambda atom: is_wide and is_narrow(atom, kernel)), names)

    def _numbers(self, printer: TritonPrinter, kernel: Kernel) -> list[Atom | Scalar]:
        return sorted(printer.numbers, key=lambda number: self._is_constexpr(number, kernel))

    def _is_constexpr(self, number: Atom | Scalar, kernel: Kernel) -> bool:
        """Triton notes by itself that an argument is a multiple of 16, which is enough for wide loads."""
        if isinstance(number, Scalar) or not self.is_constant(number):
            return False
        return kernel.key in self.specialised or number.poly.hint % 16 != 0

    def _annotation(self, number: Atom | Scalar, kernel: Kernel, is_wide: bool) -> str:
        if isinstance(number, Scalar):
            return ": tl.float64" * (number.type == torch.float64)
        return ": tl.constexpr" if self._is_constexpr(number, kernel) else ": tl.int64" * is_wide

    def _unlimited(self, kernel: Kernel, schedule: Schedule) -> Schedule:
        """A resident row limits its length. Along a batch that must not be, and there a loop costs no more."""
        if not (kernel.col and schedule.resident) or kernel.must_reside:
            return schedule
        may_grow = not self.compiled_in.issuperset(self.program.sizes.needs(kernel.col.extent))
        is_plain = not is_read_again(kernel) and all(
            not isinstance(loop, Quantile) and loop.kind == "sum" for loop in kernel.across
        )
        return replace(schedule, resident=False) if may_grow and (is_plain or kernel.row.extent is ONE) else schedule

    def _tile(self, text: Launcher, kernel: Kernel, schedule: Schedule) -> tuple[str, str]:
        """Shorter rows than the schedule was made for get a tile with more of them."""
        if not kernel.col or kernel.is_chunked_scan or (kernel.dots and not schedule.resident):
            return str(schedule.block_m), str(schedule.block_n)
        width = kernel.col.extent
        if schedule.resident:
            most = max(2 * schedule.block_n, 256 if kernel.dots else 16384)
            self.limits[width] = min(self.limits.get(width, most), most)
        if width.is_constant:
            return str(schedule.block_m), str(schedule.block_n)
        whole = text.size(width)
        whole = f"next_power_of_2({f'cdiv({whole}, {schedule.held_steps})' if schedule.held_steps else whole})"
        whole = f"max({VECTOR}, {whole})" if schedule.shifted else whole
        if kernel.dots:
            return str(schedule.block_m), f"max(16, {whole})"
        elements = schedule.block_m * schedule.block_n
        text.lines += [
            f"block_n = {whole if schedule.resident else f'min({schedule.block_n}, {whole})'}",
            f"block_m = max(1, {elements} // block_n)" if schedule.resident else f"block_m = {elements} // block_n",
        ]
        return "block_m", "block_n"


def _described(
    text: Launcher, tiles: Descriptor, sizes: Mapping[Expr, str], by_pointer: list[str], lines: list[str]
) -> str:
    """The variable that has the descriptor. The lines that make it are added to `lines`."""
    name = text.names.fresh(f"{text.pointer(tiles.tensor)}_desc")
    block = [x.text if isinstance(x, Constant) else sizes[x] for x in tiles.block]
    lists = (["-1", *map(text.size, tiles.sizes)], map(text.size, tiles.strides), block)
    arguments = [text.pointer(tiles.tensor), *(f"[{', '.join(x)}]" for x in lists)]
    unless = " or ".join([*by_pointer, *map(text.size, tiles.remainders)])
    lines += call_lines(f"{name} = {f'None if {unless} else ' * bool(unless)}tma_descriptor(", arguments)
    return name


def _programs(text: Launcher, kernel: Kernel, patch: Patch | None, block_m: str, block_n: str) -> str:
    if kernel.row_group:
        return text.size(kernel.row_group.extent)

    def tiles(axis: Axis, block: str) -> str:
        size = text.size(axis.extent)
        return bracketed(size) if block == "1" or axis.extent is ONE else f"cdiv({size}, {block})"

    counts = [tiles(axis, "1") for axis in (*kernel.batch, *kernel.phases)]
    if kernel.groups:
        counts.append(f"({tiles(kernel.row, block_m)} + {text.size(kernel.groups.axis.extent)})")
    elif patch:
        counts += [bracketed(text.size(count)) for count in patch.counts]
    elif not kernel.parts:
        counts.append(tiles(kernel.row, block_m))
    elif not kernel.loops_over_rows:
        each = [tiles(row, block_m) for row in kernel.rows]
        text.lines += [f"row_tiles {'+=' if number else '='} {count}" for number, count in enumerate(each)]
        counts.append("row_tiles")
    counts += [tiles(kernel.col, block_n)] if kernel.col and not kernel.spans_columns else []
    return " * ".join(count for count in counts if count != "1") or "1"


def _blocks(kernel: Kernel) -> tuple[Builtin, ...]:
    steps = sorted(set(k_blocks(kernel).values()), key=lambda block: block.name)
    return (BLOCK_M, BLOCK_N, *steps) if kernel.col else (BLOCK,)


def _divisor(text: Launcher, divisor: Divisor, block: str) -> str:
    return f"common_divisor({block}, {', '.join(map(text.size, divisor.sizes))})"


def _prologue(printer: TritonPrinter, is_wide: bool, may_widen: bool) -> list[str]:
    """Under `WIDE` the program id and the sizes have 64 bits, and so has all that is made of them."""
    has_id = PROGRAM_ID in printer.builtins
    lines = [f"{PROGRAM_ID.name} = tl.program_id(0){'.to(tl.int64)' * is_wide}"] * has_id
    sizes = [PROGRAM_ID.name] * has_id + [name for x, name in printer.numbers.items() if not isinstance(x, Scalar)]
    lines += ["if WIDE:"] * bool(may_widen and sizes)
    while may_widen and sizes:
        count = max(n for n in range(1, len(sizes) + 1) if n == 1 or len(", ".join(sizes[:n])) <= 36)
        names, sizes = ", ".join(sizes[:count]), sizes[count:]
        casts = f"[tl.cast(n, tl.int64) for n in ({names})]" if count > 1 else f"tl.cast({names}, tl.int64)"
        lines.append(f"    {names} = {casts}")
    floats = [name for x, name in printer.numbers.items() if isinstance(x, Scalar) and x.type == torch.float32]
    remark = "  # under torch.compile a float arrives as float64"
    return lines + [f"{x} = tl.cast({x}, tl.float32){remark * (x == floats[0])}" for x in floats]
