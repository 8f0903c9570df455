"""Let the kernels that make the parts of a `cat` store straight into its result, so that nothing copies them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import pairwise

from kernelpro.compiler.ir.expr import Call, Expr, Load, Scalar, Tensor, Within, position
from kernelpro.compiler.ir.index import ONE, ZERO, Axis, Poly, named, product, unflatten, unnamed
from kernelpro.compiler.ir.kernel import Kernel, Store, TileAxis
from kernelpro.compiler.ir.traversal import find, rewrite

WORTH_A_LAUNCH = 1 << 22  # bytes that are no longer copied


@dataclass(frozen=True)
class _Part:
    """A slice of the result."""

    axes: tuple[Axis, ...]  # one for each dimension
    store: Store


def store_into_cats(
    order: list[Kernel | Call],
    kept: Collection[Tensor],
    updates: Collection[Tensor],
    is_movable: Callable[[Kernel], bool],
) -> tuple[list[Kernel | Call], dict[Tensor, Tensor]]:
    """The new order, and the result that each store goes into. The first kernel to write a result allocates it.

    `updates` are written in place, and so have their memory already.
    """
    in_place: dict[Tensor, Tensor] = {}
    for copy in [step for step in order if isinstance(step, Kernel) and _is_pointwise(step) and is_movable(step)]:
        if copy in order and copy.outputs[0] not in updates and (parts := _parts(copy)):
            order = _without_copy(order, copy, parts, {*kept, *updates}, in_place)
    return order, in_place


def copies_large_results(kernel: Kernel) -> bool:
    """Whether `store_into_cats` is likely to save more than a launch on it."""
    loads = filter(None, map(_whole_source, _parts(kernel) if _is_pointwise(kernel) else ()))
    return sum(load.tensor.nbytes for load in loads if load.tensor.body is not None) >= WORTH_A_LAUNCH


def _is_pointwise(kernel: Kernel) -> bool:
    (store, *others), is_flat = kernel.stores, not (kernel.col or kernel.parts or kernel.scatters or kernel.asserts)
    is_whole = store.tensor.numel is kernel.row.extent and not store.guards
    is_copy = not store.value.has_loop and not find(Scalar, store.value) and bool(find(Within, store.value))
    return is_flat and is_whole and is_copy and not others


def _parts(copy: Kernel) -> list[_Part]:
    """Along the one dimension at whose places the kernel chooses what to read."""
    made = copy.stores[0].tensor
    axes = tuple(Axis(Axis.UNNAMED, size) for size in made.shape)
    whole = copy.stores[0].substitute({copy.row: made.offset(tuple(map(position, axes)))})
    guards = {guard for choice in find(Within, whole.value) for guard in choice.guards}
    cut = [axis for axis in axes if any(axis in guard.axes for guard in guards)]
    if len(cut) != 1 or whole.index != tuple(map(position, axes)):
        return []
    (axis,), sizes = cut, {unnamed(size) for tensor in copy.inputs for size in tensor.shape}
    ends = {end for guard in guards for end in (guard + axis.poly + 1, axis.poly - guard) if not end.axes}
    parts = []
    for start, end in pairwise(sorted({ZERO, *ends, unnamed(axis.extent)}, key=lambda place: place.hint)):
        if start.hint < 0 or end.hint > axis.extent.hint:
            return []
        if not (end - start in sizes or (end - start - 1).never_negative()):  # at other sizes it might be empty
            return []
        plain, own = Axis(Axis.UNNAMED, end - start), Axis(Axis.UNNAMED, named(end - start))
        store = whole.substitute({axis: position(plain) + start}).substitute({plain: own.poly})
        parts.append(_Part(tuple(own if x is axis else x for x in axes), store))
    return parts


def _without_copy(
    order: list[Kernel | Call],
    copy: Kernel,
    parts: list[_Part],
    kept: Collection[Tensor],
    in_place: dict[Tensor, Tensor],
) -> list[Kernel | Call]:
    made = copy.outputs[0]
    makers = {x: step for step in order if isinstance(step, Kernel) and _may_store(step) for x in step.outputs}
    makers = {x: step for x, step in makers.items() if x not in in_place and x not in in_place.values()}
    moved = {part: load for part in parts if (load := _whole_source(part)) and load.tensor in makers}
    left = [part for part in parts if part not in moved]
    if not moved or sum(load.tensor.nbytes for load in moved.values()) < (len(left) - 1) * WORTH_A_LAUNCH:
        return order
    rest = [_alone(part) for part in left]
    others = [*rest, *(step for step in order if step is not copy)]
    read = {x.base for step in others for x in (step.inputs if isinstance(step, Kernel) else step.tensors)}
    unread = {load.tensor for load in moved.values()} - read.union(kept)
    writers: list[Kernel] = []

    def writing(kernel: Kernel, old: list[Store], new: list[Store]) -> Kernel:
        target = replace(made) if writers else made
        in_place.update({target: made} if writers else {})
        writers.append(replace(kernel, stores=(*(replace(store, tensor=target) for store in new), *old)))
        return writers[-1]

    changed: list[Kernel | Call] = []
    for step in order:
        if step is copy:
            changed += [writing(kernel, [], list(kernel.stores)) for kernel in rest]
        elif isinstance(step, Kernel) and (own := {x: y for x, y in moved.items() if makers[y.tensor] is step}):
            new = [_forwarded(x, y, store) for x, y in own.items() for store in step.stores if store.tensor is y.tensor]
            changed.append(writing(step, [store for store in step.stores if store.tensor not in unread], new))
        else:
            changed.append(step)
    return changed


def _may_store(kernel: Kernel) -> bool:
    return not (kernel.parts or kernel.scatters or kernel.recurrence or kernel.chains or kernel.groups)


def _whole_source(part: _Part) -> Load | None:
    """The load, if the part is made of all of one tensor that lies as the result does, and of nothing else."""
    loads, made = find(Load, part.store.value), part.store.tensor
    if len(loads) != 1 or loads[0].guards or loads[0].index != tuple(map(position, part.axes)):
        return None
    source = loads[0].tensor
    is_whole = all(unnamed(size) is unnamed(axis.extent) for size, axis in zip(source.shape, part.axes, strict=True))
    orders = ([dim for dim in x.order if source.shape[dim] is not ONE] for x in (source, made))
    return loads[0] if is_whole and next(orders) == next(orders) else None


def _forwarded(part: _Part, load: Load, store: Store) -> Store:
    places: dict[Axis, Poly] = dict(zip(part.axes, store.index, strict=True))
    moved = part.store.substitute(places)
    value: Expr = rewrite(moved.value, lambda x: store.value if isinstance(x, Load) else x)
    return replace(moved, value=value, guards=store.guards)


def _alone(part: _Part) -> Kernel:
    axes = [part.axes[dim] for dim in part.store.tensor.order]
    row = TileAxis("row", product(axis.extent for axis in axes))
    digits = unflatten(position(row), (axis.extent for axis in axes))
    return Kernel(row, None, (part.store.substitute(dict(zip(axes, digits, strict=True))),))
