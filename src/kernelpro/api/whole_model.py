"""`kernelpro.optimize` for a whole model: a twin of it whose forward goes through the `torch.compile` backend."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
import triton
from pydantic import TypeAdapter, ValidationError
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from kernelpro.api import cache
from kernelpro.api.backend import Backend, Traced
from kernelpro.api.drop_in import twin_or_function
from kernelpro.api.folder import RESULT
from kernelpro.api.options import Options
from kernelpro.api.region_search import say
from kernelpro.intercept.torch_calls import tensors_in
from kernelpro.problem.blame import first_line
from kernelpro.problem.capture import MOST_REAL_ELEMENTS
from kernelpro.problem.live import file_name_for, kind_of
from kernelpro.problem.tracer import is_weight_hook
from kernelpro.problem.unallocated import as_fake
from kernelpro.records import InputError
from kernelpro.report.model_result import ModelResult

Example = tuple[tuple[Any, ...], dict[str, Any]]
MOST_GRAPHS = 64  # Dynamo's own limit of 8 is passed by prefill, decoding and training at a few shapes
_NUMBERS = itertools.count()


def _call(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _compiled(backend: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Each model gets a code object of its own, by which Dynamo keeps its graphs and the sizes that have varied."""
    code = _call.__code__.replace(co_name=f"forward_{next(_NUMBERS)}")
    return torch.compile(FunctionType(code, globals()), backend=backend, **options)


class CompiledForward:
    """The `forward` of one instance. Its class stays as it is, which libraries look up by name."""

    def __init__(self, module: torch.nn.Module, options: Options, result: ModelResult) -> None:
        self.module, self.options, self.result = module, options, result
        self.replaced = vars(module).get("forward")
        self._shows_result = not hasattr(module, "result")
        vars(module).update({"forward": self} | ({"result": result} if self._shows_result else {}))
        if hasattr(module, "get_compiled_call"):  # with a static cache, transformers would hand decoding to Inductor
            vars(module)["get_compiled_call"] = functools.partial(_own_call, module)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("backend", "compiled")}

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.replaced or type(self.module).forward.__get__(self.module)

    @functools.cached_property
    def backend(self) -> Backend:
        return Backend(self.options, self.result)

    @functools.cached_property
    def compiled(self) -> Callable[..., Any]:
        return _compiled(self.backend)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        tensors = itertools.chain(self.module.parameters(), tensors_in((args, kwargs)))
        if not (triton.knobs.runtime.interpret or (torch.cuda.is_available() and any(x.is_cuda for x in tensors))):
            self.backend.warn_of_no_gpu()
            return self.__wrapped__(*args, **kwargs)
        try:
            with torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS, suppress_errors=True):
                return self.compiled(self.__wrapped__, *args, **kwargs)
        finally:
            self.show_result()

    def show_result(self) -> None:
        self.result = self.backend.result
        if self._shows_result:
            vars(self.module)["result"] = self.result


def _own_call(module: torch.nn.Module, configuration: Any = None) -> Callable[..., Any]:
    return module.__call__


def in_regions(module: Any, examples: Sequence[Example], options: Options) -> torch.nn.Module:
    fast, name = twin_or_function(module), file_name_for(kind_of(module))
    folder = options.cache / f"{name}-{options.key(*_outline(fast, examples), options.budget, options.time_limit)}"
    with cache.waiting_for(folder):
        stored = _stored(folder)
        blank = ModelResult(name, "unchanged", settings=options.settings, folder=folder)
        untouched = None if stored else twin_or_function(module)
        forward = CompiledForward(fast, options, stored or blank)
        if untouched is not None:
            _search(forward.backend, untouched, examples)
    if untouched is not None and any(x.is_cuda for x in (*fast.parameters(), *tensors_in(examples))):
        # Whatever keeps this from running is met again, or not, in the user's own first call.
        with suppress(Exception, KeyboardInterrupt), torch.set_grad_enabled(options.backward), torch.random.fork_rng():
            for example in examples:  # the first call of each graph checks it and times it as a whole
                twin, (args, kwargs) = _copied(untouched, example, _sharing_parameters)
                forward.compiled(twin.forward, *args, **kwargs)
    forward.show_result()
    return fast


