"""The worker that runs the user's op and judges what candidates report. No candidate's code ever runs in it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import torch

from kernelpro.problem import Problem
from kernelpro.problem.blame import blaming, first_line
from kernelpro.problem.shrink import LARGE_COSTS, MOST_LONG_PROBLEMS, large_problems, longest_problems, smallest_problem
from kernelpro.records import Finding
from kernelpro.sandbox.timing.baselines import Baselines
from kernelpro.sandbox.timing.clock import Effects, release_memory, start_device, synchronize
from kernelpro.sandbox.verify import randomness
from kernelpro.sandbox.verify.comparison import BORROWED_FACTOR, Mismatch, decoded, structure_mismatch, value_mismatch
from kernelpro.sandbox.verify.expectation import Allowance, Expectation, Values
from kernelpro.sandbox.verify.leaves import Leaf, chunk, state_of
from kernelpro.sandbox.verify.model_runner import LONGEST, SMALLEST, ModelRunner, Setup
from kernelpro.sandbox.verify.probes import Probe
from kernelpro.sandbox.verify.tolerance import Expected, expect
from kernelpro.sandbox.workers import transfer
from kernelpro.sandbox.workers.examination import Facts, amplifies_tf32, facts_of, findings_about

REFERENCE_DRAWS = 64
CHUNK_FACTOR = 2.0  # the limit comes from a sample, and the largest of many more errors is larger
NEAR_TIE_SHARE = 0.02  # of a chunk, for an op that takes decisions, whose near-ties are followed only in the sample


@dataclass(frozen=True)
class Prepared:
    """What the reference makes of a probe."""

    checksum: int
    usual_ops: bool  # False if the data sends the reference down another branch than the declared input does
    random: bool
    reproducible: bool
    shapes: str
    slack: float
    amplifies_tf32: bool
    lost: str | None  # why there is no float64 run, or no run at a coarser precision that is allowed


@dataclass(frozen=True)
class Whole:
    elements: dict[str, int]  # of each result
    lost: str | None


GROUPS_PER_BASE = 1 + len(LARGE_COSTS)  # of the problems that are found on request


class ReferenceWorker:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.device, self.terms, self.declared = setup, setup.device, setup.terms, setup.declared_probe
        self.allowance = Allowance(setup.terms.precision, tf32_convolutions=setup.target.features.tf32_by_default)
        self._runner = cache(self._new_rig)
        self._expectation = lru_cache(maxsize=160)(self._new_expectation)
        self._runs_on_cpu = cache(self._try_on_cpu)
        self._draws = lru_cache(maxsize=4)(self._new_draws)
        self._whole: tuple[Values, Values] = ({}, {})
        self._baselines = Baselines(setup)
        self._opened: set[Path] = set()
        torch.backends.mha.set_fastpath_enabled(False)  # its one fused op would hide the matmuls

    def start(self) -> None:
        start_device(self.device)  # builds Triton's driver stub too, for the candidates to start from

    def _note_opened_file(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | Path) and "w" not in str(arguments[1]):
            self._opened.add(Path(arguments[0]).absolute())

    def _new_rig(self, size: int, device: str) -> ModelRunner:
        return ModelRunner(replace(self.setup, device=device), size, self.source_at(size))

    def source_at(self, size: int) -> str | None:
        if size <= LONGEST:
            group, number = divmod(LONGEST - size, MOST_LONG_PROBLEMS)
            return self._group(group)[number].source
        return smallest_problem(self.setup.sizes[0]).source if size == SMALLEST else None

    def longest_sizes(self, base: int | None) -> tuple[int, ...]:
        return self._numbered(0 if base is None else (base + 1) * GROUPS_PER_BASE)

    def large_sizes(self, base: int, tier: int) -> tuple[int, ...]:
        """`tier` is a place in `LARGE_COSTS`."""
        return self._numbered(base * GROUPS_PER_BASE + 1 + tier)

    def _numbered(self, group: int) -> tuple[int, ...]:
        return tuple(LONGEST - group * MOST_LONG_PROBLEMS - number for number in range(len(self._group(group))))

    def _group(self, group: int) -> tuple[Problem, ...]:
        """A size's number alone must tell its problem, since a worker may be replaced at any time."""
        declared, sizes, (base, kind) = self.setup.declared, self.setup.sizes, divmod(group, GROUPS_PER_BASE)
        if kind:
            return large_problems(declared, sizes[base], LARGE_COSTS[kind - 1])
        return longest_problems(declared, (None, *sizes)[base])

    def can_keep_model(self) -> bool:
        """Whether the declared model has the weights of the reduced one, and so may take its inputs."""
        models = [problem.unallocated().model for problem in (self.setup.declared, self.setup.sizes[0])]
        declared, reduced = ([tensor.shape for tensor in state_of(model).values()] for model in models)
        return declared == reduced

    @contextmanager
    def _exactly(self) -> Iterator[None]:
        try:
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                yield
        finally:
            release_memory(self.device)

    def _strictly(self, size: int, probe: Probe) -> Expectation:
        with self._exactly():
            return Expectation(self._runner(size, self.device), probe, self.allowance)

    def _try_on_cpu(self, probe: Probe) -> bool:
        try:
            runner = self._runner(0, "cpu")
            runner.call(runner.reference(probe), runner.inputs(probe), probe)
        except Exception:
            return False
        return True

    def _new_expectation(self, size: int, probe: Probe) -> Expectation | None:
        """None if the reference refuses the probe. Where a CPU raises, a GPU asserts, which ends the CUDA context."""
        if self.device == "cuda" and self._runs_on_cpu(self.declared) and not self._runs_on_cpu(probe):
            return None
        try:
            return self._strictly(size, probe)
        except torch.OutOfMemoryError:
            raise  # which is no refusal
        except Exception:
            synchronize(self.device)  # raises if the context is lost, so that this worker is replaced
            return None

    def _expect(self, size: int, probe: Probe) -> Expectation | None:
        return self._expectation(size, replace(probe, name="", refill=False, stepped=False, order=None))

    def _known(self, size: int, probe: Probe) -> Expectation:
        return self._expect(size, probe) or self._strictly(size, probe)

    def facts(self, patience_s: float) -> Facts:
        sys.addaudithook(self._note_opened_file)
        with blaming(self.setup.declared.path, "forward()", patience_s):
            declared = self._known(0, self.declared)
        facts = facts_of(declared, partial(self._expect, 0))
        files = {path.resolve() for path in list(self._opened) if path.is_file()}
        return replace(facts, files=tuple(sorted(str(path) for path in files if not path.is_relative_to(sys.prefix))))

    def examine(self, facts: Facts) -> tuple[Finding, ...]:
        return tuple(findings_about(self._known(0, self.declared), facts, partial(self._expect, 0)))

    def prepare(self, size: int, probe: Probe) -> Prepared | None:
        if (expectation := self._expect(size, probe)) is None:
            return None
        plain = replace(self.declared, other_mode=probe.other_mode)
        has_branches = "_local_scalar_dense" in expectation.trace.ops or "nonzero" in expectation.trace.ops
        usual = self._expect(size, plain) if has_branches else None
        shapes = ", ".join(str(list(shape)) for shape in expectation.input_shapes.values())
        usual_ops = usual is None or set(usual.trace.ops) == set(expectation.trace.ops)
        is_random = bool(expectation.random_leaves)
        amplifies = amplifies_tf32(expectation, partial(self._expect, size))
        return Prepared(
            expectation.checksum,
            usual_ops,
            is_random,
            expectation.is_reproducible,
            shapes,
            expectation.slack,
            amplifies,
            expectation.lost,
        )

    def _relative_limit(self) -> float:
        expected = self._known(0, self.declared).expected.values()
        return max((each.limit / each.scale for each in expected if each.scale), default=0.0)

    def compare(self, size: int, probe: Probe, leaves: dict[str, Leaf]) -> Mismatch | None:
        expectation = self._known(size, probe)
        with self._exactly():
            mismatch = structure_mismatch(expectation, leaves)
            return mismatch or value_mismatch(expectation, leaves, self._relative_limit())

    def _new_draws(self, expectation: Expectation) -> list[Values]:
        names = expectation.random_leaves
        draws = (expectation.redrawn(1000 + draw) for draw in range(REFERENCE_DRAWS))
        return [{name: draw[name] for name in names} for draw in draws]

    def compare_draws(self, size: int, probe: Probe, reports: list[dict[str, Leaf]]) -> Mismatch | None:
        expectation = self._known(size, probe)
        if mismatch := next(filter(None, (structure_mismatch(expectation, leaves) for leaves in reports)), None):
            return mismatch
        draws = [decoded(expectation, leaves) for leaves in reports]
        for name, expected in expectation.expected.items():
            if name in expectation.random_leaves:
                own = [draw[name] for draw in self._draws(expectation)]
                words = randomness.difference(
                    own,
                    [draw[name] for draw in draws],
                    expectation.shapes[name],
                    expected.limit * expectation.is_reproducible,
                )
                if words:
                    return Mismatch("randomness", f"{name} has another distribution: {words}")
            elif not (
                expected.accepts(drawn := draws[0][name]) or expectation.closest_look(name, drawn).accepts(drawn)
            ):
                return Mismatch("values", f"{name}, which is not random, differs from the reference's")
        release_memory(self.device)
        return None

    def hold_whole(self, size: int, probe: Probe) -> Whole:
        """Keep all of the reference's results, to compare chunk by chunk."""
        expectation, lost = self._known(size, probe), None
        with self._exactly():
            try:
                wide = expectation.run(expectation.guided(), wide=True).tensors
                truth = {
                    name: tensor.float() if tensor.dtype == torch.float64 else tensor for name, tensor in wide.items()
                }
                del wide
            except RuntimeError as error:
                truth, lost = {}, f"its float64 run failed: {first_line(error)}"
            release_memory(self.device)
            self._whole = expectation.run().tensors, truth
        return Whole({name: tensor.numel() for name, tensor in self._whole[0].items()}, lost)

    def compare_chunk(self, size: int, probe: Probe, name: str, start: int, path: Path) -> Mismatch | None:
        expectation = self._known(size, probe)
        eager = chunk(self._whole[0][name], start)
        truth = chunk(self._whole[1][name], start) if name in self._whole[1] else eager
        values, sampled = transfer.take(path, eager), expectation.expected[name]
        if values is None:
            return Mismatch("values", f"{name} was not handed over from element {start} on")

        def wrong_by(model: Expected) -> torch.Tensor:
            """A chunk may hold larger values than the sample did, and near a pole the error grows as their square."""
            own = expect(eager, truth)
            growth = max(own.scale / (model.scale or 1), 1) ** 2
            is_complete = not expectation.lost and name in self._whole[1]
            borrowed = 0 if is_complete else BORROWED_FACTOR * self._relative_limit() * own.scale
            limit = max(CHUNK_FACTOR * model.limit * growth, own.limit, borrowed)
            return replace(own, limit=limit, one_step=model.one_step).wrong(values)

        decides = [decision.kind for decision in expectation.trace.decisions if decision.kind != "draw"]
        if "select" in decides and not eager.is_floating_point():
            return None  # indices, which the sample has compared by the values that they pick
        excused = NEAR_TIE_SHARE * len(eager) if decides else 0
        if wrong_by(sampled).sum() <= excused or (wrong := wrong_by(expectation.lenient[name])).sum() <= excused:
            return None
        first = int(wrong.to(torch.uint8).argmax())
        words = f"is {values[first].item():.9g} and should be {truth[first].item():.9g}"
        return Mismatch("values", f"element {start + first} of {name} {words}, with {int(wrong.sum()) - 1} more nearby")

    def let_go(self) -> None:
        self._whole = {}, {}
        self._baselines.free_inputs()
        release_memory(self.device)

    def precompile_baseline(self) -> None:
        self._baselines.precompile()

    def baseline_peaks(self) -> dict[str, int]:
        return self._baselines.peak_bytes

    def time_baseline(self, name: str, probe: Probe, effects: Effects) -> list[float] | str:
        return self._baselines.time_round(name, self._runner(self.setup.full, self.device), probe, effects)
