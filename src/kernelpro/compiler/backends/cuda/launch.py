"""A CUDA kernel's definition, and the Python that launches it."""

from __future__ import annotations

import torch

from kernelpro.compiler.backends.cuda import packs
from kernelpro.compiler.backends.cuda.gemm import Operand, operands, with_one_batch_axis
from kernelpro.compiler.backends.cuda.ops import RESERVED, TYPES, held_as
from kernelpro.compiler.backends.cuda.printer import CudaPrinter
from kernelpro.compiler.backends.cuda.schedules import HELD_VALUES, is_strided, threads_in_row
from kernelpro.compiler.backends.cuda.threads import BATCH, FIRST, ROW, STOP, SUMS, ThreadLowering
from kernelpro.compiler.ir.expr import Scalar, Tensor, compute_type
from kernelpro.compiler.ir.index import ONE, ZERO, Atom
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.plan import Schedule
from kernelpro.compiler.loops.contraction import round_before_subtracting
from kernelpro.compiler.loops.hoist import hoist
from kernelpro.compiler.loops.indices import lower_indices
from kernelpro.compiler.loops.offsets import NARROW_LIMIT
from kernelpro.compiler.wrapper.docstrings import formula
from kernelpro.compiler.wrapper.forward import Forward
from kernelpro.compiler.wrapper.functions import Printed
from kernelpro.compiler.wrapper.launcher import Launcher, NameOf
from kernelpro.compiler.wrapper.naming import KernelNames
from kernelpro.compiler.wrapper.text import Names, Numbered, bracketed, call_lines, filled_lines, indented

GEMM_PARAMETERS = [
    "const __grid_constant__ TensorMap a_map",
    "const __grid_constant__ TensorMap b_map",
    "GemmSizes sizes",
]
CUTE_TYPES = {torch.bfloat16: "cute::bfloat16_t", torch.float16: "cute::half_t"}


