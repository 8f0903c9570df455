"""All that a call returns or changes, as named flat values that can leave the process."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy
import torch

WHOLE_ELEMENTS = 1 << 21  # a larger tensor is compared on a sample, or chunk by chunk
SAMPLE_ELEMENTS = 1 << 18
EDGE_ELEMENTS = 1 << 13
CHUNK_ELEMENTS = 1 << 24
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Leaf:
    form: str  # such as "float32[8, 250]", "None" or the name of a class
    alias: str | None = None  # for an output: the input, weight or earlier output whose memory it shares
    data: bytes | None = None  # its sample; None for an input or a weight that the call left alone
    has_nan: bool = False  # in all of it, sampled or not


def named(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Tuples and lists count as the same structure."""
    if isinstance(value, Mapping) and value:
        for key, item in value.items():
            yield from named(item, f"{name}[{key!r}]")
    elif isinstance(value, tuple | list) and value:
        for index, item in enumerate(value):
            yield from named(item, f"{name}[{index}]")
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from named(getattr(value, field.name), f"{name}.{field.name}")
    else:
        yield name, value


def state_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, buffers and plain tensor attributes."""
    return {
        ".".join(filter(None, ("self", path, name))): value
        for path, layer in model.named_modules(remove_duplicate=False)
        for name, value in (*layer._parameters.items(), *layer._buffers.items(), *vars(layer).items())
        if isinstance(value, torch.Tensor)
    }


def is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter)


def form_of(value: Any, device: str) -> str:
    if not is_plain(value):
        return repr(value) if value is None or isinstance(value, str) else f"a {type(value).__name__}"
    elsewhere = "" if value.device.type == device else f" on {value.device.type}"
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{elsewhere}"


def as_tensor(value: Any) -> torch.Tensor | None:
    """The numbers in a leaf, if it has any."""
    if isinstance(value, int | float):
        return torch.tensor(value)
    if not is_plain(value) or value.is_meta:
        return None
    dense = value.detach() if value.layout == torch.strided else value.to_dense()
    return torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense.resolve_neg()


def bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_BITS[tensor.element_size()])


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(bits(first), bits(second))


@lru_cache(maxsize=8)
def sample_positions(elements: int, device: torch.device) -> torch.Tensor:
    """Both ends, where mask and offset faults show, and random places between."""
    between = numpy.sort(numpy.random.default_rng(0).integers(elements, size=SAMPLE_ELEMENTS))
    edge = numpy.arange(EDGE_ELEMENTS)
    return torch.from_numpy(numpy.concatenate([edge, between, edge + (elements - EDGE_ELEMENTS)])).to(device)


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """A flat copy in row-major order: of all the elements, unless there are very many."""
    tensor = tensor.detach()
    if tensor.numel() <= WHOLE_ELEMENTS:
        return bits(tensor).clone(memory_format=torch.contiguous_format).view(-1).view(tensor.dtype)
    return bits(tensor).take(sample_positions(tensor.numel(), tensor.device)).view(tensor.dtype)


def chunk(tensor: torch.Tensor, start: int) -> torch.Tensor:
    positions = torch.arange(start, min(start + CHUNK_ELEMENTS, tensor.numel()), device=tensor.device)
    return bits(tensor).take(positions).view(tensor.dtype)


def has_nan(tensor: torch.Tensor) -> bool:
    """By the maximum, which unlike `isnan` needs no temporary of the tensor's size."""
    has_maximum = tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() > 0
    return has_maximum and bool(tensor.max().isnan())


def to_bytes(flat: torch.Tensor) -> bytes:
    return bits(flat).cpu().numpy().tobytes()


def from_bytes(data: bytes, like: torch.Tensor) -> torch.Tensor:
    if len(data) != like.nbytes:
        raise ValueError(f"{len(data)} bytes were sent for a tensor of {like.nbytes}")
    if not data:
        return like
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(like.device).view(like.dtype)
