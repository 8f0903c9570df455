"""What to know about an op before any candidate is tried, and what its user should be told."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kernelpro.records import Finding
from kernelpro.sandbox.timing.clock import Effects
from kernelpro.sandbox.verify import tolerance
from kernelpro.sandbox.verify.expectation import Expectation
from kernelpro.sandbox.verify.leaves import bits, named, same_bits, sample
from kernelpro.sandbox.verify.probes import Probe, Units, Weights, is_mask, variable_inputs
from kernelpro.sandbox.verify.sentinels import Sentinels

Expect = Callable[[Probe], Expectation | None]
MOST_INPUTS_TRIED = 8
MOST_TF32_SLACK = 0.01  # of an output's largest value; one matmul takes a fifth of that
MOST_SPECIALS, MOST_ALIASES, MOST_MASKED_INPUTS, MOST_MASKS = 4, 2, 4, 2
REDUCTION = re.compile("sum|mean|avg|norm|prod|attention|max|var|std|amin|argmin|^min$|topk|sort|median|kth|cum|loss")
SELECTIVE = re.compile("slice|select|split|unbind|strided|unfold|diag|tri[lu]|arange|eye|conv|pool|pad|sampl|attention")
FELT = 20  # times the tolerance: how far other inputs should move an output
USUAL_TOLERANCE = 1e-4  # KernelBench's


@dataclass(frozen=True)
class Facts:
    values: str  # the most varied inputs that keep the output finite
    weights: Weights  # likewise
    variable_inputs: int
    has_scalars: bool
    has_parameters: bool
    effects: Effects
    ops: int
    is_constant: bool  # whatever the inputs and the weights, so that a kernel may have nothing to add
    exact_matmuls: bool  # it amplifies TF32's error until little would be rejected, so the interpreter does without
    reduces: bool  # other than by a matmul or a convolution
    reads_everything: bool  # it takes no slice, window or triangle of anything
    maskable: tuple[int, ...]  # the floating-point inputs in which blocks of -inf give no NaN
    blank_rows: tuple[tuple[int, str], ...]  # such an input, and "0" or "-inf": whole rows of that give no NaN
    masks: tuple[tuple[int, bool], ...]  # as `Probe.mask`
    units: Units | None
    specials: tuple[tuple[int, float], ...]  # an argument, and a value in it that the op singles out
    aliases: tuple[tuple[int, int], ...]  # an argument that the op changes, and one like it that it only reads
    dense: tuple[str, ...]  # the results in which the op leaves hardly a zero, nor an element as it was
    files: tuple[str, ...] = ()  # that the op reads


def facts_of(declared: Expectation, expect: Expect) -> Facts:
    runner, probe = declared.runner, declared.probe

    def stays_finite(values: str, weights: Weights) -> bool:
        varied = expect(varied_probe(probe.seed, values, weights))
        return varied is not None and _finite_share(varied) >= _finite_share(declared) * 0.75

    kinds: list[Weights] = ["random", "rescaled"] if runner.pristine.state_dict() else []
    options = [(values, weights) for weights in [*kinds, probe.weights] for values in ("normal", "rescaled")]
    values, weights = next((option for option in options if stays_finite(*option)), (probe.values, probe.weights))
    # With PyTorch's first weights the input fades in a deep network, and its early layers could then do anything.
    if weights == "random" and not _feels_inputs(varied_probe(probe.seed, values, weights), expect):
        livelier = varied_probe(probe.seed, values, "He-initialised")
        if stays_finite(values, livelier.weights) and _feels_inputs(livelier, expect):
            weights = livelier.weights
    varied = expect(varied_probe(probe.seed, values, weights)) or declared
    inputs, sentinels = runner.inputs(probe), Sentinels()
    varied.sampled(sentinels, wide=False, edit=sentinels.watch)
    reduces = any(REDUCTION.search(op) and op not in ("maximum", "clamp_max") for op in declared.trace.ops)
    return Facts(
        values,
        weights,
        variable_inputs=len(variable_inputs(inputs)),
        has_scalars=any(isinstance(leaf, int | float) for leaf in tree_leaves(inputs)),
        has_parameters=bool(list(runner.pristine.parameters())),
        effects=_effects(declared, varied),
        ops=len(declared.trace.ops),
        is_constant=_same_results(declared, varied),
        exact_matmuls=any(amplifies_tf32(expectation, expect) for expectation in (declared, varied)),
        reduces=reduces,
        reads_everything=not any(map(SELECTIVE.search, declared.trace.ops)),
        maskable=tuple(_maskable(varied, len(variable_inputs(inputs)))) if reduces else (),
        blank_rows=tuple(_blank_rows(varied, variable_inputs(inputs))) if reduces else (),
        masks=tuple(_masks(varied, inputs, sentinels.addressing))[:MOST_MASKS],
        units=_units(varied, variable_inputs(inputs)),
        specials=tuple(sentinels.specials()[:MOST_SPECIALS]),
        aliases=tuple(_aliases(varied, inputs))[:MOST_ALIASES],
        dense=tuple(name for name, x in varied.expected.items() if _is_dense(x.eager, varied.before.get(name))),
    )


def _eager_results(usual: Expectation, **changes: Any) -> list[torch.Tensor]:
    """On a variation of the probe. Empty if the op refuses it."""
    runner, probe = usual.runner, replace(usual.probe, **changes)
    try:
        tensors = runner.call(runner.reference(probe), runner.inputs(probe), probe).tensors
    except Exception:
        return []
    return [sample(tensor).double() for tensor in tensors.values()]


def _is_defined(usual: Expectation, **changes: Any) -> bool:
    results = _eager_results(usual, **changes)
    return bool(results) and not any(values.isnan().any() for values in results)


def _maskable(usual: Expectation, inputs: int) -> Iterator[int]:
    places = range(min(inputs, MOST_MASKED_INPUTS))
    return (place for place in places if _is_defined(usual, planted="-inf", planted_in=place, span="first"))


def _blank_rows(usual: Expectation, inputs: list[torch.Tensor]) -> Iterator[tuple[int, str]]:
    """Padding leaves such rows."""
    for place, tensor in enumerate(inputs[:MOST_MASKS]):
        for value in ("0", "-inf") if tensor.ndim > 1 else ():
            if _is_defined(usual, planted=value, planted_in=place, span="rows"):
                yield place, value


def _masks(usual: Expectation, inputs: list[Any], addressing: set[int]) -> Iterator[tuple[int, bool]]:
    for place, leaf in enumerate(tree_leaves(inputs)):
        if place not in addressing and is_mask(leaf):
            kinds = ((place, whole_rows) for whole_rows in (True, False))
            yield from islice((mask for mask in kinds if _is_defined(usual, mask=mask)), 1)


def _units(usual: Expectation, inputs: list[torch.Tensor]) -> Units | None:
    """Of the ways to pair the features with an axis of the other operands, the one that keeps the results smallest."""
    if not inputs or not inputs[0].ndim or 0 in inputs[0].stride():
        return None
    operands = [*inputs, *usual.runner.pristine.parameters()]
    is_narrow = usual.allowance.precision == "half" or any(x.itemsize == 1 or x.dtype == torch.half for x in operands)
    axes = (-1, 1) if inputs[0].ndim > 2 else (-1,)
    options = [Units(axis, last_match, 4 if is_narrow else 16) for axis in axes for last_match in (True, False)]
    sizes = {units: max(map(tolerance.largest, _eager_results(usual, units=units)), default=None) for units in options}
    return min((units for units in options if sizes[units] is not None), key=lambda x: sizes[x] or 0, default=None)


def _aliases(usual: Expectation, inputs: list[Any]) -> Iterator[tuple[int, int]]:
    names = {id(leaf): name for name, leaf in named(inputs, "input")}
    tensors = {place: leaf for place, leaf in enumerate(tree_leaves(inputs)) if isinstance(leaf, torch.Tensor)}
    changed = [place for place, leaf in tensors.items() if names.get(id(leaf)) in usual.leaves]
    for first in changed:
        for second, other in tensors.items():
            if second not in changed and (other.shape, other.dtype) == (tensors[first].shape, tensors[first].dtype):
                yield first, second


def _is_dense(values: torch.Tensor, before: torch.Tensor | None) -> bool:
    old = before if before is not None and before.shape == values.shape else torch.zeros_like(values)
    return bool(values.numel()) and float((bits(values) != bits(old)).float().mean()) > 0.99


def _feels_inputs(probe: Probe, expect: Expect) -> bool:
    first, second = expect(probe), expect(replace(probe, seed=probe.seed + 1))
    if first is None or second is None or first.shapes != second.shapes:
        return True
    outputs = {name: expected for name, expected in first.expected.items() if name.startswith("output")}
    moves = {
        name: tolerance.largest(second.expected[name].truth.double() - x.truth.double()) for name, x in outputs.items()
    }
    return any(moves[name] > min(FELT * x.limit, x.scale / 10) for name, x in outputs.items())


def amplifies_tf32(usual: Expectation, expect: Expect) -> bool:
    if usual.runner.device != "cpu" or usual.allowance.precision == "half" or usual.slack < MOST_TF32_SLACK:
        return False
    exact = expect(replace(usual.probe, exact_matmuls=True))
    return exact is not None and exact.slack < usual.slack / 2


def _effects(declared: Expectation, varied: Expectation) -> Effects:
    runner, probe = declared.runner, declared.probe
    model = runner.reference(probe)
    before = _plain_attributes(model)
    runner.call(model, runner.inputs(probe), probe)
    after = _plain_attributes(model)
    changed = {*declared.leaves, *varied.leaves, *(name for name, _ in before.items() - after.items())}
    on_state = tuple(sorted(name for name in changed if name.startswith("self")))
    return Effects(any(name.startswith("input") for name in changed), on_state)


def varied_probe(seed: int, values: str, weights: Weights) -> Probe:
    return Probe("new values and weights", values, weights, seed + 1)


def _plain_attributes(model: torch.nn.Module) -> dict[str, Any]:
    """Counters, and attributes that are None until the first call."""
    layers = model.named_modules(prefix="self")
    pairs = [(f"{path}.{name}", value) for path, layer in layers for name, value in vars(layer).items()]
    return {name: value for name, value in pairs if value is None or isinstance(value, int | float)}


def _finite_share(expectation: Expectation) -> float:
    shares = [float(e.eager.double().isfinite().double().mean()) for e in expectation.expected.values() if len(e.eager)]
    return min(shares, default=1.0)


def _same_results(first: Expectation, second: Expectation | None) -> bool:
    if second is None or first.shapes != second.shapes:
        return False
    names = [name for name in first.expected if not name.startswith("self")]
    exact = {
        name: tolerance.expect(first.expected[name].eager, first.expected[name].truth) for name in names
    }  # without TF32
    return all(exact[name].accepts(second.expected[name].truth) for name in names)


def findings_about(declared: Expectation, facts: Facts, expect: Expect) -> Iterator[Finding]:
    probe = declared.probe
    if declared.random_leaves:
        yield Finding(
            "random-output",
            "warning",
            f"The op is random: {', '.join(declared.random_leaves)} differs between two calls on the same input.",
            "Candidates must draw from the same distribution. For inference, call `self.eval()` in the constructor.",
        )
    if facts.exact_matmuls:
        message = "The op amplifies TF32's rounding, so candidates are checked with their matmuls in full float32."
        yield Finding("amplifies-tf32", "info", message)
    reseeded = replace(probe, seed=probe.seed + 1)
    if _same_results(declared, expect(reseeded)):
        if all(_same_results(declared, expect(replace(reseeded, values=values))) for values in ("normal", "large")):
            if facts.is_constant:
                message = "The op's output is the same for all inputs and weights tried, so a speed-up means little."
                yield Finding("constant-output", "warning", message, "Check that the op is as it was meant.")
            else:
                message = "With its first weights the op's output is constant, though other weights change it."
                yield Finding("weak-weights", "warning", message, "Candidates are tried with other weights too.")
            return
        if getattr(expect(reseeded), "checksum", None) != declared.checksum:
            message = "The op's output is the same for all that get_inputs() draws, though other inputs change it."
            yield Finding("weak-inputs", "warning", message, "Candidates are tried on those other inputs too.")
    scales = [e.scale for name, e in declared.expected.items() if name[0] == "o" and e.eager.is_floating_point()]
    if scales and 0 < max(scales) < USUAL_TOLERANCE:
        message = (
            f"The largest output is {max(scales):.2g}, so zeros would pass the usual allclose at {USUAL_TOLERANCE:g}."
        )
        yield Finding("tiny-output", "info", message, "Here the tolerance scales with the output.")
    if varied := expect(varied_probe(probe.seed, facts.values, facts.weights)):
        for name in sorted({*_ignored_inputs(varied)} & {*_ignored_inputs(declared)}):
            message = f"The op ignores {name}: other values in it change nothing."
            yield Finding("ignored-input", "warning", message, "Check that this is meant.")


def _ignored_inputs(base: Expectation) -> Iterator[str]:
    others = dict(named(base.runner.inputs(replace(base.probe, seed=base.probe.seed + 1)), "input"))
    for name, shape in list(base.input_shapes.items())[:MOST_INPUTS_TRIED]:
        other = others.get(name)
        if other is None or other.shape != shape or other.is_complex() or same_bits(sample(other), base.before[name]):
            continue

        def swap(inputs: list[Any], name: str = name) -> None:
            dict(named(inputs, "input"))[name].set_(others[name].clone())

        results = base.sampled(wide=False, edit=swap)
        unchanged = [same_bits(values, base.expected[leaf].eager) for leaf, values in results.items()]
        if results and all(unchanged) and name not in base.leaves:
            yield name
