"""Record the ATen ops that code runs on fake tensors.

Under `inference_mode` a dispatch mode sees ops before they are decomposed (linear, layer_norm, softmax) and after
autocast has cast their operands, and the same ones on every device.
"""

from __future__ import annotations

import inspect
import logging
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from kernelpro.intercept import cpu_as_cuda
from kernelpro.problem.autocast import COMPOSITE, Opaque, autocasting, casts_inside, enabled_autocasts
from kernelpro.problem.composites import COMPOSITES
from kernelpro.problem.executed_lines import is_users
from kernelpro.problem.graph import Op, Uncapturable, Value, size_facts
from kernelpro.problem.scalars import Number, Term, Traced, holds, term_of, traced, value_of
from kernelpro.problem.user_names import UserNames

aten = torch.ops.aten
READS_VALUES = {"item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"}
# What the guard checks of every tensor, or what no computation depends on.
GUARDED = {"dtype", "device", "layout", "ndim", "dim", "ndimension", "element_size", "itemsize", "result_type", "type"}
GUARDED |= {f"is_{x}" for x in ("floating_point", "complex", "signed", "sparse", "nested", "quantized", "meta", "mps")}
GUARDED |= {"__hash__", "__repr__", "__format__", "__bool__", "__int__", "__float__", "__index__", *READS_VALUES}
RETURN_THEIR_INPUT = {f"{kind}dropout" for kind in ("", "feature_", "alpha_", "feature_alpha_")}  # if they are off
MAX_OPS = 20_000
_IN_BETWEEN = (__name__, cpu_as_cuda.__name__, "torch._tensor", "torch.overrides", "torch.utils._device")
_NOT_THE_OPS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent}/", cpu_as_cuda.__file__, "<frozen")

# It logs a traceback for every size mismatch before raising it, and resizing tries many sizes that do not fit.
logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)


