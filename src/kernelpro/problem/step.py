"""One call of a model as the op defines it: the forward, under its autocast, and with `backward` the gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from kernelpro.problem.autocast import autocasting
from kernelpro.problem.layouts import Layout, laid_out
from kernelpro.problem.opfile import Problem

GRADIENTS = "gradient"


@contextmanager
def _with_autograd() -> Iterator[None]:
    """Profilers run calls below autograd. In this thread, a candidate's backward is watched as its forward is."""
    allowed = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
    with allowed, torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        yield


class Stepper:
    """Draws the gradients of the outputs, which are the same for a model, its float64 copy and any candidate."""

    def __init__(self, problem: Problem, device: str = "cpu") -> None:
        self.problem, self._device, self._seed = problem, device, 0
        self._layout: Layout = "declared"
        self._types: dict[int, torch.dtype] = {}  # of each output, as the first model to be called gave it
        self._drawn: dict[int, tuple[Any, torch.Tensor]] = {}
        self._differentiated = problem.differentiated_inputs() if problem.backward else frozenset()

    def reseed(self, seed: int, layout: Layout) -> None:
        """Gradients of known shapes are drawn now, so that a timed call does not pay for it."""
        self._seed, self._layout = seed, layout
        for place, (_, drawn) in list(self._drawn.items()):
            self._seed_for(place, drawn)

    def of(self, model: torch.nn.Module, forward: Callable[..., Any] | None = None) -> Callable[..., Any]:
        """`forward` is the model itself, or a function that calls it."""
        forward = model if forward is None else forward  # a compiled module raises when it is asked for its truth
        if self.problem.autocast:
            forward = partial(self._under_autocast, forward)
        if not self.problem.backward:
            return forward
        parameters = {f"self.{name}": x for name, x in model.named_parameters() if x.requires_grad}
        return lambda *inputs: self._with_gradients(forward, inputs, parameters)

    def _under_autocast(self, forward: Callable[..., Any], *inputs: Any) -> Any:
        with autocasting(self._device, self.problem.autocast_dtype):
            return forward(*inputs)

    def _with_gradients(self, forward: Callable[..., Any], inputs: Any, parameters: dict[str, Any]) -> dict[str, Any]:
        leaves, nest = tree_flatten(inputs)
        for place in self._differentiated:
            leaves[place] = leaves[place].detach().requires_grad_()
        sources = {f"input {place}": leaves[place] for place in sorted(self._differentiated)} | parameters
        with _with_autograd():
            result = forward(*tree_unflatten(leaves, nest))
            outputs = {n: x for n, x in enumerate(tree_leaves(result)) if getattr(x, "requires_grad", False)}
            seeds = [self._seed_for(place, output) for place, output in outputs.items()]
            # An output that has lost its history gives gradients of zero, which the comparison then finds wrong.
            found = torch.autograd.grad(list(outputs.values()), list(sources.values()), seeds, allow_unused=True)
        gradients = {
            name: torch.zeros_like(source) if gradient is None else gradient
            for (name, source), gradient in zip(sources.items(), found, strict=True)
        }
        return {"forward": tree_map_only(torch.Tensor, torch.Tensor.detach, result), GRADIENTS: gradients}

    def _seed_for(self, place: int, output: torch.Tensor) -> torch.Tensor:
        if isinstance(output, FakeTensor):
            return torch.empty(output.shape, dtype=output.dtype, device=output.device)
        key = self._seed, self._layout, output.shape, output.dtype
        if self._drawn.get(place, [None])[0] != key:
            with _disable_current_modes():
                # With the inputs' own seed it would equal an input, and a norm's gradient would then vanish.
                generator = torch.Generator(output.device).manual_seed(hash((self._seed, place)) % 2**32)
                drawn = torch.randn(output.shape, generator=generator, dtype=torch.float32, device=output.device)
                drawn = drawn.to(self._types.setdefault(place, output.dtype)).to(output.dtype)
                self._drawn[place] = key, laid_out(drawn, self._layout)
        return self._drawn[place][1]
