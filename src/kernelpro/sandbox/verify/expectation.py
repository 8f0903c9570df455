"""What the reference allows on one probe: by the plain rule first, then, only if that fails, by a closer look."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from kernelpro.problem.blame import first_line
from kernelpro.records import Precision
from kernelpro.sandbox.verify import arithmetic_modes
from kernelpro.sandbox.verify.arithmetic_modes import (
    BRANCHING_GRADIENTS,
    CONVOLUTIONS,
    FUSED_ATTENTION,
    MATMULS,
    Decision,
    Guided,
    Nudge,
    ScalarLoops,
    Steered,
    Trace,
)
from kernelpro.sandbox.verify.leaves import Leaf, has_nan, sample
from kernelpro.sandbox.verify.model_runner import CallResult, ModelRunner
from kernelpro.sandbox.verify.noise import Jitter, Rounding
from kernelpro.sandbox.verify.probes import Probe, variable_inputs
from kernelpro.sandbox.verify.tolerance import Expected, expect, is_continuous, largest

Values = dict[str, torch.Tensor]
Context = AbstractContextManager[Any]
Edit = Callable[[list[Any]], None]
Replay = Mapping[int, list[torch.Tensor]]

TF32_FACTOR, HALF_FACTOR = 2.0, 4.0
MARGIN_FACTOR = 4.0  # a decision is a near-tie within this many times eager's error in its operand
TF32_EPS = 2.0**-10
MOST_SLACK = 0.1  # of an output's largest value; bf16 alone takes 0.03
ROUNDED_ZERO = 1e-4  # float64 leaves far less of a cancelled sum than this share of what float32 leaves
NOISE_TRIALS, ROUNDING_TRIALS, TIE_TRIALS = 3, 4, 4


@dataclass(frozen=True)
class Allowance:
    precision: Precision
    tf32_convolutions: bool  # PyTorch's default on NVIDIA GPUs


class Expectation:
    def __init__(self, runner: ModelRunner, probe: Probe, allowance: Allowance, steered: Guided | None = None) -> None:
        """Raises what the reference raises. The last of the dispatch modes in a run is the first to see an op."""
        self.runner, self.probe, self.allowance = runner, probe, allowance
        steered = steered or Guided([], {})
        self.trace = Trace(look_for_infinities=probe.planted is not None or probe.values == "ties")
        outcome = self.run(steered, self.trace)
        self.leaves: dict[str, Leaf] = {
            name: replace(leaf, has_nan=has_nan(outcome.tensors[name])) if name in outcome.tensors else leaf
            for name, leaf in outcome.leaves.items()
        }
        self.shapes = {name: tensor.shape for name, tensor in outcome.tensors.items()}
        self.input_shapes = outcome.input_shapes
        self._drew = outcome.drew_random_numbers
        self.checksum = outcome.checksum()
        self.before = {name: values for name, values in outcome.before.items() if name in self.leaves or name[0] == "i"}
        self._rounded = {name for name, tensor in outcome.tensors.items() if self.trace.is_rounded(tensor)}
        self._eager = {name: sample(tensor) for name, tensor in outcome.tensors.items()}
        del outcome
        self._guide = self.trace.decisions
        draws = {index: d.results for index, d in enumerate(self._guide) if d.kind == "draw" and d.results}
        self._replay: Replay = {**draws, **steered.replayed}
        self._wide_trace = Trace()
        self._error = "its results have other shapes"  # of the latest run that gave nothing
        truth = self.sampled(self.guided(), self._wide_trace)
        self._truth = truth or self._eager
        self.lost = f"its float64 run failed: {self._error}" if self._eager and not truth else None
        yardsticks = self._drawn_yardsticks()
        self._yardsticks = [(factor, values) for factor, values in yardsticks if values]
        if self._eager and len(self._yardsticks) < len(yardsticks):
            self.lost = self.lost or f"its run at a coarser precision failed: {self._error}"
        self.expected = {name: self._plain(name, self._yardsticks) for name in self._eager}

    def run(self, *contexts: Context, wide: bool = False, edit: Edit | None = None) -> CallResult:
        inputs = self.runner.inputs(self.probe)
        if edit:
            edit(inputs)
        original_types: dict[int, torch.dtype] = {}

        @cache  # one tensor may be passed as two arguments
        def widen(tensor: torch.Tensor) -> torch.Tensor:
            new = arithmetic_modes.widened(tensor)
            if new.layout == torch.strided:
                original_types[new.untyped_storage().data_ptr()] = tensor.dtype
            return new

        model = self.runner.reference(self.probe, widen if wide else torch.clone)
        inputs = tree_map_only(torch.Tensor, widen, inputs) if wide else inputs
        widen.cache_clear()
        precision = [arithmetic_modes.in_float64(original_types)] if wide else []
        return self.runner.call(model, inputs, self.probe, around=[*precision, *contexts])

    def guided(self, nudge: Nudge | None = None) -> Guided:
        return Guided(self._guide, self._replay, nudge)

    def sampled(self, *contexts: Context, wide: bool = True, edit: Edit | None = None) -> Values:
        """Empty if the reference cannot run this way: an op has no such kernel, or the memory does not suffice."""
        try:
            outcome = self.run(*contexts, wide=wide, edit=edit)
        except Exception as error:
            self._error = first_line(error)
            return {}
        found = {name: sample(tensor) for name, tensor in outcome.tensors.items()}
        values = {name: found.get(name, outcome.before.get(name)) for name in self._eager}
        fitting = {n: v for n, v in values.items() if v is not None and v.shape == self._eager[n].shape}
        return fitting if len(fitting) == len(values) else {}

    def _coarser_arithmetic(self) -> list[tuple[float, Context]]:
        if self.probe.exact_matmuls:
            return []
        ops, precision = set(self.trace.ops), self.allowance.precision
        convolves = bool(ops & CONVOLUTIONS.keys()) and (self.allowance.tf32_convolutions or precision != "match")
        has_rnn = any("rnn" in op for op in ops)
        multiplies = precision != "match" and bool(
            has_rnn or ops & MATMULS.keys() or any("attention" in op for op in ops)
        )
        found: list[tuple[float, Context]] = []
        factor = HALF_FACTOR if precision == "half" else TF32_FACTOR
        if convolves or multiplies:
            found.append((factor, arithmetic_modes.in_tf32(multiplies)))
        if multiplies and ops & FUSED_ATTENTION.keys():
            found.append((factor, arithmetic_modes.in_fused_tf32()))
        if self.runner.device == "cuda" and (convolves or has_rnn):
            found.append((TF32_FACTOR, torch.backends.cudnn.flags(enabled=True, allow_tf32=True)))
        if precision == "half" and (convolves or multiplies):
            found.append((HALF_FACTOR, torch.autocast(self.runner.device, torch.float16)))
        return found

    def _drawn_yardsticks(self, *contexts: Context) -> list[tuple[float, Values]]:
        ways = self._coarser_arithmetic()
        return [(factor, self.sampled(self.guided(), way, *contexts, wide=False)) for factor, way in ways]

    def _plain(self, name: str, drawn: list[tuple[float, Values]]) -> Expected:
        eager = self._eager[name]
        yardsticks = [(factor, values[name]) for factor, values in drawn if values]
        planted = self.probe.planted is not None
        expected = expect(eager, self._truth[name], yardsticks, self.before.get(name))
        if is_continuous(eager.dtype) and len(eager) and not self.lost and not self.trace.product_overflows:
            expected = expected.on_own_scales([values for _, values in yardsticks])
            eps = max(self.trace.coarsest_eps, torch.finfo(eager.dtype).eps)
            if eps >= torch.finfo(torch.float16).eps and self.probe.has_ordinary_values:
                expected = expected.without_bias([values for _, values in yardsticks], eps)
        spreads = self.trace.product_overflows or (planted and bool(CONVOLUTIONS.keys() & self.trace.ops))
        return replace(
            expected,
            one_step=eager.dtype != torch.bool and (name in self._rounded or eager.is_floating_point()),
            biased_by_ties=self.probe.values in ("ties", "offset"),
            same_kind=not (planted or self.trace.sums_infinity or self.trace.product_overflows),
            keeps_nan=self.probe.planted == "nan",
            may_spread=self.trace.sums_infinity or spreads,
            may_heal=self.trace.sums_infinity,
        )

    @property
    def _own_slack(self) -> float:
        outputs = [expected for name, expected in self.expected.items() if name.startswith("output")]
        return max((x.limit / x.scale for x in outputs if x.scale > ROUNDED_ZERO * x.limit), default=0.0)

    @property
    def is_blurred_by_ties(self) -> bool:
        """Float64 chose otherwise than eager among near-ties, and what follows from that passes for eager's error."""
        return self._own_slack > MOST_SLACK and bool(self.index_outputs)

    @cached_property
    def slack(self) -> float:
        """The largest error allowed in an output, as a share of its largest value. Rounded zeros do not count."""
        return (self.following(self._eager) if self.is_blurred_by_ties else self)._own_slack

    def redrawn(self, draw: int) -> Values:
        """The eager result with other random numbers."""
        probe = replace(self.probe, draw=draw)
        outcome = self.runner.call(self.runner.reference(probe), self.runner.inputs(probe), probe)
        return outcome.before | {name: sample(tensor) for name, tensor in outcome.tensors.items()}

    @cached_property
    def _redraw_errors(self) -> dict[str, float]:
        """How far other random numbers move each leaf that they move by more than rounding does."""
        again = self.redrawn(self.probe.draw + 1) if self._drew else self._eager
        return {
            name: largest(again[name].double() - eager.double()) if again[name].shape == eager.shape else math.inf
            for name, eager in (self._eager.items() if self._drew else ())
            if again[name].shape != eager.shape or not expect(eager, eager).accepts(again[name])
        }

    @property
    def random_leaves(self) -> tuple[str, ...]:
        """Leaves out those that are zero but for rounding, whatever is drawn."""
        return tuple(name for name, error in self._redraw_errors.items() if self.expected[name].scale > error / 1000)

    @property
    def is_reproducible(self) -> bool:
        """False if the float64 run could not be given the same random numbers, as inside a fused attention kernel."""
        errors = {name: largest(self._eager[name].double() - self._truth[name].double()) for name in self.random_leaves}
        return all(error < self._redraw_errors[name] / 10 for name, error in errors.items())

    @cached_property
    def margins(self) -> list[float]:
        """How far each decision's operand may be off. Zero where eager has it exactly, as it has an input."""
        margins = []
        for own, wide in zip(self._guide, self._wide_trace.decisions, strict=False):
            if own.operand is None or wide.operand is None or own.operand.shape != wide.operand.shape:
                margins.append(0.0)
                continue
            error, scale = largest(own.operand - wide.operand), largest(wide.operand)
            eps = max(torch.finfo(own.operand.dtype).eps, TF32_EPS if self._yardsticks else 0)
            breaks_ties = own.kind == "select" and not own.ordered_ties
            tied = max(1e-12 * scale, 1e-300)  # rows that are all zero or all NaN tie too
            margins.append(MARGIN_FACTOR * max(error, eps * scale) if error else tied * breaks_ties)
        return margins + [0.0] * (len(self._guide) - len(margins))

    @cached_property
    def index_outputs(self) -> dict[int, str]:
        """The selections whose indices the reference returns, and as which output."""
        return {
            index: name
            for index, decision in enumerate(self._guide)
            for name, values in self._eager.items()
            if decision.kind == "select" and decision.results and not values.is_floating_point()
            if torch.equal(values.long(), decision.results[-1].reshape(-1))
        }

    def following(self, candidate: Values) -> Expectation:
        """The reference with the candidate's choice among near-ties, so that what follows is compared too."""
        proposals = {i: candidate[name] for i, name in self.index_outputs.items() if self.margins[i]}
        steered = Steered(proposals, self.margins)
        if proposals and self.sampled(self.guided(), steered) and steered.accepted:
            return Expectation(self.runner, self.probe, self.allowance, Guided(self._guide, steered.accepted))
        return self

    @cached_property
    def lenient(self) -> dict[str, Expected]:
        generator = torch.Generator(self.runner.device).manual_seed(0)
        decided = {i: decision.results for i, decision in enumerate(self._wide_trace.decisions) if decision.results}
        noisy = [self.sampled(Jitter(generator), Guided(self._guide, decided)) for _ in range(NOISE_TRIALS)]
        thresholds, ties = [], []
        if any(margin and d.kind != "select" for margin, d in zip(self.margins, self._guide, strict=True)):
            thresholds = [self.sampled(self.guided(partial(self._model_search, sign))) for sign in (-1, 1)]
        if any(self._is_hidden_selection(index) for index in range(len(self._guide))):
            ties = [self.sampled(self.guided(partial(self._shuffle, generator, t))) for t in range(TIE_TRIALS)]
        coarsest_eps = max(self.trace.coarsest_eps, TF32_EPS if self._yardsticks else 0)
        # A few matmuls on, one last bit has changed where TF32 cuts, and its error is a new draw. Of the hundreds of
        # statistics in a deep network, one then exceeds twice a single draw. After one matmul, all draws are alike.
        redrawn = [drawn for _ in range(NOISE_TRIALS) for drawn in self._drawn_yardsticks(Jitter(generator))]
        # In short rows, the CPU's fused attention takes NaN scores for masked ones and gives 0.
        has_variant = self.probe.planted and (FUSED_ATTENTION.keys() | BRANCHING_GRADIENTS) & set(self.trace.ops)
        variant = self.sampled(self.guided(), sdpa_kernel(SDPBackend.MATH), ScalarLoops()) if has_variant else {}
        lenient = {}
        for name, expected in self.expected.items():
            if is_continuous(expected.eager.dtype):
                expected = replace(expected, limit=self._plain(name, [*self._yardsticks, *redrawn]).limit)
                noise = max((largest(values[name] - expected.truth) for values in noisy if values), default=0.0)
                expected = expected.with_noise(noise, coarsest_eps)
            moved = max((int(expected.wrong(values[name]).sum()) for values in ties if values), default=0)
            others = tuple(values[name] for values in (*thresholds, *ties) if values)
            if variant and is_continuous(expected.eager.dtype):
                truth, other = expected.truth.double(), variant[name].double()
                others += (truth.where(torch.isclose(other, truth, equal_nan=True), other),)
            lenient[name] = replace(expected, others=expected.others + others, excused=moved)
        return self._without_unused_nans(lenient) if self.probe.planted else lenient

    @cached_property
    def _rounding_trials(self) -> tuple[list[Values], float]:
        generator = torch.Generator(self.runner.device).manual_seed(0)
        decided = {i: decision.results for i, decision in enumerate(self._wide_trace.decisions) if decision.results}
        stored = [torch.finfo(values.dtype).eps for values in self._eager.values() if is_continuous(values.dtype)]
        eps = max(self.trace.coarsest_eps, TF32_EPS if self._yardsticks else 0, *stored)
        # Fused attention would hide the cancellation in a softmax's gradient. In float64 only the CPU has it.
        trials = (
            self.sampled(sdpa_kernel(SDPBackend.MATH), Rounding(generator, eps), Guided(self._guide, decided))
            for _ in range(ROUNDING_TRIALS)
        )
        return list(filter(None, trials)), eps

    def closest_look(self, name: str, values: torch.Tensor) -> Expected:
        """The lenient rule, with the conditioning of each element taken into account if `values` need that."""
        expected = self.lenient[name]
        if values.shape != expected.eager.shape or not expected.is_within_limit(values) or expected.accepts(values):
            return expected
        trials, eps = self._rounding_trials
        return expected.with_own_noise([session[name] for session in trials], eps)

    def _is_hidden_selection(self, index: int) -> bool:
        return self._guide[index].kind == "select" and self.margins[index] > 0 and index not in self.index_outputs

    def _model_search(self, sign: int, index: int, decision: Decision, operand: torch.Tensor) -> torch.Tensor | None:
        return None if decision.kind == "select" else operand.new_full((), sign * self.margins[index])

    def _shuffle(
        self, generator: torch.Generator, session: int, index: int, decision: Decision, operand: torch.Tensor
    ) -> torch.Tensor | None:
        """Odd trials undo the preference of the trial before, so that every close pair is seen in both orders."""
        if not self._is_hidden_selection(index):
            return None
        noise = torch.empty_like(operand).uniform_(
            -1, 1, generator=generator.manual_seed(index * TIE_TRIALS + session // 2)
        )
        return noise * (self.margins[index] * (-1) ** session)

    def _without_unused_nans(self, expected: dict[str, Expected]) -> dict[str, Expected]:
        """The reference makes NaN of `0 * NaN` behind a mask, where a right kernel may not read the element at all."""

        def replace_planted(value: float, inputs: list[Any]) -> None:
            tensor = variable_inputs(inputs)[self.probe.planted_in]
            tensor.copy_(tensor.float().nan_to_num(value, value, value))

        trials = [self.sampled(self.guided(), edit=partial(replace_planted, value)) for value in (0.0, 200.0, -200.0)]
        for name, old in expected.items() if all(trials) else ():
            first, *rest = (values[name].double() for values in trials)
            unused = torch.stack([values == first for values in rest]).all(0) & ~old.truth.double().isfinite()
            limit = max(old.limit, expect(first.to(old.eager.dtype), first).limit)
            expected[name] = replace(old, alternative=first.where(unused, torch.nan), limit=limit)
        return expected
