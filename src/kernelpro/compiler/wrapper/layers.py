"""The steps of a repeated layer as a function of that layer, so that a deep model's file has them once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from kernelpro.compiler.ir.expr import Call, Tensor
from kernelpro.compiler.ir.index import Atom, Named, Symbol
from kernelpro.compiler.ir.kernel import Kernel
from kernelpro.compiler.passes.dependencies import Step, reads, writes
from kernelpro.compiler.passes.ordering import Steps
from kernelpro.compiler.wrapper.host import ForwardText
from kernelpro.compiler.wrapper.text import Names, Numbered, call_lines, indented
from kernelpro.problem.graph import name_of

FEWEST_STEPS = 3


def by_layer(some: list[Step], steps: Steps, text: ForwardText) -> Iterator[tuple[str, list[Step]]]:
    """Runs of steps, each with the layer that it can be a function of, or with none."""
    classes = steps.program.graph.layers
    counts, layer = Counter(classes.values()), ""
    repeated = [path for path, name in classes.items() if counts[name] > 1 and name != "Sequential"]
    layers = {}
    for step in some:
        if inner := next((tensor.layer for tensor in writes(step) if tensor.layer), None):
            layer = min((x for x in repeated if f"{inner}.".startswith(f"{x}.")), key=len, default="")
        is_shared = isinstance(step, Kernel) and len({part.outputs[0].layer for part in step.parts}) > 1
        layers[step] = "" if is_shared else layer

    def is_self_contained(step: Step) -> bool:
        """No later step can depend on a variable that it rebinds, or on a size that it reads."""
        if (
            isinstance(step, Call)
            and not steps.is_elided(step)
            and (step.has_effect or any(x.origin for x in step.results))
        ):
            return False
        return not steps.loop_of(step) and not any(
            x.text in text.dense or (x.replaces and not x.text) for x in reads(step)
        )

    for layer, group in groupby(some, key=layers.__getitem__):
        run = list(group)
        is_worth_it = sum(not steps.is_elided(step) for step in run) >= FEWEST_STEPS and text.parameters is None
        yield layer if is_worth_it and all(map(is_self_contained, run)) else "", run


class LayerText(ForwardText):
    """It reads the layer's own weights and settings from the layer, and is passed everything else."""

    def __init__(self, outer: ForwardText, names: Names, layer: str, run: list[Step]) -> None:
        super().__init__(outer.program, names, outer.tile_counts, outer.meaning)
        self.layer, self.made = layer, [tensor for step in run for tensor in writes(step)]
        self.passed: dict[str | Tensor | Atom, str] = {layer: names.fresh("layer")}
        self.parameters = {layer: self.passed[layer]}

    def sources(self) -> list[str]:
        return [self.layer, *(x for x in super().sources() if not x.startswith(f"{self.layer}."))]

    def parameter(self, source: str) -> str:
        if source not in self.passed:
            self.passed[source] = self.names.fresh(name_of(source))
        return self.passed[source]

    def define(self, atom: Symbol | Named) -> str:
        if isinstance(atom, Named) or atom.text.startswith(f"{self.layer}."):
            return super().define(atom)
        return self.passed.setdefault(atom, self.size_name(atom))

    def variable(self, tensor: Tensor) -> str:
        if tensor in self.made:
            return super().variable(tensor)
        return self.passed.setdefault(tensor, self.names.fresh(tensor.name))

    def release(self, tensor: Tensor) -> None:
        """Which variables are used again depends on their names, so it must not tell two layers apart."""
        if not isinstance(self.names, Numbered):
            super().release(tensor)

    def source(self, name: str, results: list[Tensor], takes_device: bool) -> str:
        header = call_lines(f"def {name}(", [*self.passed.values(), *["device"] * takes_device], "):", 0)
        ending = [f"return {', '.join(map(self.name, results))}"] * bool(results)
        return "\n".join([*header, *indented([*self.lines, *ending])])
