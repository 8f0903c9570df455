"""Decide which definitions are stored. All others are inlined into those, and each stored one becomes a kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import lru_cache
from math import prod

from kernelpro.compiler.ir.chains import Attend
from kernelpro.compiler.ir.expr import Checked, Dot, Expr, Load, Reduce, Tensor
from kernelpro.compiler.ir.index import Axis
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.plan import Fusions, Structure
from kernelpro.compiler.ir.program import CannotLower, Program, live_tensors, returned, sources
from kernelpro.compiler.ir.recurrences import Recurrence
from kernelpro.compiler.ir.tiling import DEEPEST, tile
from kernelpro.compiler.ir.traversal import aliased, element, find, rewrite, tensors_read, walk
from kernelpro.compiler.passes.assertions import checked_apart
from kernelpro.compiler.passes.chunked_scans import in_chunks_of_steps
from kernelpro.compiler.passes.split_keys import split_keys
from kernelpro.compiler.passes.split_reductions import (
    Partials,
    epilogue_dims,
    reduce_in_epilogue,
    split_k,
    split_reduction,
    sum_down_rows,
)

LARGEST_EXPRESSION = 400
TAPS_PER_WAVE = 16  # the more matmuls a program takes in turn, the more a last wave that is partly empty costs
WORTH_AN_EPILOGUE = 1 << 16  # elements


def fuse(program: Program, structure: Structure, fusions: Fusions, cores: int) -> list[Kernel]:
    structure = replace(structure, deep_epilogues=structure.deep_epilogues and fusions.deep_epilogues)
    tensors = live_tensors(program)
    given_to_pytorch = [x for tensor in tensors if tensor.call and not tensor.is_view for x in tensor.call.tensors]
    needed = {tensor.base for tensor in (*returned(program), *given_to_pytorch)}
    _spread_layouts(tensors, program.packed, needed)
    stored = {tensor for tensor in (needed | program.stored) if tensor.body is not None}
    stored |= _saved_for_backward(program, tensors, stored)
    tiles: dict[tuple[Tensor, Expr], Kernel | None] = {}
    for_loops: set[Tensor] = set()
    retried: set[Tensor] = set()
    while True:
        attempt = _Attempt(program, structure, fusions, cores, set(stored), tiles)
        kernels = attempt.run(tensors)
        cuts = attempt.stored.intersection(tensors)
        for_loops |= attempt.cut_for_loops
        if not (cuts := cuts | checked_apart(tensors, cuts)) <= stored:
            stored |= cuts
        elif outdated := _between_pointwise(for_loops - retried, kernels):
            stored -= outdated  # the matmul or reduction that did not fit has since been stored itself
            retried |= outdated
        elif inlined := _prologues(program, attempt.values) - needed - retried:
            stored -= inlined
            retried |= inlined
        else:
            _require_makers(kernels)
            return kernels


def _prologues(program: Program, values: dict[Tensor, Expr]) -> set[Tensor]:
    """Such as a norm and its activation: pointwise work on one large tensor that already has the right layout."""

    def suits(tensor: Tensor) -> bool:
        large = [load for load in find(Load, values[tensor]) if 8 * load.tensor.numel.hint > tensor.numel.hint]
        offsets = [load.tensor.offset(load.index) for load in large]
        return not values[tensor].has_loop and offsets == [tensor.offset(tensor.index)]

    wanted = (tensor for tensor, is_wanted in program.prologues.items() if is_wanted and tensor in values)
    return set() if program.gradients else set(filter(suits, wanted))


def _require_makers(kernels: list[Kernel]) -> None:
    made = {tensor for kernel in kernels for tensor in kernel.outputs}
    if any(
        x.label == "attention" and x not in made for kernel in kernels for x in kernel.inputs if not (x.text or x.call)
    ):
        raise CannotLower("a gradient needs the statistics of an attention whose result is not used")


def _between_pointwise(tensors: set[Tensor], kernels: list[Kernel]) -> set[Tensor]:
    """Those that no kernel with a loop writes or reads. Inlined into a loop, they might be worked out many times."""
    looping = [kernel for kernel in kernels if kernel.recurrence or any(x.value.has_loop for x in kernel.stores)]
    return tensors.difference(*((*kernel.inputs, *kernel.outputs) for kernel in looping))


def _saved_for_backward(program: Program, tensors: list[Tensor], stored: set[Tensor]) -> set[Tensor]:
    """Gradients redo the pointwise work of the forward, but not its reductions and matmuls."""
    if not program.gradients:
        return set()
    forward, redone = set(program.outputs.values()), set(program.gradients.values())
    readers: dict[Tensor, list[Tensor]] = defaultdict(list)
    saved = set()
    for tensor in reversed(tensors):
        has_loop = tensor.body is not None and tensor.body.has_loop
        if (tensor in forward and tensor in redone and has_loop) or isinstance(tensor.body, Dot):
            last = tensor
            while len(readers[last]) == 1 and last not in stored and _only_finishes(readers[last][0], last):
                (last,) = readers[last]
            saved.update([last] if len(readers[last]) > 1 or (tensor in forward and tensor in redone) else [])
        for source in sources(tensor):
            readers[source].append(tensor)
            forward.update([source] if tensor in forward else [])
            is_redone = tensor not in forward or (tensor in redone and not has_loop and tensor not in stored)
            redone.update([source] if is_redone else [])
    return saved


def _only_finishes(reader: Tensor, source: Tensor) -> bool:
    """Such as adding a bias, or taking a root: the result is as good to save, and no larger."""
    is_pointwise = reader.body is not None and not reader.body.has_loop and not reader.is_view
    return is_pointwise and reader.numel is source.numel and reader.nbytes <= source.nbytes


def _spread_layouts(tensors: list[Tensor], packed: set[Tensor], fixed: set[Tensor]) -> None:
    """Between convolutions everything stays channels-last, so that no kernel has to transpose."""
    wanted = {tensor for tensor in packed if len(tensor.shape) > 2}
    for tensor in reversed(tensors):
        for source in sources(tensor) if tensor in wanted and tensor.body is not None else ():
            is_free = source.body is not None and not source.is_view and source not in fixed and source not in wanted
            if is_free and len(source.shape) == len(tensor.shape) and source.shape[0] is tensor.shape[0]:
                source.order = tensor.order
                wanted.add(source)


class _Attempt:
    """One pass over the program. It cuts wherever inlining fails, which may outdate what it inlined before."""

    def __init__(
        self,
        program: Program,
        structure: Structure,
        fusions: Fusions,
        cores: int,
        stored: set[Tensor],
        tiles: dict[tuple[Tensor, Expr], Kernel | None],
    ) -> None:
        self.program, self.structure, self.cores, self.stored, self.tiles = program, structure, cores, stored, tiles
        self.fusions = fusions
        self.values: dict[Tensor, Expr] = {}  # each definition, with all that is not stored inlined
        self.kernels: dict[Tensor, Kernel] = {}
        self.alone: dict[Axis, Kernel] = {}  # each matmul's kernel with nothing fused, by the axis that it sums
        self.partials: dict[tuple[Axis, ...], Partials] = {}
        self.epilogue_reductions: dict[Tensor, frozenset[int]] = {}
        self.moments: dict[Tensor, list[Reduce]] = defaultdict(list)  # that are taken of each tensor
        self.owner: dict[Tensor, Tensor] = {}  # for a first stage: the kernel in which its operands are worked out
        self.overwritten: set[Tensor] = set()
        self.cut_for_loops: set[Tensor] = set()  # stored because a reader could not take in their matmul or reduction
        self.outputs = {tensor.base for tensor in returned(program)}

    def run(self, tensors: list[Tensor]) -> list[Kernel]:
        for body in (x.body for x in tensors if isinstance(x.body, Reduce) and x.body.kind == "moments"):
            for source in tensors_read(body):
                self.moments[source].append(body)
        for tensor in tensors:
            if tensor.replaces:
                self.overwritten.add(tensor.replaces)
            elif tensor.body is not None and not tensor.is_view:
                self._visit(tensor)
            elif (scan := self.program.scans.get(tensor)) and self.kernels.keys().isdisjoint(scan.outputs):
                self._visit_scan(tensor, scan, set(tensors))
        self._store_shared(tensors)
        return [kernel for tensor, kernel in self.kernels.items() if tensor in self.stored]

    def _inlined(self, body: Expr, also: Collection[Tensor] = ()) -> Expr:
        def expand(expr: Expr) -> Expr:
            if not isinstance(expr, Load) or (source := expr.tensor).body is None:
                return expr
            if source in self.stored and source not in also:
                return expr
            return _inlined_at(expr, self._inlined(source.body, also) if source.is_view else self.values[source])

        return rewrite(body, expand)

    def _inputs(self, body: Expr) -> Iterator[Tensor]:
        """The definitions that would be inlined into `body`, seen through views."""
        for source in tensors_read(body):
            if source.is_view and source.body is not None:
                yield from self._inputs(source.body)
            elif source in self.values and source not in self.stored:
                yield source

    def _visit(self, tensor: Tensor) -> None:
        assert tensor.body is not None
        inputs = list(dict.fromkeys(self._inputs(tensor.body)))
        if self.overwritten:
            self.stored.update(x for x in inputs if not self.overwritten.isdisjoint(tensors_read(self.values[x])))
        loops = sorted((x for x in inputs if self.values[x].has_loop), key=lambda x: x.nbytes)
        singles = [[x] for x in loops] if 1 < len(loops) <= 4 else []
        data = [x for x in inputs if not isinstance(x.body, Checked)]
        for cut in ([], *singles, loops, data, inputs):
            fresh = set(cut) - self.stored
            self.stored |= fresh
            if kernel := self._fitted(tensor, value := self._inlined(tensor.body)):
                self.cut_for_loops |= fresh.intersection(loops)
                break
            self.stored -= fresh
        else:
            raise CannotLower(f"{tensor.label} does not fit in a kernel")
        # A statistic that is an output too is worked out again here; its own kernel then merges into this one.
        again = [x for x in tensors_read(value) if x in self.outputs and _is_statistic(x, self.values.get(x), tensor)]
        if again and not value.has_loop and (whole := self._fitted(tensor, longer := self._inlined(value, again))):
            value, kernel = longer, whole
        if staged := self._in_stages(tensor, value, kernel):
            value, kernel = staged, self._fitted(tensor, staged) or kernel
        self.values[tensor], self.kernels[tensor] = value, kernel

    def _visit_scan(self, tensor: Tensor, kernel: Kernel, live: set[Tensor]) -> None:
        """Pointwise work before the loop goes into it."""
        for source in (x for load in kernel.loads for x in self._inputs(load)):
            value = self.values[source]
            if value.has_loop or value.depth > DEEPEST // 4 or not self.overwritten.isdisjoint(tensors_read(value)):
                self.stored.add(source)
        stores = tuple(replace(x, value=self._inlined(x.value)) for x in kernel.stores if x.tensor in live)
        if kernel.scatters:  # its address is read from memory too
            stores = tuple(replace(x, index=x.value.indices()) for x in stores)
        kernel = replace(kernel, stores=stores)
        if isinstance(kernel.recurrence, Recurrence):
            kernel = replace(kernel, recurrence=kernel.recurrence.mapped(self._inlined))
            kernel = (in_chunks_of_steps(kernel, self.program) if self.structure.chains else None) or kernel
        self.kernels[tensor] = kernel
        self.stored.add(tensor)

    def _fitted(self, tensor: Tensor, value: Expr) -> Kernel | None:
        if (tensor, value) not in self.tiles:
            is_small = value.depth <= DEEPEST and sum(1 for _ in walk(value)) <= LARGEST_EXPRESSION
            is_small = is_small or value is tensor.body
            self.tiles[tensor, value] = tile(tensor, value) if is_small else None
        kernel = self.tiles[tensor, value]
        if kernel and isinstance(tensor.body, Dot):
            self.alone[tensor.body.inner] = kernel
        return kernel if kernel and self._suits_matmuls(kernel) else None

    def _suits_matmuls(self, kernel: Kernel) -> bool:
        """An epilogue must leave a matmul tiles as full, and as many, as it needs."""
        if not self.fusions.reductions_in_windows and any(x.axes - {kernel.row, kernel.col} for x in kernel.across):
            return False
        if kernel.along_k and not self.structure.late_row_scales:
            return False
        if kernel.dots and not self.structure.deep_epilogues and (kernel.across or kernel.windows):
            return False
        for alone in filter(None, (self.alone.get(dot.inner) for dot in kernel.dots if not kernel.chains)):
            assert kernel.col and alone.col
            rows, most = kernel.row.extent.hint, alone.row.extent.hint
            if rows < min(most, 256) or kernel.col.extent.hint < min(alone.col.extent.hint, 128):
                return False
            taps = prod(axis.extent.hint for window in kernel.windows for axis in window.over)
            if rows * kernel.points < min(most * alone.points, 128 * self.cores * (1 + taps // TAPS_PER_WAVE)):
                return False
        return True

    def _in_stages(self, tensor: Tensor, value: Expr, kernel: Kernel) -> Expr | None:
        own = tensor.body
        if kernel.groups or not self.program.wide.keys().isdisjoint(sources(tensor)):
            return None
        if isinstance(own, Attend) and isinstance(value, Attend) and not (value.saved and self.program.gradients):
            return self._with_keys_split(tensor, value, kernel)
        if not (isinstance(own, Dot) or (isinstance(own, Reduce) and own.how == "across" and not kernel.dots)):
            return None
        if own.bound() not in self.partials:
            if isinstance(value, Dot):
                partials = split_k(
                    tensor, value, kernel, self.program.sizes, self.cores, self.structure.programs_per_core
                )
            else:
                assert isinstance(value, Reduce)
                programs = self.cores * self.structure.programs_per_core
                partials = self._in_epilogue(tensor, value) or self._down_rows(tensor, value)
                partials = partials or split_reduction(tensor, value, programs)
            if partials is None:
                return None
            fitted = {x: tile(x, x.body) for x in partials.tensors if x.body is not None}
            if not all(fitted.values()):
                return None
            self.partials[own.bound()] = partials
            self.kernels.update((x, stage) for x, stage in fitted.items() if stage)
            self.stored.update(fitted)
        self.owner[tensor] = self.partials[own.bound()].tensors[0]
        return self.partials[own.bound()].finish(tensor, value)  # type: ignore[arg-type]

    def _with_keys_split(self, tensor: Tensor, whole: Attend, kernel: Kernel) -> Expr | None:
        if not (split := split_keys(tensor, whole, kernel, self.cores, self.structure.programs_per_core)):
            return None
        stages, results = split
        self.owner[tensor] = stages[0].outputs[0]
        self.kernels.update((stage.outputs[0], stage) for stage in stages)
        self.stored.update(stage.outputs[0] for stage in stages)
        return results

    def _down_rows(self, tensor: Tensor, whole: Reduce) -> Partials | None:
        programs = self.cores * self.structure.programs_per_core // 4
        wanted = self.program.gradients and self.structure.deep_epilogues
        if not (found := sum_down_rows(tensor, whole, self.program.sizes, programs) if wanted else None):
            return None
        kernel, partials = found
        self.kernels[partials.tensors[0]] = kernel
        self.stored.add(partials.tensors[0])
        return partials

    def _in_epilogue(self, tensor: Tensor, whole: Reduce) -> Partials | None:
        made = next(iter(tensors_read(whole.body)), None)
        if made not in self.values or made.numel.hint < WORTH_AN_EPILOGUE or not self.structure.deep_epilogues:
            return None
        if not (found := epilogue_dims(whole, self.values[made])):
            return None
        load, dims = found
        if made in self.epilogue_reductions:
            kernel = self.kernels[made] if self.epilogue_reductions[made] <= dims else None
            dims = self.epilogue_reductions[made]
        else:  # tiles that stay within one image serve both a batch norm and a mean of each image
            others = (epilogue_dims(x, self.values[made]) for x in self.moments[made])
            shared = dims.intersection(*(other[1] for other in others if other))
            kernel = tile(made, self.values[made], down=shared) if shared and shared != dims else None
            dims = shared if kernel and self._suits_matmuls(kernel) else dims
            kernel = tile(made, self.values[made], down=dims)
        if not kernel or not self._suits_matmuls(kernel):
            return None
        self.epilogue_reductions[made] = dims
        self.kernels[made], partials = reduce_in_epilogue(kernel, tensor, whole, load, dims)
        return partials

    def _store_shared(self, tensors: list[Tensor]) -> None:
        """Store what several kernels would each work out, if that costs them more than reading it."""
        users: dict[Tensor, set[Tensor]] = defaultdict(set)
        streams = 2 if self.program.gradients else 1  # what is stored for the backward pass stays in memory long
        for tensor in reversed(tensors):
            if (
                tensor in self.values
                and len(users[tensor]) > 1
                and _is_costly(tensor, self.values[tensor], len(users[tensor]), streams)
            ):
                self.stored.add(tensor)
            kernels = (
                {self.owner.get(tensor, tensor)} if tensor in self.stored or tensor in self.owner else users[tensor]
            )
            for source in sources(tensor) if tensor.body is not None or tensor.made_from else ():
                users[source] |= kernels


@lru_cache(maxsize=1 << 14)
def _inlined_at(load: Load, value: Expr) -> Expr:
    """Remembered, since each pass over the program repeats most of the one before."""
    return aliased(load.tensor, element(load.tensor, value, load))


def _is_statistic(tensor: Tensor, value: Expr | None, user: Tensor) -> bool:
    return value is not None and value.has_loop and not find(Dot, value) and 8 * tensor.numel.hint <= user.numel.hint


def _is_costly(tensor: Tensor, value: Expr, users: int, free_streams: int) -> bool:
    read = [min(load.tensor.numel.hint, tensor.numel.hint) * load.dtype.itemsize for load in find(Load, value)]
    reads_little = sum(8 * size >= tensor.nbytes for size in read) <= free_streams
    return value.has_loop or (not reads_little and (users - 1) * sum(read) >= users * tensor.nbytes)