class CudaForward(Forward):
    def print_kernel(self, given: Kernel, names: KernelNames) -> Printed:
        schedule = self.schedule_of(given)
        kernel = with_one_batch_axis(given) if given.dots else packs.shaped(given)
        width = kernel.col.extent if kernel.col else ONE
        extents = [kernel.row.extent, width] if kernel.across else [kernel.row.extent * width]
        is_wide, growing = self.index_width(kernel, extents)
        index_type = "long long" if is_wide else "Index" if growing else "int"
        lowering = ThreadLowering(kernel, schedule, self.steps)
        program = round_before_subtracting(lowering.program())
        statements = hoist(lower_indices(program, names, lambda atom: False), names)
        along_y = bool(kernel.across) and is_strided(kernel)
        first = CudaPrinter(Names(RESERVED), names, index_type, along_y)
        first.lines(statements)
        self.functions.called |= {*first.called, *["Gemm"] * bool(kernel.dots)}
        # The host defines these by name, so their names are part of the code.
        fixed = {
            x: name
            for x, name in first.numbers.items()
            if not (isinstance(x, Scalar) or is_wide) and self.is_constant(x)
        }
        pointed = [x for x in self.steps.memories(kernel) if x in first.names.given]  # not the GEMM's operands
        passed = [number for number in first.numbers if number not in fixed]

        def source(name: str, name_of: NameOf | None) -> str:
            printer = first if name_of else CudaPrinter(Numbered(), lambda _: "", index_type, along_y)
            printer.names.given.update(fixed.items())
            body = printer.lines(statements)
            parameters = [*GEMM_PARAMETERS * bool(kernel.dots), *self._pointers(printer, kernel, pointed)]
            for number in passed:
                kind = held_as(number.type) if isinstance(number, Scalar) else index_type
                parameters.append(f"{kind} {printer.numbers[number]}")
            parameters += [f"long long {FIRST.name}", f"long long {STOP.name}"] * lowering.has_tail
            bounds = "128 + 2 * TILE_M, 1" if kernel.dots else "THREADS * ROWS" if kernel.across else "THREADS"
            *listed, last = filled_lines(parameters, 114)
            lines = [
                *(f"// {line}" for line in (formula(given, names) if name_of else ())),
                f'extern "C" __global__ __launch_bounds__({bounds}) void {name}(',
                *indented([*(f"{line}," for line in listed), f"{last}) {{"]),
                *(f"  {line}" for line in (_in_gemm(kernel, body, index_type) if kernel.dots else body)),
            ]
            return "\n".join([f'{name} = r"""', *lines, "}", '"""'])

        def write_launch(text: Launcher, function: str) -> None:
            text.lines += call_lines("index_t = index_type(", list(map(text.size, growing))) if growing else []
            as_index = "index_t" if growing else "numpy.int64" if is_wide else "numpy.int32"
            arguments = [*map(text.pointer, pointed), *(_argument(text, x, as_index) for x in passed)]
            constants = {name: f"index_t({text.atom(x)})" if growing else text.atom(x) for x, name in fixed.items()}
            constants["VEC"] = self._pack_size(text, lowering)
            if matrices := kernel.dots and operands(kernel, self.steps):
                self.limits |= {x: NARROW_LIMIT for matrix in matrices for x in matrix.shape if x not in self.limits}
                call, leading = "launch_gemm(", [_operand(text, matrix) for matrix in matrices]
                sizes = {"TILE_M": schedule.block_m, "TILE_N": schedule.block_n, "STAGES": schedule.num_stages}
                constants |= {name: str(size) for name, size in sizes.items()}
            elif lowering.has_tail:
                call, leading = "launch_with_tail(", [text.size(kernel.row.extent)]
                constants["THREADS"] = str(32 * schedule.num_warps)
            else:
                call, leading = "launch(", self._grid(text, kernel, schedule, constants)
            constants |= {"Index": "index_t"} if growing else {}
            text.lines += call_lines("arguments = [", arguments, "]")
            text.lines += call_lines(
                call, [function, *leading, "arguments", *(f"{x}={y}" for x, y in constants.items())]
            )

        return Printed(source, write_launch)

    def _pointers(self, printer: CudaPrinter, kernel: Kernel, tensors: list[Tensor]) -> list[str]:
        written = set(map(self.steps.memory_of, kernel.outputs))
        restrict = "__restrict__ " * self.steps.in_place.keys().isdisjoint(kernel.outputs)
        kinds = (f"{'const ' * (x not in written)}{TYPES[self.steps.stored_type(x)]}" for x in tensors)
        return [f"{kind}* {restrict}{printer.pointer(x)}" for kind, x in zip(kinds, tensors, strict=True)]

    def _pack_size(self, text: Launcher, lowering: ThreadLowering) -> str:
        most, sizes = packs.reduced(lowering.most, list(map(self.program.sizes.resolve, lowering.multiples)))
        if most == 1:
            return "1"
        given = [x for x in dict.fromkeys(lowering.packed) if x.body is None]  # ours are fresh from the allocator
        tensors, shown = ", ".join(map(text.pointer, given)), ", ".join(map(text.size, sizes))
        units = " == ".join(map(text.atom, dict.fromkeys(lowering.units)))
        closing = f") if {units} == 1 else 1" if units else ")"
        text.lines += call_lines("vec = widest_pack(", [str(most), f"[{tensors}]", f"[{shown}]"], closing)
        return "vec"

    def _grid(self, text: Launcher, kernel: Kernel, schedule: Schedule, constants: dict[str, str]) -> list[str]:
        size, vec = text.size, constants["VEC"]
        if not kernel.across:
            count, threads = kernel.row.extent * (kernel.col.extent if kernel.col else ONE), 32 * schedule.num_warps
            constants["THREADS"] = str(threads)
            return [f"cdiv({size(count)}, {threads}{f' * {vec}' * (vec != '1')})", f"({threads},)"]
        assert kernel.col
        width, threads, rows = kernel.col.extent, threads_in_row(schedule), schedule.block_m
        constants |= {"THREADS": str(threads), "ROWS": str(rows)}
        if schedule.resident:
            constants["STEPS"] = f"cdiv({size(width)}, {threads} * {vec})"
            self.limits[width] = min(self.limits.get(width, NARROW_LIMIT), 4 * HELD_VALUES * threads)
        blocks = size(kernel.row.extent) if rows == 1 else f"cdiv({size(kernel.row.extent)}, {rows})"
        return [blocks, str((rows, threads) if is_strided(kernel) else (threads, rows))]


def _operand(text: Launcher, operand: Operand) -> str:
    name = text.pointer(operand.tensor)
    start = [] if operand.offset is ZERO else [f"{name}.storage_offset() + {bracketed(text.size(operand.offset))}"]
    return f"{name}.as_strided({', '.join([text.sizes(operand.shape), text.sizes(operand.strides), *start])})"


def _argument(text: Launcher, number: Atom | Scalar, as_index: str) -> str:
    if not isinstance(number, Scalar):
        return f"{as_index}({text.atom(number)})"
    dtype = compute_type(number.type)
    return f"numpy.{str(dtype).removeprefix('torch.')}{'_' * (dtype == torch.bool)}({text.scalar(number)})"


def _in_gemm(kernel: Kernel, epilogue: list[str], index_type: str) -> list[str]:
    parameters = [*(f"{index_type} {x.name}" for x in (BATCH, ROW, FIRST)), f"const float (&{SUMS.name})[8]"]
    shape = f"{CUTE_TYPES[kernel.dots[0].operand_type]}, TILE_M, TILE_N, STAGES, A_K_MAJOR, B_K_MAJOR"
    return [
        f"const auto epilogue = [&]({', '.join(parameters)}) {{",
        *(f"  {line}" for line in epilogue),
        "};",
        f"using Mainloop = Gemm<{shape}>;",
        "Mainloop::run<SHARED_BYTES>(a_map, b_map, sizes, epilogue);",
    ]
