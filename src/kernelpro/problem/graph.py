"""A captured forward: high-level ATen ops over tensors, with formulas in place of the literals that can vary."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import torch

from kernelpro.problem.scalars import Term, value_of

SMALLEST_SIZE = 8  # smaller integers are structure (strides, windows, axes): never resized, never symbolic


# The names that the Python of a kernel file uses beside the forward's arguments.
RESERVED = {
    *("self", "torch", "triton", "tl", "libdevice", "math", "numpy", "super", "type", "isinstance", "hasattr", "id"),
    *("len", "bool", "int", "float", "list", "min", "max", "abs", "device", "tensors", "reason", "setting", "call"),
    *(
        "cdiv",
        "with_tf32",
        "note_writes",
        "copy_back",
        "overlaps",
        "changed_setting",
        "check_tensors",
        "has_global_hooks",
    ),
    *("run_kernels", "guard", "warn_uncovered", "record_launches", "record_graph", "Call", "Kernels", "SETTINGS"),
    *("with_tape", "gradients_from_tape", "autocasts", "rules"),
}


def variable_for(parameter: str) -> str:
    """What a graph's sources call an argument of the forward."""
    return f"{parameter}_arg" if re.sub("(_arg)+$", "", parameter) in RESERVED else parameter


def path_of(source: str) -> list[str]:
    """The attributes, keys and indices on the way to an argument, a weight or a setting."""
    return re.findall(r"\w+", source.removeprefix("self.").replace("._modules", "")) or ["value"]


def name_of(source: str) -> str:
    """A variable's name for it. That of a weight says which kind of layer has it, and not where that layer is."""
    path = [word for part in path_of(source) if (word := part.strip("_"))] or ["value"]
    words = [word for word in path[:-1] if not word.isdigit()][-1:] if source.startswith("self.") else path[:-1]
    name = "_".join([*words, path[-1]])
    return name if name.isidentifier() else f"layer_{name}"


AutocastState = tuple[str, torch.dtype] | None  # a device type and its autocast dtype; None if autocast is off


class Uncapturable(Exception):
    """The forward does something that no fixed graph can stand for."""


@dataclass(frozen=True)
class Value:
    """A tensor. Equality leaves out its sizes, but not which of them are 1, so graphs compare across sizes."""

    id: int
    dtype: torch.dtype
    unit_dims: tuple[bool, ...]
    shape: tuple[int, ...] = field(compare=False)
    strides: tuple[int, ...] = field(compare=False)

    @property
    def numel(self) -> int:
        return prod(self.shape)


@dataclass(frozen=True)
class Op:
    name: str  # of the ATen op, without its overload; "module" for a layer that is called as it is
    arguments: dict[str, Any]  # all of the schema's, in order; lists are tuples
    results: tuple[Value, ...]
    shares: int | None = None  # the id of the argument whose memory the results use
    writes: tuple[int, ...] = ()  # the ids of the arguments it changes
    facts: tuple[Any, ...] = ()  # what else about the sizes decides its meaning, such as whether a chunk is even
    overload: Any = field(default=None, compare=False)
    returns_sequence: bool = False
    line: str = field(default="", compare=False)
    is_tracked: bool = True  # False under `no_grad`
    layer: str = field(default="", compare=False)  # how the forward reads the innermost layer in which it ran
    function: str = field(default="", compare=False)  # the user's function that ran it, or for a forward the class
    absent: tuple[int, ...] = ()  # the places in the sequence that it returns which hold None
    # If autograd itself gives its gradients: by which of `tensors()`. Its last result is then autograd's tape.
    taped: tuple[int, ...] = ()

    def tensors(self) -> list[Value]:
        leaves = [x for value in self.arguments.values() for x in (value if isinstance(value, tuple) else [value])]
        return [leaf for leaf in leaves if isinstance(leaf, Value)]


@dataclass(frozen=True)
class Free:
    """Among the settings: a number that the kernels take as an argument, unless lowering needs its value."""

    source: str
    kind: str


