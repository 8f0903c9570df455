"""Note what PyTorch ops and launches write to fake tensors, and answer the host when it reads one."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import flop_registry

from kernelpro.intercept.internals import TorchDispatchMode
from kernelpro.intercept.torch_calls import ALLOCATIONS, tensors_in
from kernelpro.intercept.triton_launches import Launch, map_tensors, tensor_of
from kernelpro.profilers.estimate.footprint import footprint, stored_positions
from kernelpro.profilers.estimate.values import Interpreter, Values, on_real_tensors

FLOPS_PER_WORK = 64
LANES_PER_WORK = 8  # of an interpreted kernel's tiles, most of which are only broadcast
_SIZE_ONLY = ("_like", "new_zeros", "new_ones", "new_full")


class ValueLog(TorchDispatchMode):
    """A read that cannot be answered raises what it would on any fake tensor."""

    def __init__(self, values: Values) -> None:
        super().__init__()
        self.values = values
        self.was_read = False
        self.assumed: list[str] = []  # the ops that were answered from assumed values

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace in ("prim", "profiler") or func.is_view:
            return func(*args, **kwargs)
        try:
            result = func(*args, **kwargs)
        except (DataDependentOutputException, DynamicOutputShapeException):
            if (result := self._answer(func, args, kwargs)) is None:
                raise
        results = tensors_in(result)
        if func.overloadpacket.__name__ in ALLOCATIONS:
            self.values.allocate(result)
        elif torch.Tag.inplace_view not in func.tags and any(
            map(self.values.follows, [*results, *tensors_in((args, kwargs))])
        ):
            self._note(func, args, kwargs, result)
        return result

    def _note(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        schema = func._schema.arguments
        given = {argument.name: value for argument, value in zip(schema, args, strict=False)} | kwargs
        changed = [given.get(x.name) for x in schema if x.alias_info and x.alias_info.is_write]
        if func.overloadpacket.__name__.endswith(_SIZE_ONLY):
            args = (_Sizes(args[0]), *args[1:])
        count = flop_registry.get(func.overloadpacket) if func._overloadname == "default" else None
        work = count(*args, **kwargs, out_val=result) / FLOPS_PER_WORK if count else 0
        run = partial(_on_cpu, func)
        self.values.note(run, (args, kwargs), tensors_in(changed), tensors_in(result), lambda: work)

    def note_launch(self, launch: Launch, recorded: Launch) -> None:
        """`recorded` is the same launch, with tensors that may be kept."""
        positions = stored_positions(launch.ttir)
        stored = launch.values if positions is None else [launch.values[at] for at in positions]
        changed = [tensor for tensor in map(tensor_of, stored) if tensor is not None]
        if positions is None or not self.values.interpreter:
            self.values.forget(changed)
        else:
            run = partial(_interpret, self.values.interpreter, recorded)
            self.values.note(run, launch.arguments, changed, extra_work=partial(_interpreted_work, recorded))

    def read(self, name: str, tensor: torch.Tensor) -> torch.Tensor | None:
        """A test or a float is never answered from assumed values, since a loop may wait for it to change."""
        contents = self.values.contents([tensor])
        real = contents(tensor, "much")
        is_test = tensor.numel() == 1 and tensor.dtype == torch.bool
        if real is None and not is_test and not tensor.is_floating_point():
            real = contents(tensor, "assume")
            self.assumed += [name] * (real is not None)
        self.was_read |= real is not None
        return real

    def _answer(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = str(func.overloadpacket)
        if func is torch.ops.aten.index.Tensor:  # only its masks decide the size
            indices = [self._positions(name, index) for index in args[1]]
            return func(args[0], [x for found in indices for x in found]) if all(indices) else None
        operands = tensors_in((args, kwargs))
        reals = {id(tensor): self.read(name, tensor) for tensor in operands}
        if any(real is None for real in reals.values()):
            return None
        with on_real_tensors():
            result = _on_cpu(func, map_tensors(lambda tensor: reals[id(tensor)], (args, kwargs)))
        return tree_map_only(torch.Tensor, lambda real: operands[0].new_empty(real.shape, dtype=real.dtype), result)

    def _positions(self, name: str, index: torch.Tensor | None) -> list[torch.Tensor | None]:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            return [index]
        if (mask := self.read(name, index)) is None:
            return []
        with on_real_tensors():
            count = int(mask.count_nonzero())
        return [index.new_empty(count, dtype=torch.long)] * index.dim()


class _Sizes:
    """Stands for a tensor whose values do not matter."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape, self.dtype = tuple(tensor.shape), tensor.dtype


def _on_cpu(func: Any, arguments: Any) -> Any:
    args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), arguments)
    args = tree_map_only(_Sizes, lambda sizes: torch.empty((), dtype=sizes.dtype).expand(sizes.shape), args)
    return func(*args, **{name: value for name, value in kwargs.items() if name not in ("pin_memory", "generator")})


def _interpret(interpreter: Interpreter, launch: Launch, arguments: dict[str, Any]) -> None:
    with interpreter():
        launch.kernel.run(grid=launch.grid, warmup=False, **arguments)


def _interpreted_work(launch: Launch) -> float:
    try:
        work = footprint(launch)
    except (LookupError, ValueError, TypeError):
        return math.inf
    lanes = sum(count * op.results[0].type.elements for op, count in work.executions.items() if op.results)
    return launch.programs * (lanes / LANES_PER_WORK + sum(dot.flops for dot in work.dots) / FLOPS_PER_WORK)
