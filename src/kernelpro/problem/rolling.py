"""Capture a Python loop once, for any number of iterations.

The body runs one time. Its counter is a symbol, and each variable that it carries is replaced by a stand-in. If that
changed nothing else in Python, every iteration does the same, and the body becomes a scan (`scans.py`) or one pass over
all groups (`segments.py`). Otherwise the forward is captured again with that loop unrolled.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from kernelpro.problem.effects import ObjectSnapshot
from kernelpro.problem.expert_lists import at_counter
from kernelpro.problem.graph import SMALLEST_SIZE, Op, Uncapturable
from kernelpro.problem.loop_body import Body, CannotRoll, Collected, changes_by_iteration, need, values_used
from kernelpro.problem.loop_sites import Site, is_for_a_loop, loop_site, set_variables
from kernelpro.problem.recorder import Recorder
from kernelpro.problem.scalars import INDICES, Term, Traced, holds, term_of, traced, value_of
from kernelpro.problem.scans import as_scan
from kernelpro.problem.segments import as_groups
from kernelpro.problem.selections import Selections

Key = tuple[str, int]
SELECTS_ROWS = {"==", "where", "nonzero", "item", "<int>", "index_add_"}  # a body with none has no groups of rows
LAYER_LISTS = torch.nn.ModuleList, torch.nn.ParameterList
TO_LIST = "tolist", 0  # it counts as a loop, since only a rolled loop can use its result
LONG_LOOP, MOST_UNROLLED = 64, 2000  # steps and ops; the 4,352 ops of 256 steps of a scan took minutes to compile
ROWS = 1009  # made up, for a selection whose size depends on values
ITEMS = 2, 5, 7  # made up, for the integers that a body reads from tensors


class Rolling:
    """The loops of one capture."""

    def __init__(
        self, recorder: Recorder, may_roll: Callable[[Key], bool], may_scan: bool, assigned: Mapping[str, Tensor]
    ) -> None:
        self.recorder, self.may_roll, self.may_scan, self.assigned = recorder, may_roll, may_scan, assigned
        self.branches: list[Term] = []
        self.selections = Selections(recorder)
        self.tried: list[Key] = []
        self.body: Body | None = None
        self.is_empty = False  # in a second run of the body, for a group with no rows
        self.items: dict[Any, Term] = {}
        self.hidden: set[int] = set()  # the values of bodies, which nothing later may use
        self.inside: list[Op | Term] = []
        self._first_op, self._compares_objects = 0, False  # of the body
        self.is_known = False  # an earlier capture has said which loops roll

    def conversions(self) -> dict[str, Any]:
        """In place of Python's own, in the user's functions."""

        def steps(*bounds: Any) -> Any:
            return _Range(self, *bounds) if is_for_a_loop(sys._getframe(1)) else range(*bounds)

        def backwards(items: Any) -> Any:
            return items.reversed() if isinstance(items, _Range) else reversed(items)

        def numbered(items: Any, *start: Any, **named: Any) -> Any:
            if start or named or not is_for_a_loop(sys._getframe(1)):
                return enumerate(items, *start, **named)
            if isinstance(items, Listed):
                return Listed(self, items.tensor, is_numbered=True)
            return _NumberedLayers(self, items) if type(items) in LAYER_LISTS else enumerate(items)

        return {"<range>": steps, "<reversed>": backwards, "<enumerate>": numbered}

    def has_picked_rows(self) -> bool:
        """Whether the body that is running has picked a group's rows so far."""
        return self.body is not None and self._has_groups(self.recorder.ops[self._first_op :])

    @contextmanager
    def indexing_lists(self) -> Iterator[None]:
        """Lists of layers and of weights then take a rolled loop's counter as an index."""
        originals: dict[type, Any] = {kind: kind.__getitem__ for kind in LAYER_LISTS}

        def item(kind: type, layers: Any, index: Any) -> Any:
            counter = index[0] if isinstance(index, _Hit) else index
            if not (isinstance(counter, Traced) and changes_by_iteration(counter.term)):
                return originals[kind](layers, index)
            need(self.body and counter.term == self.body.step and type(layers) is kind and not self._compares_objects)
            assert self.body
            self.body.has_layer_lists = True
            return at_counter(self.recorder, list(layers), counter)

        with ExitStack() as stack:
            for kind in LAYER_LISTS:
                stack.enter_context(
                    patch.object(kind, "__getitem__", lambda layers, i, kind=kind: item(kind, layers, i))
                )
            yield

    def site(self, frame: FrameType, trips: Any) -> Site | None:
        """The loop that the frame enters, if it is to be rolled."""
        if self.body or not (site := loop_site(frame)) or not self.may_roll(site.key):
            return None
        is_long = self.may_scan and isinstance(trips, Traced) and (trips.term.value >= SMALLEST_SIZE or self.is_known)
        has_groups = TO_LIST in self.tried or not SELECTS_ROWS.isdisjoint(site.words)
        return site if value_of(term_of(trips)) > 1 and (is_long or has_groups) else None

    def run(
        self,
        frame: FrameType,
        site: Site,
        trips: Any,
        counter_at: Callable[[Any], Any],
        item: Any,
        hits: Tensor | None = None,
    ) -> Iterator[Any]:
        """Yields `item(counter)` for the one iteration."""
        self.tried.append(site.key)
        self._compares_objects = not site.words.isdisjoint(("is", "type", "<type>", "id"))
        holds(">", term_of(trips), 0)
        # A loop over hits may skip its last iteration, which then stands for "no expert".
        step = Term("counter", (len(self.tried),), value_of(term_of(trips)) - 1 - (hits is not None))
        body = Body(step, trips, term_of(counter := counter_at(traced(step))), hits)
        given = self._stand_ins(frame, site, body)
        steady = {name: value for name, value in frame.f_locals.items() if name not in given}
        with self._recording(frame, steady, body):
            yield item(counter)

        def without_rows(counter: Any) -> Generator[Any, None, Body]:
            other = Body(step, trips, body.counter, tensors=dict(body.tensors), numbers=dict(body.numbers))
            set_variables(frame, given)
            self.is_empty = True
            with self._recording(frame, steady, other):
                yield item(counter)
            self.is_empty = False
            return other

        if not self._has_groups(body.ops):
            need(self.may_scan and hits is None)
            results, kept = as_scan(self.recorder, body)
            self.inside += kept
        else:
            skipped = []
            if (end := _excluded_counter(body)) is not None:
                body.trips = traced(end) if isinstance(end, Term) else end
                skipped.append((yield from without_rows(traced(replace(step, value=value_of(end))))))
            if body.tests or any(changes_by_iteration(x) or self._is_ragged(x, body) for x in body.branches):
                skipped.append((yield from without_rows(counter)))
            # A layer that is skipped gets no gradient at all, which an optimiser tells from one of zeros.
            need(self.may_scan or not (body.has_layer_lists and (skipped or hits is not None)))
            results = as_groups(self.recorder, body, skipped)
        for collected in body.lists:
            collected.is_open = False
        set_variables(frame, results)

    def _is_ragged(self, branch: Term, body: Body) -> bool:
        return any(ROWS in x.shape for x in body.makers if x.id in values_used(branch))

    def _has_groups(self, ops: list[Op]) -> bool:
        return bool(self.items) or any(
            op.name in ("where", "nonzero", "nonzero_numpy", "index") and ROWS in op.results[0].shape for op in ops
        )

    def _stand_ins(self, frame: FrameType, site: Site, body: Body) -> dict[str, Any]:
        given: dict[str, Any] = {}
        for name in sorted((site.words | site.stored).intersection(frame.f_locals)):
            value = frame.f_locals[name]
            if name in site.stored and isinstance(value, Tensor):
                given[name] = self.recorder.fresh(self.recorder.value(value).shape, value.dtype, value.device)
                body.tensors[name] = value, self.recorder.value(given[name]), None
            elif name in site.stored and isinstance(value, int) and not isinstance(value, bool):
                term = Term("carried", (len(self.tried), name), value_of(term_of(value)))
                given[name], body.numbers[name] = traced(term), (term_of(value), term, None)
            elif type(value) is list and not value and "append" in site.words:
                set_variables(frame, {name: (collected := Collected())})
                unshared: list[Any] = []
                need(sys.getrefcount(value) <= sys.getrefcount(unshared))  # or another name would miss the items
                body.lists.append(collected)
            else:
                need(not isinstance(value, Iterator))
        set_variables(frame, given)
        return given

    @contextmanager
    def _recording(self, frame: FrameType, steady: dict[str, Any], body: Body) -> Iterator[None]:
        """The ops and branches of the block go to `body`, and not to the graph."""
        recorder, snapshot = self.recorder, ObjectSnapshot()
        for name, value in steady.items():
            snapshot.add(name, None if isinstance(value, Collected | Listed | Traced) else value)
        snapshot.add_globals(frame)
        ops, branches, assigned = len(recorder.ops), len(self.branches), dict(self.assigned)
        stand_ins = {id(recorder.tensors[own]) for _, own, _ in body.tensors.values()}
        outside = {key: known for key, known in recorder.values.items() if key not in stand_ins}
        self.body, self.items, self._first_op = body, {}, ops
        yield
        self.body, after = None, dict(frame.f_locals)
        body.ops, body.branches = recorder.ops[ops:], self.branches[branches:]
        del recorder.ops[ops:], self.branches[branches:]
        recorder.values |= outside  # a write in place has given its tensor a value of the body's
        self.hidden.update(x.id for x in (*body.makers, *(own for _, own, _ in body.tensors.values())))
        recorder.skipped = [x for x in recorder.skipped if x[1].results[0].id not in self.hidden]
        need(all(after.get(name) is value for name, value in steady.items()))
        need(not snapshot.changed() and all(assigned.get(text) is x for text, x in self.assigned.items()))
        body.tensors = {name: (first, own, after.get(name)) for name, (first, own, _) in body.tensors.items()}
        body.numbers = {name: (first, own, term_of(after.get(name))) for name, (first, own, _) in body.numbers.items()}

    def check(self, results: Any) -> None:
        """After the forward: nothing of one iteration may have been used outside its loop."""
        try:
            self.selections.settle(self.branches)
            used = values_used([results, *(op.arguments for op in self.recorder.ops)]) if self.selections.wholes else ()
            need({value.id for value in self.selections.wholes}.isdisjoint(used))
        except CannotRoll:
            raise Uncapturable(self.selections.failure) from None
        inside = set(map(id, self.inside))
        later: list[Any] = [op.arguments for op in self.recorder.ops if id(op) not in inside]
        later += [results, *(x for x in self.branches if id(x) not in inside)] if self.tried else []
        need(not self.body)
        need(not self.tried or (not changes_by_iteration(later) and self.hidden.isdisjoint(values_used(later))))

    def called(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of a torch function that has one only because of a rolled loop; else `NotImplemented`."""
        first: Any = args[0] if args else None
        if isinstance(first, Collected) and name in ("stack", "cat", "concat", "concatenate"):
            need(
                first.stacked
                and len(args) + len(kwargs) <= 2
                and kwargs.keys() <= {"dim"}
                and first.appended is not None
            )
            return first.stacked(name, int(kwargs.get("dim", [*args, 0][1])))
        is_integers = isinstance(first, Tensor) and first.dtype in INDICES
        is_mask = name == "nonzero" and len(args) == 1 and not kwargs and first.dtype == torch.bool and first.ndim == 1
        if is_mask and self._may_list():
            return _Hits(self, first.clone())
        if name == "__getitem__" and isinstance(args[1], _Hit):
            return first[args[1][0]].unsqueeze(0)
        if self.body and name == "item" and is_integers and first.ndim == 0:
            return self.item(first)
        if self.body and name == "__bool__":
            self.body.tests.append(self.recorder.value(args[0]))
            return not self.is_empty
        return NotImplemented

    def as_list(self, tensor: Tensor) -> Listed | None:
        """For `tolist()`. It holds a copy, since a list keeps its values when the tensor is written to."""
        is_listed = tensor.dtype in INDICES and tensor.ndim == 1 and self._may_list()
        return Listed(self, tensor.clone()) if is_listed else None

    def _may_list(self) -> bool:
        if self.body or not self.may_roll(TO_LIST):
            return False
        self.tried += [TO_LIST] * (TO_LIST not in self.tried)
        return True

    def item(self, tensor: Tensor) -> Any:
        """One term for an element, however often it is read."""
        value = self.recorder.value(tensor)
        op = next(op for op in reversed(self.recorder.ops) if value in op.results)
        need(op.name == "select" and len(self.items) < len(ITEMS))
        key = op.arguments["self"], op.arguments["index"]
        return traced(self.items.setdefault(key, Term("item", key, 0 if self.is_empty else ITEMS[len(self.items)])))

    def made_up(self, name: str, args: Any) -> Any:
        """The result of an op whose size depends on values."""
        if not self.body and name not in ("index", "masked_select"):
            return None
        rows, source = 0 if self.is_empty else ROWS, args[0]
        if name == "index":
            mask, *others = args[1]
            is_plain = mask is not None and mask.dtype == torch.bool and not others
            return source.new_empty((rows, *source.shape[mask.ndim :])) if is_plain else None
        if name == "masked_select":
            return source.new_empty(rows)
        need(name in ("nonzero", "nonzero_numpy", "where"))
        if name == "nonzero":
            return source.new_empty((rows, source.ndim), dtype=torch.int64)
        return [source.new_empty(rows, dtype=torch.int64) for _ in source.shape]


def _excluded_counter(body: Body) -> Any:
    """For `if e == n: continue` in a loop over hits, where n is the last counter or the one after it: n."""
    for branch in body.branches if body.hits is not None else ():
        left, right = branch.operands
        if (branch.op, left) == ("!=", body.step) and not changes_by_iteration(right):
            beyond = value_of(term_of(body.trips)) - value_of(right)
            need(beyond in (0, 1))
            holds("==", term_of(body.trips - beyond if beyond else body.trips), right)
            body.branches.remove(branch)
            return right
    return None


class _Range:
    def __init__(self, rolling: Rolling, *bounds: Any) -> None:
        range(*(value_of(term_of(x)) for x in bounds))  # raises what Python would
        self.rolling = rolling
        self.start, self.stop, self.step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]

    def reversed(self) -> Any:
        if self.step != 1:
            return reversed(range(self.start, self.stop, self.step))
        return _Range(self.rolling, self.stop - 1, self.start - 1, -1)

    def __iter__(self) -> Iterator[Any]:
        frame, start, step = sys._getframe(1), self.start, int(self.step)
        is_from_zero = type(start) is int and start == 0
        trips = (self.stop if is_from_zero else self.stop - start) if step == 1 else start - self.stop
        if abs(step) != 1 or not (site := self.rolling.site(frame, trips)):
            if isinstance(trips, Traced) and trips.term.value > LONG_LOOP * abs(step):
                return self._briefly(range(start, self.stop, step))
            return iter(range(start, self.stop, step))
        counter_at = (lambda x: x if is_from_zero else start + x) if step == 1 else (lambda x: start - x)
        return self.rolling.run(frame, site, trips, counter_at, lambda counter: counter)

    def _briefly(self, steps: range) -> Iterator[int]:
        """Stops the capture as soon as it is clear that unrolling will give too many ops."""
        recorder = self.rolling.recorder
        count, line = len(recorder.ops), recorder.line()
        cause = "are no scan that the compiler knows" if self.rolling.may_scan else "a scan has no gradients"
        for done, step in enumerate(steps):
            if done > 2 and (len(recorder.ops) - count) * len(steps) > MOST_UNROLLED * done:
                raise Uncapturable(f"{line}: its {len(steps)} steps are too many to unroll, and {cause}")
            yield step


class Listed:
    """In place of a tensor's `tolist()`: only a rolled loop can read its items."""

    def __init__(self, rolling: Rolling, tensor: Tensor, is_numbered: bool = False) -> None:
        self.rolling, self.tensor, self.is_numbered = rolling, tensor, is_numbered

    def __getitem__(self, index: Any) -> Any:
        need(self.rolling.body and isinstance(index, Traced))
        return self.rolling.item(self.tensor[index])

    def __iter__(self) -> Iterator[Any]:
        return self._rolled(sys._getframe(1), lambda i: (i, self[i]) if self.is_numbered else self[i])

    def _rolled(self, frame: FrameType, item: Callable[[Any], Any], hits: Tensor | None = None) -> Iterator[Any]:
        trips = self.tensor.shape[0]
        if not (site := self.rolling.site(frame, trips)):
            raise CannotRoll
        return self.rolling.run(frame, site, trips, lambda x: x, item, hits)

    def __eq__(self, other: object) -> bool:
        raise CannotRoll

    def __bool__(self) -> bool:
        raise CannotRoll

    __hash__ = None  # type: ignore[assignment]


class _NumberedLayers:
    """In place of `enumerate(self.experts)`."""

    def __init__(self, rolling: Rolling, layers: Any) -> None:
        self.rolling, self.layers = rolling, layers

    def __iter__(self) -> Iterator[Any]:
        frame, count = sys._getframe(1), len(self.layers)
        if not (site := self.rolling.site(frame, count)):
            return enumerate(self.layers)
        return self.rolling.run(frame, site, count, lambda x: x, lambda i: (i, self.layers[i]))


class _Hit(list[Any]):
    """A row of a mask's `nonzero()`."""


class _Hits(Listed):
    """In place of a mask's `nonzero()`, as of the experts that have tokens. Each item is a row of one index."""

    def __getitem__(self, index: Any) -> Any:
        raise CannotRoll

    def __iter__(self) -> Iterator[Any]:
        return self._rolled(sys._getframe(1), lambda i: _Hit([i]), self.tensor)
