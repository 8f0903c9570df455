"""What the kernel file calls things: by the user's own names where there are any, and otherwise by what they mean."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterable

from kernelpro.compiler.ir.chains import Attend
from kernelpro.compiler.ir.expr import Scalar, Tensor
from kernelpro.compiler.ir.index import Atom, Axis, Div, Mod, Named, Poly, Symbol, poly
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.ir.program import Program
from kernelpro.compiler.passes.ordering import Steps
from kernelpro.compiler.wrapper.text import Names
from kernelpro.problem.graph import path_of

COPIES = {"to": "cast", "to_copy": "cast", "type_as": "cast", "convert_element_type": "cast", "tensor": "fill"}
COPIES |= dict.fromkeys(("clone", "contiguous", "reshape", "flatten"), "copy")
BY_RANK = {1: ["length"], 2: ["rows", "cols"], 3: ["batch", "rows", "cols"], 4: ["batch", "groups", "rows", "cols"]}


def snake_case(name: str) -> str:
    return (
        re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name)
        .strip("_")
        .lower()
    )


def owners(text: str) -> list[str]:
    """Ever longer names for the layer or argument that `text` reads: `q_proj`, `q_proj_3`, `layers_3_attn_q_proj`."""
    path = path_of(text)
    words, numbers = [x for x in path if not x.isdigit()] or ["layer"], [x for x in path if x.isdigit()]
    return [words[-1], "_".join([words[-1], *numbers]), "_".join(["layer"] * path[0].isdigit() + path)]


class SizeMeanings:
    """The name that each size would have if no other wanted it."""

    def __init__(self, program: Program, constants: dict[str, int]) -> None:
        """The user's variables come first, then the op file's `constants`, then what a size means to the ops."""
        self.names: dict[Atom, str] = dict(program.size_variables)
        given = dict.fromkeys(size for tensor in program.tensors if tensor.text for size in tensor.shape)
        for name, value in constants.items():
            equal = [size for size in given if size.hint == value and size.atom and size.atom not in self.names]
            is_clear = len(equal) == 1 or (equal and equal[0] not in program.meanings)
            if is_clear and isinstance(symbol := equal[0].atom, Symbol) and symbol.dimension_of:
                self.names[symbol] = name
        by_place = [pair for x in program.tensors for pair in zip(x.shape, BY_RANK.get(len(x.shape), ()), strict=False)]
        for meanings in (program.meanings.items(), by_place):
            for size, meaning in sorted(meanings, key=lambda pair: pair[0].atom is None):
                self._note(size, meaning)

    def _note(self, size: Poly, meaning: str) -> None:
        """If it has been split into two factors, the one that was worked out is named after the whole and the other."""
        if size.atom:
            self.names.setdefault(size.atom, meaning)
        for part in (atom for atom in size.atoms if isinstance(atom, Symbol) and atom.operands):
            if (count := size.divided(part.poly)) is poly(2):
                self.names.setdefault(part, f"half_{meaning}")
            elif count:
                unit = (
                    self(count.atom).removeprefix("num_").removeprefix("n_").removesuffix("s")
                    if count.atom
                    else "group"
                )
                self.names.setdefault(part, f"{meaning}_per_{unit}")

    def __call__(self, atom: Atom) -> str:
        is_setting = isinstance(atom, Symbol) and not (atom.dimension_of or atom.origin or atom.operands)
        default = atom.name if isinstance(atom, Symbol) else "size"
        if isinstance(atom, Named) and atom not in self.names:  # such as the rows of one phase
            digits = [x for monomial, _ in atom.definition.terms for x in monomial if isinstance(x, Div)]
            wholes = [x for digit in digits for monomial, _ in digit.top.terms for x in monomial]
            return f"{self(wholes[0])}_steps" if len(wholes) == 1 else default
        return default if is_setting else self.names.get(atom, default)

    def wishes(self, atom: Atom) -> list[str]:
        """For a function that has the sizes of a whole model."""
        owner = atom.dimension_of if isinstance(atom, Symbol) else ""
        owner = owner.rpartition(".")[0] if owner.count(".") > 1 else owner
        return [self(atom), *(f"{name}_{self(atom)}" for name in (owners(owner) if owner else ()))]


class KernelNames:
    """For one kernel and its launcher, which may serve many layers: `weight`, and not which layer's it is."""

    def __init__(self, kernel: Kernel, steps: Steps, meaning: SizeMeanings) -> None:
        self.kernel, self.steps, self.meaning, self._names = kernel, steps, meaning, Names()
        self._tensors = steps.memories(kernel)
        self._leaves = Counter(path_of(x.text)[-1] for x in self._tensors if x.text)
        self._strides = {
            stride.atom: f"{self(x)}_stride_{dim}" for x in self._tensors for dim, stride in enumerate(x.strides or ())
        }

    def __call__(self, thing: Tensor | Atom | Scalar) -> str:
        thing = self.steps.memory_of(thing) if isinstance(thing, Tensor) else thing
        return (
            self._index(thing) if isinstance(thing, Axis | Div | Mod) else self._names.of(thing, *self._wishes(thing))
        )

    def _wishes(self, thing: Hashable) -> Iterable[str]:
        if isinstance(thing, Tensor):
            leaf = path_of(thing.text)[-1] if thing.text.startswith("self.") else ""
            if thing in self.kernel.outputs and any(x.name == thing.name for x in self.kernel.inputs if x is not thing):
                return [f"new_{thing.name}"]
            return [leaf if leaf.isidentifier() and self._leaves[leaf] == 1 else thing.name]
        if isinstance(thing, Scalar):
            return [thing.name]
        assert isinstance(thing, Atom)
        if thing in self._strides:
            return [self._strides[thing]]
        if self.kernel.parts and any(thing is axis.extent.atom for axis in self.kernel.phases):
            return ["splits"]
        if (
            isinstance(thing, Named)
            and thing not in self.meaning.names
            and thing in _atoms([x for x in self._tensors if x.is_partial])
        ):
            return ["splits"]
        meant = self.meaning(thing)
        made, read = (_atoms(tensors) for tensors in (self.kernel.outputs, self.kernel.inputs))
        is_new = thing in made and any(self.meaning(other) == meant for other in read - made)
        return [f"out_{meant}"] if is_new else self.meaning.wishes(thing)

    def _index(self, atom: Axis | Div | Mod) -> str:
        """An index is called after the size that it runs over."""
        if isinstance(atom, Axis) and atom.name != Axis.UNNAMED:
            return atom.name
        size = atom.bottom if isinstance(atom, Mod) else (atom.largest() or atom.poly) + 1
        factors = [x for monomial, _ in size.terms[:1] for x in monomial if isinstance(x, Symbol | Named)]
        words = [self(x).lower() for x in factors] if len(size.terms) == 1 and len(factors) <= 2 else []
        return "_".join([*(word.removesuffix("s") or word for word in words), "idx"])


