"""Let Inductor compile for a card without using it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch


def compile_only(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """A backend that compiles as Inductor does, and then runs the graph as it was, since its tensors are fake."""
    from torch._inductor.compile_fx import compile_fx

    uncompiled = torch.fx.GraphModule(graph, torch.fx.Graph.__deepcopy__(graph.graph))
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        compile_fx(graph, inputs)
    return uncompiled.forward


@contextmanager
def without_benchmarks() -> Iterator[None]:
    """Inductor times a matmul to decide whether to pad it. Beside other work on the card it could decide wrongly."""
    from torch._inductor.fx_passes import pad_mm

    def decided_earlier(key: str) -> bool:
        if (should_pad := cached(key)) is None:
            raise RuntimeError("this needs the card")
        return should_pad

    cached = pad_mm.get_cached_should_pad
    with patch.object(pad_mm, "get_cached_should_pad", decided_earlier):
        yield