class Recorder(TorchDispatchMode):
    def __init__(self, fake_mode: FakeTensorMode, folder: Path | None = None) -> None:
        super().__init__()
        self.fake_mode = fake_mode
        self.folder = folder
        self.ops: list[Op] = []
        self.values: dict[int, tuple[torch.Tensor, Value]] = {}
        self.count = 0
        self.naming = UserNames()
        self.tracks_gradients = False
        self.is_tracking = True  # whether the torch function now running was called with gradients enabled
        self.autocasts: dict[str, torch.dtype] = {}  # and under which autocasts
        self.has_opened_ops = False  # the parts of a composite op were recorded, with sizes that C++ worked out
        self.guesses: list[str] = []  # lines where a value was needed, and made up so as to see the rest
        self.passed: list[Any] = []  # the numbers, and lists of them, given to the torch function now running
        self.placed: set[Term] = set()
        self.asked: list[tuple[str, Value, Any]] = []  # facts about tensors that the user's code read, as Python text
        self.measured: dict[int, dict[str, None]] = defaultdict(dict)  # the same for tensors outside the graph, by id
        self.requires_grad: dict[Value, bool] | None = None  # the answers for inputs and weights
        self.failures: list[str] = []
        self.tensors: dict[Value, torch.Tensor] = {}
        self.rolling: Any = None  # the `Rolling` of a forward's capture
        self.skipped: list[
            tuple[int, Op]
        ] = []  # calls that returned their input and ran no op, and the next op's number

    def new_id(self) -> int:
        self.count += 1
        return self.count - 1

    def declare(self, tensor: torch.Tensor) -> Value:
        shape = tuple(tensor.shape)
        value = Value(self.new_id(), tensor.dtype, tuple(size == 1 for size in shape), shape, tensor.stride())
        self.values[id(tensor)] = tensor, value
        self.tensors[value] = tensor
        return value

    def fresh(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """A declared tensor, for which the caller adds the op."""
        with _disable_current_modes(), torch._C.DisableTorchFunction(), self.fake_mode:
            self.declare(tensor := torch.empty(shape, dtype=dtype, device=device))
        return tensor

    def value(self, tensor: torch.Tensor) -> Value:
        if id(tensor) not in self.values:
            raise Uncapturable(f"{self.line()}: it uses a tensor that is neither an argument nor part of the module")
        return self.values[id(tensor)][1]

    def _users_frame(self) -> FrameType | None:
        frame: FrameType | None = sys._getframe()
        folder = str(self.folder)
        while frame and not (self.folder and _is_the_ops(frame.f_code.co_filename, folder)):
            frame = frame.f_back
        return frame

    def line(self) -> str:
        frame = self._users_frame()
        return f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}" if frame else "the forward"

    def in_layer(self, text: str, layer: torch.nn.Module, call: Callable[[], Any]) -> Any:
        with self.naming.in_layer(text, type(layer).__name__):
            result = call()
        if id(result) in self.values:
            self.naming.note_result(text, self.value(result))
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func._schema.name.removeprefix("aten::").replace("::", ".")
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        if len(self.ops) > MAX_OPS:
            raise Uncapturable(f"{self.line()}: the forward runs more than {MAX_OPS} ops")
        if name in ("lift_fresh", "lift_fresh_copy"):
            return self._literal(args[0])
        if name in READS_VALUES:
            self.guesses.append(self.line())
            return True if name in ("is_nonzero", "equal", "allclose") else 1
        device = next((x.device.type for x in tree_leaves(args) if isinstance(x, torch.Tensor)), "")
        if (dtype := self.autocasts.get(device)) and self._casts_inside(name, func, args, kwargs, device, dtype):
            self.has_opened_ops = True
            with self, autocasting(device, dtype):
                return func._op_dk(COMPOSITE, *args, **kwargs)
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        arguments = {
            argument.name: self._argument(argument.name, given[argument.name])
            if argument.name in given
            else _frozen(argument.default_value)
            for argument in func._schema.arguments
        }
        try:
            result = func(*args, **kwargs)
        except (DataDependentOutputException, DynamicOutputShapeException):
            if (result := self.rolling and self.rolling.made_up(name, args)) is None:
                raise Uncapturable(f"{self.line()}: the result of {name} has a size that depends on values") from None
        except (UnsupportedOperatorException, NotImplementedError):
            raise Uncapturable(f"{self.line()}: {name} cannot be run without its values") from None
        operands = [leaf for leaf in tree_leaves(given) if isinstance(leaf, torch.Tensor)]
        results = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        if any(x.layout != torch.strided for x in results):
            raise Uncapturable(f"{self.line()}: {name} makes a sparse tensor")
        shares = next((self.value(x).id for x in operands if results and _share_memory(x, results[0])), None)
        written = [given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
        writes = tuple(self.value(leaf).id for leaf in tree_leaves(written) if leaf is not None)
        absent = () if result is None else tuple(place for place, x in enumerate(tree_leaves(result)) if x is None)
        if len(results) + len(absent) != len(tree_leaves(result)) and result is not None:
            raise Uncapturable(f"{self.line()}: {name} returns something other than tensors")
        if name in RETURN_THEIR_INPUT and not (value_of(arguments["train"]) and value_of(arguments["p"])):
            is_off = arguments["p" if value_of(arguments["train"]) else "train"]
            holds("==", is_off, value_of(is_off))
            return args[0]
        if name == "squeeze":
            _note_squeezed(arguments)
        values = tuple(map(self.declare, results))
        sequence = isinstance(result, list | tuple)
        facts, line = size_facts(name, arguments), self.line()
        where = self.naming.note_frame(
            self._users_frame(), lambda x: self.values[id(x)][1] if id(x) in self.values else None
        )
        op = Op(name, arguments, values, shares, writes, facts, func, sequence, line, self.is_tracking, *where)
        self.ops.append(replace(op, absent=absent) if absent else op)
        return result

    def _casts_inside(self, name: str, func: Any, args: Any, kwargs: Any, device: str, dtype: torch.dtype) -> bool:
        try:
            return casts_inside(func, args, kwargs, device, dtype)
        except (Opaque, RuntimeError):
            func(*args, **kwargs)  # raises if the fault is in its arguments
            raise Uncapturable(f"{self.line()}: autocast may change what {name} does inside") from None

    def _literal(self, tensor: torch.Tensor) -> torch.Tensor:
        with _disable_current_modes():
            data = tensor.tolist()
        fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        arguments = {"data": data if tensor.ndim else self._argument("data", data), "dtype": tensor.dtype}
        self.ops.append(Op("tensor", arguments, (self.declare(fake),), line=self.line()))
        return fake

    def _argument(self, name: str, argument: Any) -> Any:
        """The dispatcher hands over plain numbers; find the formula of each among those that the caller passed."""
        if isinstance(argument, torch.Tensor):
            return self.value(argument)
        if isinstance(argument, list | tuple):
            numeric = all(isinstance(item, Number) for item in argument) and not name.startswith("dim")
            if numeric and (same := [x for x in self.passed if value_of(x) == tuple(argument)]):
                return tuple(self._place(list(column)) for column in zip(*same, strict=True))
            return tuple(self._argument(name, item) for item in argument)
        if not isinstance(argument, Number) or name.startswith("dim"):
            return argument
        numbers = [x for item in self.passed for x in (item if isinstance(item, tuple) else [item])]
        same = [
            x
            for x in numbers
            if value_of(x) == argument and isinstance(value_of(x), bool) == isinstance(argument, bool)
        ]
        return self._place(same) if any(isinstance(x, Term) for x in same) else argument

    def _place(self, equal: list[Any]) -> Any:
        """Any of these may be the one; the graph is right as long as they stay equal."""
        for other in equal[1:]:
            holds("==", equal[0], other)
        self.placed.update(x for x in equal if isinstance(x, Term))
        return equal[0]


class _Formulas(TorchFunctionMode):
    """Hands out sizes as traced numbers, and tells the recorder which ones come back as arguments."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(getattr(func, "__self__", None), "__name__", "") if func.__name__ == "__get__" else func.__name__
        try:
            return self._run(name, func, args, kwargs)
        except (RuntimeError, IndexError, ValueError) as error:  # at other sizes it might not have been raised
            self.recorder.failures.append(f"{self.recorder.line()}: it goes on after a {type(error).__name__}")
            raise

    def _run(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        recorder = self.recorder
        tensor = args[0] if args and isinstance(args[0], torch.Tensor) else None
        if tensor is not None and name in ("shape", "size", "numel", "nelement", "nbytes", "__len__"):
            if id(tensor) in recorder.values:
                return self._sizes(name, *args, **kwargs)
            recorder.measured[id(tensor)]["shape"] = None
            return func(*args, **kwargs)
        if recorder.rolling and (rolled := self._in_rolled_loop(name, args, kwargs)) is not NotImplemented:
            return rolled
        if name in ("tolist", "numpy", "__array__", "data_ptr", "stride", "register_hook", "retain_grad"):
            raise Uncapturable(f"{recorder.line()}: it calls {name}() on a tensor")
        if func in COMPOSITES and (parts := self._composite(func, args, kwargs)) is not None:
            return parts
        if name == "tensor_split" and len(args) > 1 and isinstance(args[1], list | tuple):
            return self._slices(*args, **kwargs)
        if name in ("__getitem__", "__setitem__"):
            args = (*self._slice_first(args[0], args[1]), *args[2:])
        result = self._with_selections(func, args, kwargs)
        if result is tensor and (name == "contiguous" or "memory_format" in kwargs) and id(tensor) in recorder.values:
            value = recorder.values[id(result)][1]
            recorder.skipped.append((len(recorder.ops), Op("contiguous", {"self": value}, (value,), value.id)))
        is_answer = not isinstance(result, torch.Tensor | tuple | list) and (
            result is not None or name in ("grad", "grad_fn", "_base", "__set__")
        )
        if tensor is None or not is_answer:
            return result
        if id(tensor) not in recorder.values:
            recorder.measured[id(tensor)].update(
                {} if name in ("device", "__hash__") else {"dtype": None, "ndim": None}
            )
        return result if name in GUARDED or not _is_called_by_user() else self._answer(name, tensor, kwargs, result)

    def _with_selections(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        ops, rolling = self.recorder.ops, self.recorder.rolling
        count, result = len(ops), self._call(func, args, kwargs)
        if not rolling or rolling.body or not rolling.selections.are_in(ops[count:]):
            return result
        recorded, ops[count:] = ops[count:], []
        with self:
            return rolling.selections.replayed(recorded, result)

    def _in_rolled_loop(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name not in ("stack", "cat", "concat", "concatenate", "nonzero", "item", "__bool__", "__getitem__"):
            return NotImplemented
        with self:
            return self.recorder.rolling.called(name, args, kwargs)

    def _composite(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        schema, function = func._schema.arguments, COMPOSITES[func]
        given = {x.name: x.default_value for x in schema} | kwargs
        given |= zip((x.name for x in schema), args, strict=False)
        with self:
            parts = function(**{name: given[name] for name in inspect.signature(function).parameters})
        if parts is None:
            return None
        with _disable_current_modes(), self.recorder.fake_mode:
            wanted = func(*_untraced(args, []), **{key: _untraced(value, []) for key, value in kwargs.items()})

        def like(place: int, part: Any, model: torch.Tensor | None) -> torch.Tensor | None:
            if model is None:
                return None
            if part is NotImplemented or part.shape != model.shape:  # such as statistics that the op leaves empty
                return self._call(func, args, kwargs)[place]
            with self:
                return part.to(model.dtype)

        if isinstance(wanted, torch.Tensor):
            return like(0, parts, wanted)
        return tuple(like(place, *pair) for place, pair in enumerate(zip(parts, wanted, strict=True)))

    def _answer(self, name: str, tensor: torch.Tensor, kwargs: dict[str, Any], result: Any) -> Any:
        """The user's code asks something about a tensor that the guard would not check by itself."""
        recorder, value = self.recorder, self.recorder.value(tensor)
        if name in ("is_cuda", "is_cpu", "get_device"):
            recorder.asked.append(("is_cpu", value, tensor.is_cpu))
        elif name == "is_contiguous":
            recorder.asked.append((f"is_contiguous({', '.join(f'{k}={x}' for k, x in kwargs.items())})", value, result))
        elif name == "requires_grad" and recorder.requires_grad is not None:
            recorder.asked.append((name, value, result := recorder.requires_grad.get(value, False)))
        else:
            raise Uncapturable(f"{recorder.line()}: it uses {name.strip('_')} of a tensor")
        return result

    def _sizes(self, name: str, tensor: torch.Tensor, dim: int | None = None) -> Any:
        value = self.recorder.value(tensor)
        sizes = [traced(Term("dim", (value.id, axis), size)) for axis, size in enumerate(value.shape)]
        if name in ("numel", "nelement", "nbytes"):
            total = value.dtype.itemsize if name == "nbytes" else 1
            for size in sizes:
                total = size * total
            return total
        if name == "__len__":
            return sizes[0] if sizes else len(tensor)
        return torch.Size(sizes) if dim is None else sizes[dim]

    def _slices(self, tensor: torch.Tensor, cuts: Sequence[Any], dim: int = 0) -> tuple[torch.Tensor, ...]:
        """Each part is an op of its own, so that an empty one keeps no other from a kernel."""
        edges = pairwise([None, *cuts, None])
        return tuple(self._call(aten.slice.Tensor, (tensor, dim, *ends), {}, skip=2) for ends in edges)

    def _slice_first(self, tensor: torch.Tensor, key: Any) -> tuple[torch.Tensor, Any]:
        """Indexing skips a slice that happens to cover its axis, and would lose the formula of its bounds."""
        items = list(key) if isinstance(key, tuple) else [key]
        widths = list(map(_axes_indexed, items))
        dim = 0
        for position, item in enumerate(items):
            if isinstance(item, slice) and self.recorder.rolling and self.recorder.rolling.body:
                with self:
                    start, stop = (x.item() if isinstance(x, torch.Tensor) else x for x in (item.start, item.stop))
                item = slice(start, stop, item.step)
            if isinstance(item, slice) and not any(isinstance(x, torch.Tensor) for x in (item.start, item.stop)):
                if item.start is not None or item.stop is not None:
                    tensor = self._call(aten.slice.Tensor, (tensor, dim, item.start, item.stop), {}, skip=2)
                items[position] = slice(None, None, item.step)
            dim += tensor.ndim - sum(widths) if item is ... else widths[position]
        return tensor, tuple(items) if isinstance(key, tuple) else items[0]

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], skip: int = 0) -> Any:
        recorder = self.recorder
        given = [*args[skip:], *(value for key, value in kwargs.items() if not key.startswith("dim"))]
        loose = tuple(term_of(x) for x in args[skip:] if isinstance(x, Number))
        lists = [
            tuple(term_of(x) for x in item if isinstance(x, Number)) for item in given if isinstance(item, list | tuple)
        ]
        recorder.passed = [loose, *lists, *(term_of(x) for x in given[len(args) - skip :] if isinstance(x, Number))]
        recorder.placed, recorder.is_tracking = set(), torch.is_grad_enabled()
        recorder.autocasts = enabled_autocasts()
        terms: list[Term] = []
        result = func(*_untraced(args, terms), **{key: _untraced(value, terms) for key, value in kwargs.items()})
        for term in terms:
            if term not in recorder.placed:
                holds("==", term, term.value)
        recorder.passed = []
        recorder.tracks_gradients |= isinstance(result, torch.Tensor | tuple) and torch.is_grad_enabled()
        return result