@dataclass(frozen=True)
class Graph:
    """One module's forward. Sources are named by the Python text that reads them inside that forward."""

    path: str  # of the module within the model; empty for the model itself
    parameters: str  # the forward's signature
    inputs: dict[str, Value]
    weights: dict[str, Value]  # parameters, buffers and other tensors that outlive the call
    fixed: dict[str, Any]  # arguments that must be the same again, such as None or a flag
    settings: dict[Any, Any]  # all else that it read, as `matching.mismatch` takes it
    sources: dict[str, Term]  # the numbers that may vary
    branches: tuple[Term, ...]
    ops: tuple[Op, ...]
    result: Any  # a nest of tuples, lists and dicts over values, terms and literals
    assigned: dict[str, Value]  # attributes that the forward rebinds
    tracks_gradients: bool = True  # False if it does all its work under `no_grad`
    names: dict[int, str] = field(default_factory=dict, compare=False)  # of values, from the user's variables
    gradients: dict[str, Value | None] = field(default_factory=dict)  # of inputs and weights, in a joint graph
    clauses: tuple[str, ...] = ()  # Python that must be true of its tensors: which are tied, say, or contiguous
    autocasts: tuple[AutocastState, ...] = field(default=(None,), compare=False)  # those under which it is right
    enters_autocast: bool = False
    has_opened_ops: bool = False  # it has the parts of a composite op, since autocast changes one of them
    asks_for_types: bool = False  # it may treat an int otherwise than a float
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    rolled: frozenset[tuple[str, int]] = frozenset()  # the function and line of each loop that was captured once
    layers: dict[str, str] = field(default_factory=dict, compare=False)  # the class of each that was called
    size_names: dict[tuple[int, int], str] = field(default_factory=dict, compare=False)  # by value and dimension


def functional_twin(op: Op, target: Value) -> Op | None:
    """The op that returns, as `target`, what `op` writes in place."""
    name = f"__{op.name[3:]}" if op.name.startswith("__i") else op.name.removesuffix("_")
    packet = getattr(torch.ops.aten, name, None)
    wanted = [argument for argument in op.arguments if argument != "out"]
    for overload in (getattr(packet, overload) for overload in packet.overloads()) if packet else ():
        schema = {argument.name: str(argument.type) for argument in overload._schema.arguments}
        given = {argument.name: str(argument.type) for argument in op.overload._schema.arguments}
        if list(schema) == wanted and all(schema[key] == given[key] for key in wanted):
            arguments = {key: op.arguments[key] for key in wanted}
            return replace(
                op, name=name, arguments=arguments, results=(target,), shares=None, writes=(), overload=overload
            )
    return None


def first_dim_holding(shape: Sequence[int], size: int) -> int:
    """The fewest last dimensions whose product is a multiple of `size` begin here."""
    return next((dim for dim in range(len(shape), 0, -1) if prod(shape[dim:]) % size == 0), 0)


def size_facts(name: str, arguments: dict[str, Any]) -> tuple[Any, ...]:
    """The relations between an op's sizes that a lowering may build on. Resizing must keep them."""
    plain = {key: value_of(argument) for key, argument in arguments.items()}
    tensor: Any = plain.get("self", plain.get("input"))
    if name == "slice":
        size = tensor.shape[plain["dim"]]
        return tuple((end or 0) < 0 for end in (plain["start"], plain["end"])) + tuple(
            abs(end or 0) > size for end in (plain["start"], plain["end"])
        )
    if name == "topk":
        return (plain["k"],)
    if name in ("view", "reshape") and -1 in (wanted := plain.get("size") or plain.get("shape") or ()):
        trailing = prod(wanted[wanted.index(-1) + 1 :]) or 1
        return (first := first_dim_holding(tensor.shape, trailing)), prod(tensor.shape[first:]) == trailing
    if name == "chunk":
        return (tensor.shape[plain["dim"]] % plain["chunks"] == 0,)
    if name == "split" and isinstance(plain["split_size"], int):
        return (tensor.shape[plain["dim"]] % plain["split_size"] == 0,)
    if name.startswith("adaptive_") and "output_size" in plain:
        wanted = plain["output_size"]
        return tuple(size % out == 0 for size, out in zip(tensor.shape[-len(wanted) :], wanted, strict=True))
    return ()
