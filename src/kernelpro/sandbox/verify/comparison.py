"""Compare what a candidate did on a probe with what the reference allows, and say where they differ."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy
import torch

from kernelpro.sandbox.verify.arithmetic_modes import CONVOLUTIONS, MATMULS
from kernelpro.sandbox.verify.expectation import Expectation, Values
from kernelpro.sandbox.verify.leaves import Leaf, from_bytes, sample_positions
from kernelpro.sandbox.verify.tolerance import Expected, is_continuous

Numerical = Literal["values", "precision", "small-entries", "bias"]
Fault = Literal["output-structure", "side-effects", "aliasing", "unwritten-output", "randomness"] | Numerical
BORROWED_FACTOR = 4.0  # on the relative limit from a small size, where the float64 run does not fit in memory


@dataclass(frozen=True)
class Mismatch:
    fault: Fault
    message: str


def structure_mismatch(expectation: Expectation, leaves: Mapping[str, Leaf]) -> Mismatch | None:
    wanted, probe = expectation.leaves, expectation.probe
    outputs = [sorted(name for name in side if name.startswith("output")) for side in (leaves, wanted)]
    if outputs[0] != outputs[1]:
        listed = [", ".join(names[:8]) for names in outputs]
        return Mismatch("output-structure", f"it returns {listed[0]} where the reference returns {listed[1]}")
    for name, leaf in leaves.items():
        if name not in wanted:
            return Mismatch("side-effects", f"it changes {name}, which the reference leaves alone")
        if leaf.form != wanted[name].form:
            return Mismatch("output-structure", f"{name} is {leaf.form} where the reference's is {wanted[name].form}")
        # Whether `reshape`, `contiguous` or `dropout` returns a view depends on the layout and the mode.
        is_usual = probe.layout == "declared" and not (probe.other_mode or probe.other_scalars or probe.aliased)
        own, theirs = leaf.alias, wanted[name].alias
        if is_usual and own != theirs and (own or not (theirs or "").startswith("output")):
            words = [f"shares memory with {alias}" if alias else "is a new tensor" for alias in (own, theirs)]
            return Mismatch("aliasing", f"{name} {words[0]}, while the reference's {words[1]}")
    return None


def decoded(expectation: Expectation, leaves: Mapping[str, Leaf]) -> Values:
    """An input or a weight that was not sent was left as it was."""
    values = {}
    for name, expected in expectation.expected.items():
        unchanged = expectation.before.get(name, expected.eager)
        values[name] = from_bytes(leaves[name].data or b"", expected.eager) if name in leaves else unchanged
    return values


def value_mismatch(expectation: Expectation, leaves: Mapping[str, Leaf], relative_limit: float) -> Mismatch | None:
    values = decoded(expectation, leaves)
    for name, leaf in leaves.items():
        was_sampled = name in values and values[name].numel() != expectation.shapes[name].numel()
        if (
            was_sampled
            and leaf.has_nan
            and not expectation.leaves[name].has_nan
            and expectation.probe.values == "declared"
        ):
            return Mismatch("unwritten-output", f"{name} holds NaN where the reference's holds none")
    passes = all(_accepts(expected, values[name]) for name, expected in expectation.expected.items())
    if passes and not expectation.is_blurred_by_ties:
        return None
    expectation = expectation.following(values)
    for name in (name for name in expectation.expected if name in values):
        expected = expectation.closest_look(name, values[name])
        if expectation.lost:
            expected = replace(expected, limit=max(expected.limit, BORROWED_FACTOR * relative_limit * expected.scale))
        if not _accepts(expected, values[name]):
            if name not in leaves:
                return Mismatch("side-effects", f"it leaves {name} alone, which the reference changes in place")
            if not expected.is_within_limit(values[name]):
                return _worst_element(expectation, name, expected, values[name])
            return _subtle_error(expectation, name, expected, values[name])
    return None


def _accepts(expected: Expected, values: torch.Tensor) -> bool:
    return values.shape == expected.eager.shape and expected.accepts(values)


def _subtle_error(expectation: Expectation, name: str, expected: Expected, values: torch.Tensor) -> Mismatch:
    """Every error is small beside the largest value."""
    if expected.own_limits is None or not expected.has_outliers(values):
        message = f"{name} is off by {expected.bias(values):+.2%} on average, against {expected.bias_limit:.2%} allowed"
        return Mismatch("bias", message)
    errors = expected.errors(values).abs()
    worst = int((errors / expected.own_limits).argmax())
    message = f"{_element(expectation, name, expected, values, worst)}, an error of {errors[worst]:.3g}"
    message += f" against a limit of {expected.own_limits[worst]:.3g} at that size"
    return Mismatch("small-entries", f"{message}; {int(expected.outlying(values).sum())} of {len(values)} are wrong")


def _element(expectation: Expectation, name: str, expected: Expected, values: torch.Tensor, at: int) -> str:
    shape = expectation.shapes[name]
    position = at if len(values) == shape.numel() else int(sample_positions(shape.numel(), values.device)[at])
    index = [int(coordinate) for coordinate in numpy.unravel_index(position, tuple(shape))]
    return f"{name}{index or ''} is {values[at].item():.9g} and should be {expected.truth[at].item():.9g}"


def _worst_element(expectation: Expectation, name: str, expected: Expected, values: torch.Tensor) -> Mismatch:
    wrong, shape = expected.wrong(values), expectation.shapes[name]
    errors = (values.double() - expected.truth.double()).abs().nan_to_num(torch.inf, torch.inf)
    worst = int(errors.where(wrong, -1).argmax())
    message = _element(expectation, name, expected, values, worst)
    if is_continuous(values.dtype) and errors[worst].isfinite():
        message += f", an error of {errors[worst]:.3g} against a limit of {expected.limit:.3g}"
    for source, before in expectation.before.items():
        if source.startswith("input") and expectation.input_shapes.get(source) == shape:
            message += f" ({source} is {before[worst].item():.9g} there)"
            break
    message += f"; {int(wrong.sum())} of {len(values)} elements are wrong"
    is_poison = values.is_floating_point() and bool((values[wrong].view(torch.uint8) == 0xFF).all())
    multiplies = any(op in MATMULS or op in CONVOLUTIONS or "attention" in op for op in expectation.trace.ops)
    is_near = values.dtype == torch.float32 and 1e-5 < errors[worst] / (expected.scale or 1) < 1e-2
    is_first = expectation.probe.values == "declared" and expectation.probe.weights == "declared"
    return Mismatch(
        "unwritten-output" if is_poison else "precision" if multiplies and is_near and is_first else "values", message
    )