def _is_called_by_user() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") in _IN_BETWEEN:
        frame = frame.f_back
    return bool(frame and is_users(frame.f_globals.get("__name__")))


def _note_squeezed(arguments: dict[str, Any]) -> None:
    """Which dimensions `squeeze` drops depends on their sizes."""
    tensor = arguments["self"]
    named = [dim % max(len(tensor.shape), 1) for dim in tree_leaves(value_of(arguments.get("dim", ())))]
    for dim, size in enumerate(tensor.shape):
        if size != 1 and (dim in named or "dim" not in arguments):
            holds("!=", Term("dim", (tensor.id, dim), size), 1)


def _is_the_ops(file: str, folder: str) -> bool:
    return file.rpartition("/")[0] == folder or not file.startswith(_NOT_THE_OPS)


def _share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def _axes_indexed(item: Any) -> int:
    if isinstance(item, torch.Tensor):
        return item.ndim if item.dtype == torch.bool else 1
    return 0 if item is None or item is ... else 1


def _untraced(argument: Any, terms: list[Term]) -> Any:
    if isinstance(argument, Traced):
        terms.append(argument.term)
        return argument.term.value
    if isinstance(argument, slice):
        return slice(*_untraced((argument.start, argument.stop, argument.step), terms))
    if isinstance(argument, list | tuple):
        return (list if isinstance(argument, list) else tuple)(_untraced(item, terms) for item in argument)
    return argument


def _frozen(default: Any) -> Any:
    return tuple(default) if isinstance(default, list) else default


def _passes_on_training(*tensors: Any) -> bool:
    """Dropout and batch norm hand that flag to C++, which takes no traced bool. They work nothing out from a size."""
    return any(isinstance(x, Traced) and isinstance(x, bool) for x in sys._getframe(1).f_locals.values())


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    """PyTorch's Python functions compute with sizes too, so they are followed line by line and not as one call."""
    with ExitStack() as stack:
        for module in (torch.nn.functional, torch.functional):
            for name in (name for name in vars(module) if name.startswith("has_torch_function")):
                is_one_call = _passes_on_training if name != "has_torch_function" else lambda tensors: False
                stack.enter_context(patch.object(module, name, is_one_call))
        with torch.inference_mode(), torch.enable_grad(), recorder.fake_mode, recorder, _Formulas(recorder):
            yield
