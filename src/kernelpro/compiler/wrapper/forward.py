"""One module's new forward: its launches and its PyTorch calls, in order."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import prod

import torch

from kernelpro.compiler.backends.triton.triton_kernel import KernelSource, write_kernel
from kernelpro.compiler.ir.expr import Call, Scalar
from kernelpro.compiler.ir.index import ONE, Atom, Poly, Symbol
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.plan import Schedule
from kernelpro.compiler.ir.program import returned
from kernelpro.compiler.loops.offsets import NARROW_LIMIT, has_literal_products, largest_integers, widened
from kernelpro.compiler.passes.ordering import Step, Steps, reads, writes
from kernelpro.compiler.tuning.schedules import is_read_again, shaped
from kernelpro.compiler.wrapper.host import ForwardText, SizeNames
from kernelpro.compiler.wrapper.text import bracketed, call_lines, indented, unbracketed

MOST_SPECIALISED = 24
FMAS_PER_BYTE = 64  # multiply-adds that take as long as moving a byte, roughly, in TF32 on Hopper
WORTH_FREEING = 1 << 24  # bytes


@dataclass
class Functions:
    """The kernels of a file. Launches with the same code share one function."""

    taken: set[str]
    names: dict[str, str] = field(default_factory=dict)  # by code
    sources: list[str] = field(default_factory=list)

    def named(self, code: str, wish: str, write: Callable[[str], str]) -> str:
        """`code` identifies the kernel. If it is new, `write` gives its source from its name."""
        if code not in self.names:
            name, number = f"{wish}_kernel", 1
            while name in self.taken:
                name = f"{wish}_kernel_{(number := number + 1)}"
            self.taken.add(name)
            self.names[code] = name
            self.sources.append(write(name))
        return self.names[code]

    def define(self, wish: str, parameters: list[str], formula: list[str], body: list[str]) -> str:
        def write(name: str) -> str:
            docstring = [f'"""{formula[0]}"""'] if len(formula) == 1 else [f'"""{formula[0]}', *formula[1:], '"""']
            header = call_lines(f"def {name}(", parameters, "):", indent=0)
            asserts = any("tl.device_assert(" in line for line in body)
            decorator = "@triton.jit(debug=True)  # or Triton drops assertions" if asserts else "@triton.jit"
            return "\n".join([decorator, *header, *indented([*docstring, *body])])

        return self.named(_anonymous(parameters, body), wish, write)


def _anonymous(parameters: list[str], body: list[str]) -> str:
    """The code with its parameters and variables numbered in place of named."""
    code = "\n".join([*parameters, *body])
    local = {parameter.partition(":")[0] for parameter in parameters}
    local.update(re.findall(r"(\w+)(?:, \w+)? (?:\+?=|in) ", code))
    numbered: dict[str, str] = {}

    def renamed(word: re.Match[str]) -> str:
        return numbered.setdefault(word[0], f"v{len(numbered)}") if word[0] in local else word[0]

    return re.sub(r"(?<![.\w])\w+", renamed, code)


def _heaviest(kernels: list[Kernel]) -> set[str]:
    """The keys of those that are worth a second of compiling each. A deep model has hundreds of shapes."""
    work: Counter[str] = Counter()
    for kernel in kernels:
        matmuls = sum(dot.size * prod(axis.extent.hint for axis in dot.bound()) for dot in kernel.dots)
        work[kernel.key] += sum(x.nbytes for x in (*kernel.inputs, *kernel.outputs)) + matmuls // FMAS_PER_BYTE
    return {key for key, _ in work.most_common(MOST_SPECIALISED)}


class Forward:
    def __init__(
        self,
        steps: Steps,
        size_name: SizeNames,
        functions: Functions,
        schedule_of: Callable[[Kernel], Schedule],
        formula_of: Callable[[Kernel], list[str]],
    ) -> None:
        self.steps, self.program, self.size_name = steps, steps.program, size_name
        self.functions, self.schedule_of, self.formula_of = functions, schedule_of, formula_of
        self.text = ForwardText(
            self.program, size_name, lambda x: torch.float16 if x in steps.stored_as_fp16 else x.dtype
        )
        self.externals = [x for x in self.program.tensors if x.text and not x.replaces]
        self.written = list({x.text: x for x in self.program.tensors if x.replaces and x.text}.values())
        self.launched: dict[Kernel, str] = {}
        self.title = ""  # for a kernel that is the whole op
        self.limits: dict[Poly, int] = {}  # what the schedules can take
        self.compared: set[Poly] = set()  # the sizes that the variable `wide` answers for
        self.compiled_in = self._compiled_in()
        self.specialised = _heaviest(steps.kernels)
        self.waiting = [c for c in self.program.sizes.conditions if self.program.sizes.origins(c)]

    def _compiled_in(self) -> set[Symbol]:
        """Sizes that seldom change between calls become constants: divisions by them are cheap, and masks fold."""
        program = self.program
        sizes = [size for x in self.externals if x.text in program.graph.weights for size in x.shape]
        sizes += [
            x.shape[-1] for x in program.tensors if x.body is None and len(x.shape) > 1 and x.dtype.is_floating_point
        ]
        found = {symbol for size in (*sizes, *program.fixed_sizes) for symbol in program.sizes.needs(size)}
        return found | {
            s for s in program.sizes.symbols.values() if s.text.startswith("self.") and ".stride(" not in s.text
        }

    def body(self) -> list[str]:
        text = self.text
        self.write_forward_pass()
        text.dense.clear()
        result = unbracketed(text.result(self.program.result))
        values = {target: text.name(tensor) for target, tensor in self.program.assigned.items()}
        text.lines += [f"{target} = {value}" for target, value in values.items()]
        return text.lines + ([] if result == "None" else [f"return {result}"])

    def write_forward_pass(self) -> None:
        text, steps = self.text, self.steps
        for kernel in steps.kernels:
            if kernel.row_tile:
                text.texts[kernel.row_tile[1]] = str(self.schedule_of(kernel).block_m)
        text.lines.append(f"device = {self.externals[0].text}.device")
        for tensor in self.externals:
            text.read_shape(tensor.text, tensor)
        for tensor in self.written:
            text.pointer(tensor)
        self._frozen_part()
        self.write_steps(steps.order[: len(steps.order) - len(steps.backward)])
        for tensor in self.written:
            if dense := text.dense.get(tensor.text):
                text.lines += [f"if {dense} is not {tensor.text}:", f"    {tensor.text}.copy_({dense})"]
        if in_place := list(dict.fromkeys(memory.text for memory in steps.in_place.values() if memory.text)):
            text.lines.append("if not torch.compiler.is_compiling():  # it finds out by itself what a kernel writes")
            text.lines += indented(call_lines("note_writes(", in_place, indent=8))

    def write_steps(self, some: list[Step]) -> None:
        """Large intermediates are freed after their last use, as eager PyTorch frees them."""
        steps = self.steps
        last_use = {tensor: step for step in steps.order[:-1] for tensor in reads(step)}
        kept = {tensor.base for tensor in returned(self.program)} | {x for k in steps.precomputed for x in k.outputs}
        kept.update(*map(reads, steps.order[-1:]), (x.replaces for x in self.program.tensors if x.replaces))
        for step in some:
            if isinstance(step, Kernel):
                self._launch(step)
            else:
                self._call(step)
            spent = [x for x in dict.fromkeys(reads(step)) if x not in kept and last_use[x] is step]
            large = [x for x in spent if x.nbytes >= WORTH_FREEING and x in self.text.variables and not x.replaces]
            self.text.lines += [f"del {', '.join(map(self.text.name, large))}"] if large else []

    def _frozen_part(self) -> None:
        if not self.steps.precomputed:
            return
        text = self.text
        outer, known, dense = text.lines, set(text.defined), dict(text.dense)
        text.lines = []
        for kernel in self.steps.precomputed:
            self._launch(kernel)
        names = ", ".join(text.name(tensor) for kernel in self.steps.precomputed for tensor in kernel.outputs)
        inner, text.defined, text.dense, self.compared = text.lines, known, dense, set()
        text.lines = [
            *outer,
            "if self.frozen is None:",
            *indented([*inner, "if not torch.compiler.is_compiling():", f"    self.frozen = [{names}]"]),
            "else:",
            f"    [{names}] = self.frozen",
        ]

    def _call(self, call: Call) -> None:
        if call.has_effect and call.name == "copy_" and call.tensors[-1] in self.steps.in_place:
            return
        for tensor in reads(call) if call.has_effect else ():
            if any(result.replaces is tensor for result in call.results):
                self.text.pointer(tensor)
        self.text.call(call)
        made = {tensor.name for tensor in self.text.variables}
        for condition in [c for c in self.waiting if self.program.sizes.origins(c) <= made]:
            self.waiting.remove(condition)
            self.text.lines.append(f"assert {self.text.condition(condition)}")

    def _launch(self, given: Kernel) -> None:
        text, schedule = self.text, self._unlimited(given, self.schedule_of(given))
        kernel = shaped(given, schedule)
        is_wide, growing = self._width(kernel, [axis.extent for axis in (kernel.row, kernel.col) if axis])
        source = write_kernel(kernel, schedule, self.steps, self.size_name, is_wide)
        for tensor in writes(kernel):
            if tensor not in self.steps.in_place:
                text.allocate(tensor)
        body, wide = source.body, "wide" * bool(growing)
        if fresh := [text.size(size) for size in growing if size not in self.compared]:
            text.lines += call_lines(f"wide = {'wide or ' * bool(self.compared)}is_wide(", fresh)
            self.compared.update(growing)
        parameters, arguments = self._arguments(source, schedule, is_wide, given.key in self.specialised, wide)
        if wide:
            sizes = [name for number, name in source.numbers.items() if not isinstance(number, Scalar)]
            body = widened(body, sizes, parameters)
            parameters.append("WIDE: tl.constexpr")
        if schedule.persistent_programs:
            for names in (parameters, arguments):
                names.insert(len(source.pointers), "tasks")
        if kernel.asserts:  # `debug` would turn it on; as a parameter too, so that torch.compile takes the launch
            parameters.append("sanitize_overflow: tl.constexpr")
        self.launched[given] = name = self.functions.define(
            self._name_for(given), parameters, self.formula_of(given), body
        )
        rows, cols = self._tile(kernel, schedule)
        blocks = [
            f"{block}={value}" for block, value in zip(source.blocks, (rows, cols, schedule.block_k), strict=False)
        ]
        blocks += [f"WIDE={wide}"] if wide else []
        options = [f"num_warps={schedule.num_warps}", *([f"num_stages={schedule.num_stages}"] if kernel.dots else [])]
        options += ["sanitize_overflow=False"] * kernel.asserts
        programs = self._programs(kernel, rows, cols)
        if schedule.persistent_programs:
            text.lines.append(f"tasks = {programs}")
            programs = f"min(tasks, {schedule.persistent_programs})"
        text.lines.append(f"grid = ({programs},)")
        text.lines += call_lines(f"{name}[grid](", [*arguments, *blocks, *options])

    def _width(self, kernel: Kernel, extents: list[Poly]) -> tuple[bool, list[Poly]]:
        """Whether the example needs 64-bit offsets; and if not, the sizes by which another call might."""
        sizes = largest_integers(kernel, self.steps, extents)
        is_wide = any(size.hint >= NARROW_LIMIT for size in sizes)
        growing = [size for size in sizes if not size.is_constant]
        is_wide |= bool(growing) and has_literal_products(kernel, self.steps)
        return is_wide, [] if is_wide else growing

    def _unlimited(self, kernel: Kernel, schedule: Schedule) -> Schedule:
        """A resident row limits its length. Along a batch that must not be, and there a loop costs no more."""
        if not (kernel.col and schedule.resident) or kernel.must_reside:
            return schedule
        may_grow = not self.compiled_in.issuperset(self.program.sizes.needs(kernel.col.extent))
        is_plain = not is_read_again(kernel) and all(loop.kind == "sum" for loop in kernel.across)
        return replace(schedule, resident=False) if may_grow and (is_plain or kernel.row.extent is ONE) else schedule

    def _name_for(self, kernel: Kernel) -> str:
        if kernel not in self.steps.backward:
            return self.title or kernel.name
        gradients = [x.name for x in kernel.outputs if x.name.startswith("grad_")]
        return "_".join(gradients[:2]) or f"{kernel.name}_backward"

    def _arguments(
        self, source: KernelSource, schedule: Schedule, is_wide: bool, is_specialised: bool, wide: str
    ) -> tuple[list[str], list[str]]:
        text = self.text
        rows = [(name, text.pointer(tensor)) for tensor, name in source.pointers.items()]
        for name, matrix in source.matrices.items():
            block = [schedule.block_m if matrix.is_left else schedule.block_n, schedule.block_k]
            described = f"describe({text.pointer(matrix.tensor)}, {text.size(matrix.width)}, {block})"
            rows.append((name, f"None if {wide} else {described}" if wide else described))  # TMA's indices have 32 bits
        numbers = []
        for number, name in source.numbers.items():
            if isinstance(number, Scalar):
                kind = "float" if number.type.is_floating_point else "int"
                numbers.append(
                    (name + ": tl.float64" * (number.type == torch.float64), f"{kind}({text.number(number)})")
                )
            else:
                # Triton notes by itself that an argument is a multiple of 16, which is enough for wide loads.
                is_constant = self._is_constant(number) and (is_specialised or number.poly.hint % 16 != 0)
                kind = ": tl.constexpr" if is_constant else ": tl.int64" * is_wide
                numbers.append((name + kind, text.atom(number)))
        rows += sorted(numbers, key=lambda row: "constexpr" in row[0])
        blocks = [f"{block}: tl.constexpr" for block in source.blocks]
        return [name for name, _ in rows] + blocks, [given for _, given in rows]

    def _is_constant(self, atom: Atom) -> bool:
        return all(
            symbol in self.compiled_in or symbol in self.text.texts for symbol in self.program.sizes.needs(atom.poly)
        )

    def _tile(self, kernel: Kernel, schedule: Schedule) -> tuple[str, str]:
        """Shorter rows than the schedule was made for get a tile with more of them."""
        if not kernel.col or (kernel.dots and not schedule.resident):
            return str(schedule.block_m), str(schedule.block_n)
        width = kernel.col.extent
        if schedule.resident:
            most = max(2 * schedule.block_n, 256 if kernel.dots else 16384)
            self.limits[width] = min(self.limits.get(width, most), most)
        if width.is_constant:
            return str(schedule.block_m), str(schedule.block_n)
        whole = f"power_of_two({self.text.size(width)})"
        if kernel.dots:
            return str(schedule.block_m), f"max(16, {whole})"
        elements = schedule.block_m * schedule.block_n
        self.text.lines += [
            f"cols = {whole if schedule.resident else f'min({schedule.block_n}, {whole})'}",
            f"rows = max(1, {elements} // cols)" if schedule.resident else f"rows = {elements} // cols",
        ]
        return "rows", "cols"

    def _programs(self, kernel: Kernel, rows: str, cols: str) -> str:
        if kernel.share:
            return self.text.size(kernel.share.extent)
        spans = [(axis.extent, "1") for axis in (*kernel.batch, *kernel.phases)] + [(kernel.row.extent, rows)]
        spans += [(kernel.col.extent, cols)] if kernel.col and not kernel.spans_columns else []
        shown = [(self.text.size(size), block) for size, block in spans if size is not ONE]
        return " * ".join(bracketed(size) if block == "1" else f"cdiv({size}, {block})" for size, block in shown) or "1"
