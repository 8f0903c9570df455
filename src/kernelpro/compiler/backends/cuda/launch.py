"""The Python that launches a CUDA kernel, and that kernel's place in the file."""

from __future__ import annotations

import re
import textwrap

import torch

from kernelpro.compiler.backends.cuda import packs
from kernelpro.compiler.backends.cuda.gemm import Operand, operands, with_one_batch_axis
from kernelpro.compiler.backends.cuda.kernel import Writer
from kernelpro.compiler.backends.cuda.ops import RESERVED, TYPES, held_as
from kernelpro.compiler.backends.cuda.schedules import HELD_VALUES, is_strided, threads_in_row
from kernelpro.compiler.ir.expr import Scalar, compute_type
from kernelpro.compiler.ir.index import ONE, ZERO
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.plan import Schedule
from kernelpro.compiler.loops.offsets import NARROW_LIMIT
from kernelpro.compiler.wrapper.forward import Forward
from kernelpro.compiler.wrapper.text import bracketed, call_lines

GEMM_PARAMETERS = [
    "const __grid_constant__ TensorMap a_map",
    "const __grid_constant__ TensorMap b_map",
    "GemmSizes sizes",
]


class CudaForward(Forward):
    def _launch(self, given: Kernel) -> None:
        text, schedule = self.text, self.schedule_of(given)
        kernel = with_one_batch_axis(given) if given.dots else packs.shaped(given)
        width = kernel.col.extent if kernel.col else ONE
        extents = [kernel.row.extent, width] if kernel.across else [kernel.row.extent * width]
        is_wide, growing = self._width(kernel, extents)
        writer = Writer(kernel, schedule, self.steps, self.size_name, is_wide)
        if growing:
            writer.index_type, writer.block_index = "Index", "Index(blockIdx.x)"
            text.lines += call_lines("index_t = index_type(", list(map(text.size, growing)))
        body = writer.body()
        for tensor in kernel.outputs:
            if tensor not in self.steps.in_place:
                text.allocate(tensor)
        parameters, arguments, constants = self._interface(writer, is_wide)
        self.launched[given] = name = self._define(given, writer, parameters, body, set(constants))
        constants["VEC"] = self._pack_size(writer)
        if matrices := kernel.dots and operands(kernel, self.steps):
            self.limits |= {
                size: NARROW_LIMIT for matrix in matrices for size in matrix.shape if size not in self.limits
            }
            call, first = "launch_gemm(", list(map(self._operand, matrices))
            constants |= {
                "TILE_M": str(schedule.block_m),
                "TILE_N": str(schedule.block_n),
                "STAGES": str(schedule.num_stages),
            }
        elif writer.has_tail:
            call, first = "launch_with_tail(", [text.size(kernel.row.extent)]
            constants["THREADS"] = str(32 * schedule.num_warps)
        else:
            call, first = "launch(", self._grid(kernel, schedule, constants)
        constants |= {"Index": "index_t"} if growing else {}
        text.lines += call_lines("arguments = [", arguments, "]")
        text.lines += call_lines(call, [name, *first, "arguments", *(f"{key}={x}" for key, x in constants.items())])

    def _interface(self, writer: Writer, is_wide: bool) -> tuple[list[str], list[str], dict[str, str]]:
        """The kernel's parameters, the host's arguments for them, and the sizes that are compiled in."""
        text, written = self.text, {writer.memory_of(tensor) for tensor in writer.kernel.outputs}
        is_in_place = not self.steps.in_place.keys().isdisjoint(writer.kernel.outputs)
        parameters, arguments, constants = [], [], {}
        for tensor, name in writer.pointers.items():
            kind = "const " * (tensor not in written) + TYPES[writer.stored_type(tensor)]
            parameters.append(f"{kind}* {'' if is_in_place else '__restrict__ '}{name}")
            arguments.append(text.pointer(tensor))
        for number, name in writer.numbers.items():
            if not isinstance(number, Scalar) and self._is_constant(number) and not is_wide:
                constants[name] = f"index_t({text.atom(number)})" if writer.index_type == "Index" else text.atom(number)
                continue
            if not isinstance(number, Scalar) and writer.index_type == "Index":
                parameters.append(f"Index {name}")
                arguments.append(f"index_t({text.atom(number)})")
                continue
            dtype = compute_type(number.type) if isinstance(number, Scalar) else torch.int64 if is_wide else torch.int32
            value = text.number(number) if isinstance(number, Scalar) else text.atom(number)
            parameters.append(f"{held_as(dtype)} {name}")
            arguments.append(f"numpy.{str(dtype).removeprefix('torch.')}{'_' * (dtype == torch.bool)}({value})")
        return parameters, arguments, constants

    def _define(self, given: Kernel, writer: Writer, parameters: list[str], body: list[str], fixed: set[str]) -> str:
        """Launches whose code differs only in its names share one kernel."""
        kernel = writer.kernel
        bounds = "128 + 2 * TILE_M, 1" if kernel.dots else "THREADS * ROWS" if kernel.across else "THREADS"
        parameters = [*GEMM_PARAMETERS * bool(kernel.dots), *parameters]
        parameters += ["long long first", "long long stop"] * writer.has_tail
        own, numbers = (
            writer.names.taken - RESERVED - fixed - {"Index", "if", "for", "return", "continue"},
            dict[str, str](),
        )

        def numbered(word: re.Match[str]) -> str:
            return numbers.setdefault(word[0], f"v{len(numbers)}") if word[0] in own else word[0]

        code = re.sub(r"(?<![.\w])\w+", numbered, "\n".join([bounds, *parameters, *body]))

        def write(name: str) -> str:
            listed = textwrap.wrap(", ".join(x.replace(" ", "\0") for x in parameters) + ") {", 114)
            lines = [
                *(f"// {line}" for line in self.formula_of(given)),
                f'extern "C" __global__ __launch_bounds__({bounds}) void {name}(',
                *("    " + line.replace("\0", " ") for line in listed),
                *(f"  {line}" for line in body),
            ]
            return "\n".join([f'{name} = r"""', *lines, "}", '"""'])

        return self.functions.named(code, self.title or given.name, write)

    def _pack_size(self, writer: Writer) -> str:
        most, sizes = packs.reduced(writer.most, list(map(self.program.sizes.resolve, writer.multiples)))
        if most == 1:
            return "1"
        given = [x for x in dict.fromkeys(writer.packed) if x.body is None]  # ours are fresh from the allocator
        tensors, shown = ", ".join(map(self.text.pointer, given)), ", ".join(map(self.text.size, sizes))
        units = " == ".join(map(self.text.atom, dict.fromkeys(writer.units)))
        closing = f") if {units} == 1 else 1" if units else ")"
        self.text.lines += call_lines("vec = widest_pack(", [str(most), f"[{tensors}]", f"[{shown}]"], closing)
        return "vec"

    def _grid(self, kernel: Kernel, schedule: Schedule, constants: dict[str, str]) -> list[str]:
        size, vec = self.text.size, constants["VEC"]
        if not kernel.across:
            count, threads = kernel.row.extent * (kernel.col.extent if kernel.col else ONE), 32 * schedule.num_warps
            constants["THREADS"] = str(threads)
            return [f"ceil_div({size(count)}, {threads}{f' * {vec}' * (vec != '1')})", f"({threads},)"]
        assert kernel.col
        width, threads, rows = kernel.col.extent, threads_in_row(schedule), schedule.block_m
        constants |= {"THREADS": str(threads), "ROWS": str(rows)}
        if schedule.resident:
            constants["STEPS"] = f"ceil_div({size(width)}, {threads} * {vec})"
            self.limits[width] = min(self.limits.get(width, NARROW_LIMIT), 4 * HELD_VALUES * threads)
        blocks = size(kernel.row.extent) if rows == 1 else f"ceil_div({size(kernel.row.extent)}, {rows})"
        return [blocks, str((rows, threads) if is_strided(kernel) else (threads, rows))]

    def _operand(self, operand: Operand) -> str:
        text, name = self.text, self.text.pointer(operand.tensor)
        start = [] if operand.offset is ZERO else [f"{name}.storage_offset() + {bracketed(text.size(operand.offset))}"]
        return f"{name}.as_strided({', '.join([text.sizes(operand.shape), text.sizes(operand.strides), *start])})"