def _search(backend: Backend, module: torch.nn.Module, examples: Sequence[Example]) -> None:
    """The graphs are found on fake tensors. Whichever is missed that way is searched when a call first needs it."""
    graphs: list[Traced] = []

    def collect(graph: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        graphs.append(backend.traced(graph, example_inputs))
        return graph.forward

    say(f"tracing {backend.result.problem}")
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    try:
        for example in examples:
            try:
                twin, (args, kwargs) = _copied(module, example, functools.partial(_fake, mode))
                with mode, torch.set_grad_enabled(backend.options.backward):
                    _compiled(collect, dynamic=False)(twin.forward, *args, **kwargs)
            except Exception as error:
                _refuse_if_wrong(module, example)
                say(f"the rest of it will be traced in its first call, since it needs values: {first_line(error)}")
    except KeyboardInterrupt:
        backend.search.is_interrupted = True
    backend.tune(graphs)


def _refuse_if_wrong(module: torch.nn.Module, example: Example) -> None:
    """Tells a fault of the example from a limit of fake tensors, where the model is small enough to try."""
    tensors = [*module.state_dict().values(), *tensors_in(example)]
    has_hooks = any(layer._forward_pre_hooks or layer._forward_hooks for layer in module.modules())
    if has_hooks or any(x.is_meta for x in tensors) or sum(x.numel() for x in tensors) > MOST_REAL_ELEMENTS:
        return
    try:
        twin, (args, kwargs) = _copied(module, example, _sharing_parameters)
    except (TypeError, RuntimeError):
        return
    try:
        with torch.no_grad(), torch.random.fork_rng():
            twin.forward(*args, **kwargs)
    except Exception as error:
        raise InputError(f"forward() raised {first_line(error)}") from error


def _fake(mode: FakeTensorMode, tensor: torch.Tensor) -> torch.Tensor:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    fake = as_fake(tensor, mode, device if tensor.is_meta else str(tensor.device)).requires_grad_(tensor.requires_grad)
    return torch.nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else fake


def _sharing_parameters(tensor: torch.Tensor) -> torch.Tensor:
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return tensor if is_parameter else tensor.detach().clone().requires_grad_(tensor.requires_grad)


class _Converting(TorchFunctionMode):
    """`deepcopy` hands each tensor that it meets to `convert`."""

    def __init__(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.convert = convert

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.convert(args[0]) if function is torch.Tensor.__deepcopy__ else function(*args, **kwargs or {})


def _copied(
    module: torch.nn.Module, example: Example, convert: Callable[[torch.Tensor], torch.Tensor]
) -> tuple[torch.nn.Module, Example]:
    """Copies that a forward may change, without the user's hooks. An attribute that cannot be copied is shared."""
    copies: dict[int, Any] = {id(x): convert(x) for x in module.parameters()}
    twins = {id(layer): object.__new__(type(layer)) for layer in module.modules()}
    copies |= twins
    with _Converting(convert):
        for layer in module.modules():
            for name, value in vars(layer).items():
                if name.startswith("_") and name.endswith("_hooks") and isinstance(value, dict):
                    value = type(value)((key, x) for key, x in value.items() if is_weight_hook(x))
                with suppress(Exception):
                    value = copy.deepcopy(value, copies)
                vars(twins[id(layer)])[name] = value
        return twins[id(module)], copy.deepcopy(example, copies)


def _outline(module: torch.nn.Module, examples: Sequence[Example]) -> Iterator[Any]:
    """What a stored result is found by, with no tracing. The kernels do not depend on it: they go by their region."""
    for x in (*module.parameters(), *module.buffers(), *tree_leaves(examples)):
        is_plain = x is None or isinstance(x, int | float | str)
        yield (x.shape, x.dtype, x.device.type, x.requires_grad) if torch.is_tensor(x) else x if is_plain else type(x)
    yield repr(module), repr(getattr(module, "config", None)), module.training, [list(kwargs) for _, kwargs in examples]
    yield [torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cuda", "cpu")]
    for kind in dict.fromkeys(vars(layer).get("forward") or type(layer).forward for layer in module.modules()):
        code = getattr(inspect.unwrap(kind), "__code__", None)
        yield code and (code.co_qualname, code.co_code, code.co_names)


def _stored(folder: Path) -> ModelResult | None:
    """Unless it is missing, damaged or unfinished."""
    with suppress(OSError, ValidationError):
        result = TypeAdapter(ModelResult).validate_json((folder / RESULT).read_bytes())
        has_files = all(Path(x.kernel_file).exists() for x in result.regions if x.kernel_file)
        return replace(result, folder=folder) if has_files and result.ending != "interrupted" else None
    return None
