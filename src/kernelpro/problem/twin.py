"""A module that shares the weights of another. Kernel files carry this function's text."""

from __future__ import annotations

import torch


def twin_of(layer: torch.nn.Module) -> torch.nn.Module:
    """Another tree of layers over the same parameters and buffers. Removing a hook removes it from both."""
    twin = object.__new__(type(layer))
    for name, x in vars(layer).items():
        is_shared = not isinstance(x, (dict, set)) or (name.startswith("_") and "_hooks" in name and x)
        # FSDP swaps the parameters of the layers that it has sharded.
        is_shared = is_shared or (name == "_parameters" and any(hasattr(p, "placements") for p in x.values()))
        vars(twin)[name] = x if is_shared else x.copy()
    twin._modules.update({name: twin_of(x) for name, x in layer._modules.items() if x is not None})
    return twin
