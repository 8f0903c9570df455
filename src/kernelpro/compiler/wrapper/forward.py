"""One module's new forward: its launches and its PyTorch calls, in order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from functools import cached_property, partial
from itertools import groupby
from math import prod

from kernelpro.compiler.ir.expr import Call, Scalar, Tensor
from kernelpro.compiler.ir.index import Atom, Poly, Symbol
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.plan import Schedule
from kernelpro.compiler.ir.program import returned
from kernelpro.compiler.loops.offsets import NARROW_LIMIT, has_literal_products, largest_integers
from kernelpro.compiler.passes.chunks import ChunkLoop
from kernelpro.compiler.passes.dependencies import Step, reads, writes
from kernelpro.compiler.passes.ordering import Steps
from kernelpro.compiler.wrapper.functions import Functions, Printed
from kernelpro.compiler.wrapper.host import NEEDS_GRADIENTS, ForwardText, variables_of
from kernelpro.compiler.wrapper.launcher import Launcher, NameOf, allocate
from kernelpro.compiler.wrapper.layers import LayerText, by_layer
from kernelpro.compiler.wrapper.naming import KernelNames, SizeMeanings, kernel_names, owners, snake_case
from kernelpro.compiler.wrapper.text import LINE, Names, Numbered, call_lines, indented, unbracketed
from kernelpro.problem.graph import RESERVED

MOST_SPECIALISED = 24
FMAS_PER_BYTE = 64  # multiply-adds that take as long as moving a byte, roughly, in TF32 on Hopper
WORTH_FREEING = 1 << 24  # bytes


def _heaviest(kernels: list[Kernel]) -> set[str]:
    """The keys of those that are worth a second of compiling each. A deep model has hundreds of shapes."""
    work: Counter[str] = Counter()
    for kernel in kernels:
        fmas = sum(dot.size * prod(axis.extent.hint for axis in dot.bound()) for dot in kernel.dots)
        work[kernel.key] += sum(x.nbytes for x in (*kernel.inputs, *kernel.outputs)) + fmas // FMAS_PER_BYTE
    return {key for key, _ in work.most_common(MOST_SPECIALISED)}


class Forward:
    """A backend's subclass prints the kernels."""

    def __init__(
        self,
        steps: Steps,
        meaning: SizeMeanings,
        reserved: Collection[str],
        functions: Functions,
        schedule_of: Callable[[Kernel], Schedule],
        title: str = "",
    ) -> None:
        """`title` is the name for a kernel that is the whole op."""
        self.steps, self.program, self.meaning, self.title = steps, steps.program, meaning, title
        self.functions, self.schedule_of, self.reserved = functions, schedule_of, {*RESERVED, *reserved}
        self.tile_counts = {
            self.program.sizes.resolve(x.row_tile.extent): self.row_tiles(x) for x in steps.kernels if x.row_tile
        }
        self.text = ForwardText(
            self.program, self.new_names(variables_of(self.program.graph)), self.tile_counts, meaning
        )
        self.externals = [x for x in self.program.tensors if x.text and not x.replaces]
        self.written = list({x.text: x for x in self.program.tensors if x.replaces and x.text}.values())
        self.launched: dict[Kernel, str] = {}
        self._launchers: dict[Kernel, tuple[str, Launcher]] = {}
        self.limits: dict[Poly, int] = {}  # what the schedules can take
        self.compiled_in = self._compiled_in()
        self.specialised = _heaviest(steps.kernels)
        self.waiting = [c for c in self.program.sizes.conditions if self.program.sizes.origins(c)]

    def print_kernel(self, kernel: Kernel, names: KernelNames) -> Printed:
        raise NotImplementedError

    def row_tiles(self, kernel: Kernel) -> Poly:
        return kernel.row.extent.ceil_div(self.schedule_of(kernel).block_m)

    def new_names(self, parameters: Collection[str]) -> Names:
        """For the variables of a function."""
        return Names([*self.reserved, *parameters, *self.functions.by_code.values()])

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
        if self._needs_device(steps.order):
            text.lines.append(f"device = {text.name(self.externals[0])}.device")
        given = {
            x.text for step in steps.order if isinstance(step, Call) and not steps.is_elided(step) for x in reads(step)
        }
        for tensor in (tensor for tensor in self.written if tensor.text in given):
            text.make_dense(tensor)
        self._frozen_part()
        self.write_steps(steps.order[: len(steps.order) - len(steps.backward)])
        text.lines += [f"copy_back({text.read(source)}, {dense})" for source, dense in text.dense.items()]
        if in_place := list(dict.fromkeys(text.read(x.text) for x in steps.in_place.values() if x.text)):
            text.lines.append("if not torch.compiler.is_compiling():  # it finds out by itself what a kernel writes")
            text.lines += indented(call_lines("note_writes(", in_place, indent=8))

    def _needs_device(self, some: list[Step]) -> bool:
        return any(not self.steps.is_elided(step) if isinstance(step, Call) else not step.inputs for step in some)

    def write_steps(self, some: list[Step]) -> None:
        for layer, run in by_layer(some, self.steps, self.text):
            if layer:
                self._free_after(run, partial(self._call_layer, layer, run))
            else:
                self._write_inline(run)

    def _write_inline(self, some: list[Step]) -> None:
        for step in (step for step in some if not self.steps.is_elided(step)):
            if not (loop := self.steps.loop_of(step)):
                self._free_after(
                    [step], partial(self._launch, step) if isinstance(step, Kernel) else partial(self._call, step)
                )
            elif step is loop.kernels[0]:
                self._free_after(list(loop.kernels), partial(self._loop_over_chunks, loop))

    def _loop_over_chunks(self, loop: ChunkLoop, spent: list[Tensor]) -> list[str]:
        """There are two chunks at the least, so that verification at small sizes sees the loop repeat."""
        text, early = self.text, self.program.early
        device = f"{text.name(loop.kernels[0].inputs[0])}.device"
        for tensor in loop.whole:
            allocate(text, text.name(tensor), tensor, self.steps.stored_type(tensor), device)
        rows, step, start, size = text.size(loop.rows), *map(text.names.fresh, ("chunk_rows", "start", "chunk"))
        text.defined |= {loop.start: start, loop.size: size}
        for kernel in loop.kernels:
            self._arguments(kernel)  # writes what they need before the loop
        outer, body = text.lines, [f"{size} = min({step}, {rows} - {start})"]
        for is_early, kernels in groupby(loop.kernels, lambda kernel: early.issuperset(kernel.outputs)):
            text.lines = []
            for kernel in kernels:
                self._launch(kernel, [])
            body += [f"if {text.read(NEEDS_GRADIENTS)}:", *indented(text.lines)] if is_early else text.lines
        made = (x for kernel in loop.kernels for x in kernel.outputs if x not in loop.whole and x not in loop.in_place)
        chunks = list(map(text.name, made))
        header = [f"{step} = min({loop.most_rows}, cdiv({rows}, 2))", f"for {start} in range(0, {rows}, {step}):"]
        text.lines = outer
        text.lines += [*header, *indented([*body, f"del {', '.join(chunks)}"])]
        return []

    @cached_property
    def _last_use(self) -> dict[Tensor, Step]:
        """Of the intermediates, but for those that are needed to the end."""
        kept = {tensor.base for tensor in returned(self.program)} | {
            x for k in self.steps.precomputed for x in k.outputs
        }
        kept.update(x.replaces for x in self.program.tensors if x.replaces)
        return {x: step for step in self.steps.order for x in reads(step) if not (x in kept or x.replaces or x.text)}

    def _free_after(self, run: list[Step], write: Callable[[list[Tensor]], list[str]]) -> None:
        """Large intermediates are freed after their last use, as eager PyTorch frees them.

        `write` releases the variables of the tensors that it is given, and returns those that it has assigned to.
        """
        text, made = self.text, {tensor for step in run for tensor in writes(step)}
        read = dict.fromkeys(x for step in run if not self.steps.is_elided(step) for x in reads(step) if x not in made)
        spent = [tensor for tensor in read if self._last_use.get(tensor) in run]
        rebound = write(spent)
        large = [text.name(x) for x in spent if x.nbytes >= WORTH_FREEING and text.name(x) not in rebound]
        text.lines += [f"del {', '.join(large)}"] if large and run[-1] is not self.steps.order[-1] else []

    def _call_layer(self, layer: str, run: list[Step], spent: list[Tensor]) -> list[str]:
        outer, takes_device = self.text, self._needs_device(run)
        made = (x for step in run for x in writes(step) if not (x.replaces or x in self.steps.in_place))
        results = [x for x in made if self._last_use.get(x) not in run]

        def written(names: Names) -> LayerText:
            self.text = inner = LayerText(outer, names, layer, run)
            self._write_inline(run)
            self.text = outer
            return inner

        numbered, wish = written(Numbered()), f"run_{snake_case(self.program.graph.layers[layer])}"
        name = self.functions.define(
            numbered.source("", results, takes_device),
            [wish, *(f"run_{owner}" for owner in owners(layer)[1:])],
            outer.names.taken - self.reserved,
            lambda name: written(self.new_names(())).source(name, results, takes_device),
        )
        outer.names.taken.update(self.functions.by_code.values())
        arguments = [
            x if isinstance(x, str) else outer.name(x) if isinstance(x, Tensor) else outer.atom(x)
            for x in numbered.passed
        ]
        return self._write_call(name, [*arguments, *["device"] * takes_device], spent, results)

    def _write_call(self, function: str, arguments: list[str], spent: list[Tensor], results: list[Tensor]) -> list[str]:
        for tensor in spent:
            self.text.release(tensor)
        targets = list(map(self.text.name, results))
        opening = f"{', '.join(targets)}{' = ' * bool(targets)}{function}("
        *wrapped, opening = call_lines("(", targets, f") = {function}(") if len(opening) > LINE - 8 else [opening]
        self.text.lines += [*wrapped, *call_lines(opening, arguments)]
        return targets

    def _frozen_part(self) -> None:
        if not self.steps.precomputed:
            return
        text = self.text
        outer, defined, text.lines = text.lines, dict(text.defined), []
        for kernel in self.steps.precomputed:
            self._launch(kernel, [])
        names = ", ".join(text.name(tensor) for kernel in self.steps.precomputed for tensor in kernel.outputs)
        inner, text.defined = text.lines, defined
        text.lines = [
            *outer,
            "if self.frozen is None:",
            *indented([*inner, "if not torch.compiler.is_compiling():", f"    self.frozen = [{names}]"]),
            "else:",
            f"    [{names}] = self.frozen",
        ]

    def _call(self, call: Call, spent: list[Tensor]) -> list[str]:
        text = self.text
        for tensor in reads(call) if call.has_effect else ():
            if any(result.replaces is tensor for result in call.results):
                text.pointer(tensor)
        text.call(call)
        for condition in [c for c in self.waiting if self.program.sizes.origins(c) <= text.results.keys()]:
            self.waiting.remove(condition)
            text.expect_size(text.condition(condition))
        for tensor in spent:
            text.release(tensor)
        return []

    def _launcher(self, kernel: Kernel) -> tuple[str, Launcher]:
        """Defines the kernel and its launcher, unless the file has them. Returns the launcher and its name."""
        if kernel in self._launchers:
            return self._launchers[kernel]
        names, define = KernelNames(kernel, self.steps, self.meaning), self.functions.define
        local = self.text.names.taken - self.reserved
        printed = self.print_kernel(kernel, names)
        wishes = [self.title] if self.title and kernel not in self.steps.backward else kernel_names(kernel, self.steps)
        function = self.launched[kernel] = define(
            printed.source("", None), [f"{x}_kernel" for x in wishes], local, lambda name: printed.source(name, names)
        )

        def launcher(scope: Names, name_of: NameOf) -> Launcher:
            written = Launcher(kernel, self.steps, scope, name_of, self.tile_counts)
            printed.write_launch(written, function)
            return written

        def source(name: str) -> str:
            return launcher(Names([*self.reserved, function]), names).source(name)

        numbered = launcher(Numbered(), lambda _: "")
        self.text.names.taken.add(name := define(numbered.source(""), [f"launch_{x}" for x in wishes], local, source))
        return self._launchers.setdefault(kernel, (name, numbered))

    def _passed_numbers(self, kernel: Kernel) -> list[Poly | Scalar]:
        """Those that its launcher cannot read from its tensors."""
        given = self._launcher(kernel)[1].parameters
        return [x.poly if isinstance(x, Atom) else x for x in given if not isinstance(x, Tensor)]

    def _launch(self, kernel: Kernel, spent: list[Tensor]) -> list[str]:
        name, launcher = self._launcher(kernel)
        return self._write_call(name, self._arguments(kernel), spent, launcher.outputs)

    def _arguments(self, kernel: Kernel) -> list[str]:
        text, inputs = self.text, self._launcher(kernel)[1].inputs
        return [*map(text.pointer, inputs), *map(text.number, self._passed_numbers(kernel)), *["device"] * (not inputs)]

    def index_width(self, kernel: Kernel, extents: list[Poly]) -> tuple[bool, list[Poly]]:
        """Whether the example needs 64-bit offsets; and if not, the sizes by which another call might."""
        sizes = largest_integers(kernel, self.steps, extents)
        is_wide = any(size.hint >= NARROW_LIMIT for size in sizes)
        growing = [size for size in sizes if not size.is_constant]
        is_wide |= bool(growing) and has_literal_products(kernel, self.steps)
        return is_wide, [] if is_wide else growing

    def is_constant(self, atom: Atom) -> bool:
        sizes = self.program.sizes
        needed = sizes.needs(
            sizes.resolve(atom.poly).substitute({x.atom: count for x, count in self.tile_counts.items()})
        )
        return self.compiled_in.issuperset(needed)