def _atoms(tensors: list[Tensor]) -> set[Atom]:
    return {atom for tensor in tensors for size in tensor.shape for monomial, _ in size.terms for atom in monomial}


def kernel_names(kernel: Kernel, steps: Steps) -> list[str]:
    """Best first: after the user's function or the ops that it does, then after its window or its layer as well."""
    made, gradients = kernel.outputs[0], set(steps.program.gradients.values())
    name = "attention" if any(isinstance(x, Attend) for x in kernel.chains) else COPIES.get(kernel.ops, kernel.ops)
    if kernel in steps.backward:
        gradients.update(x for x in kernel.outputs if kernel.chains and x.name.startswith("grad_"))
        return [
            "_".join([x.name for x in kernel.outputs if x in gradients][:2])
            or name.replace("_backward", "") + "_backward"
        ]
    taps = "x".join(str(axis.extent.hint) for dot in kernel.dots[:1] for axis in dot.taps)
    names = [f"{name}_{taps}" if taps else name]
    if made in steps.program.packed and len(kernel.inputs) == 1:
        names = [f"pack_{owners(kernel.inputs[0].text)[0] if kernel.inputs[0].text else kernel.inputs[0].name}"]
    elif kernel.parts and steps.program.packed.issuperset(kernel.outputs) and all(x.text for x in kernel.inputs):
        names = ["pack_weights"]
    elif made.function and not kernel.dots:
        names = [snake_case(made.function), f"{snake_case(made.function)}_{name}"]
    return [
        *names,
        *(f"{owner}_{names[0]}" for owner in (owners(made.layer) if made.layer else ())),
        f"{names[0]}_{made.name}",
    ]
