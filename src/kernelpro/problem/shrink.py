"""Find sizes at which Triton's interpreter can run an op, by changing the integer literals of its file."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from math import prod
from operator import ne
from pathlib import Path
from typing import NamedTuple

from kernelpro.problem.capture import Capture, capture, run_for_real
from kernelpro.problem.graph import SMALLEST_SIZE, Op
from kernelpro.problem.opfile import Problem, unload
from kernelpro.problem.scalars import value_of
from kernelpro.problem.source import GENERATORS, needed_by, parse, splice
from kernelpro.records import InputError

SMALL_COST = 150_000  # a few tenths of a second in the interpreter
LONG_COST = 600_000
LONGEST_COST = 6_000_000
LARGE_COSTS = (4_000_000, 32_000_000)  # at the second, a matmul has more tiles of 128 x 256 than an H100 has cores
STEP_COST = 1000  # of one step of a scan, in one program
LONG_SIZES = (16411, 4133, 1061, 277, 67)  # primes just past the tile sizes in use
LONGEST_SIZE = 65537  # past the longest row that a program can hold
MOST_LONG_PROBLEMS = 4
MOST_TRIED_COST = 1 << 27  # an op that asserts its sizes may keep tens of gigabytes of inputs, which are not drawn
MOST_CAPTURED_OPS = 6_000  # bounds the search for a deep model, each of whose captures takes a second


class _Size(NamedTuple):
    """Literals of one value that have to change together."""

    value: int
    sites: tuple[ast.expr, ...]


Sizes = Mapping[_Size, int]


def cost(problem: Problem) -> int:
    """Elements touched, plus FLOPs / 64."""
    return _cost(captured(problem))


@lru_cache(maxsize=256)
def captured(problem: Problem, like: Problem | None = None) -> Capture:
    return capture(problem, captured(like) if like else None)


def forget(path: Path) -> None:
    """If this process has loaded the op before, the files that it imports or reads may have changed since."""
    if unload(path):
        for cached in (captured, _reduced_sizes, smallest_problem, longest_problems, large_problems):
            cached.cache_clear()


def _cost(seen: Capture) -> int:
    work = [op for op in seen.ops if op.shares is None]
    largest = max((value.numel for op in work for value in op.results), default=0)
    written = sum(value.numel for op in work for value in op.results)
    return sum(value.numel for value in seen.tensors) + largest + written // 4 + sum(map(_flops, work)) // 64


def _flops(op: Op) -> int:
    shapes = [value.shape for value in op.tensors()]
    if op.name.startswith("conv") and len(shapes) > 1:
        image = shapes[0] if "transpose" in op.name else op.results[0].shape
        # The interpreter pays for each step of each tile, however few channels fill it.
        return 2 * prod(image) // image[1] * prod(shapes[1][2:]) * max(image[1] * shapes[1][1], 256)
    if op.name == "scan_begin":
        return 64 * STEP_COST * value_of(op.arguments["trips"]) * -(-op.results[0].numel // 512)
    if op.name in ("linear", "matmul", "mm", "bmm", "_grouped_mm", "kernelpro.grouped_matmul"):
        return 2 * op.results[0].numel * shapes[0][-1]
    if op.name in ("addmm", "baddbmm", "scaled_dot_product_attention"):
        return 2 * op.results[0].numel * max(shapes[1][-2:])
    return 0


def reduced_problems(problem: Problem) -> tuple[Problem, ...]:
    """A small problem with odd sizes, then a few with one long size each, so that loops and grids take several steps.

    The last keeps round sizes, for kernels that treat those apart. All have the same graph as `problem`. One that is
    small already comes first itself.
    """
    return tuple(_reduced_sizes(problem))


@lru_cache(maxsize=4)
def _reduced_sizes(problem: Problem) -> dict[Problem, Sizes]:
    search = _Search(problem)
    full = {size: size.value for size in search.sizes()}
    if _cost(search.full) <= SMALL_COST:
        return {problem: full} | search.all_runnable([search.odd(full)])
    even = search.grown(search.shrunk(full, SMALL_COST))
    if (search.cost(even) or 0) > 4 * LONG_COST and (narrow := search.narrowed(even)):
        return {search.resized(narrow): narrow}
    small = search.odd(even)
    least = search.shrunk(small, 0)
    longer = filter(None, (search.lengthened(least, small, size) for size in full))
    found = [small, *(sizes for sizes, _ in zip(longer, range(MOST_LONG_PROBLEMS), strict=False))]
    if runnable := search.all_runnable([*found, even]):
        return runnable
    # Its sizes may be tied in a way that the capture did not show. An error at other sizes is then not the op's fault.
    may_be_tied = not search.full.graphs or _cost(search.full) <= MOST_TRIED_COST
    return (may_be_tied and search.all_runnable([full])) or {search.resized(small): small}


@lru_cache(maxsize=4)
def smallest_problem(problem: Problem) -> Problem:
    """For a candidate that is slow to interpret even at the first reduced size."""
    search = _Search(problem)
    least = search.shrunk({size: size.value for size in search.sizes()}, 0)
    return search.runnable(search.odd(least)) or problem


@lru_cache(maxsize=8)
def longest_problems(problem: Problem, base: Problem | None = None) -> tuple[Problem, ...]:
    """Each has one size longer than the reduced problems do, for a kernel whose tiles are not known.

    The other sizes are the least, or those of `base`, which is one of the reduced problems.
    """
    search, reduced = _Search(problem), _reduced_sizes(problem)
    first = base or next(iter(reduced))
    if _cost(search.full) <= SMALL_COST or first.is_narrowed or first not in reduced:
        return ()
    small = reduced[first]
    least = small if base else search.shrunk(small, 0)
    found = search.all_runnable(filter(None, (search.lengthened(least, small, size, LONGEST_COST) for size in small)))
    return tuple(other for other in found if other not in reduced and other != problem)[:MOST_LONG_PROBLEMS]


@lru_cache(maxsize=8)
def large_problems(problem: Problem, base: Problem, most_cost: int) -> tuple[Problem, ...]:
    """Several sizes are long at once: in the first only those of the op's result, and in the second all.

    They are multiples of the sizes of `base`, which is one of the reduced problems.
    """
    search, small = _Search(problem), _reduced_sizes(problem).get(base)
    if not small or base.is_narrowed:
        return ()
    elements = search.result_elements(small)
    of_result = [size for size in small if search.result_elements({**small, size: 2 * small[size]}) > elements]
    found = search.all_runnable(search.enlarged(small, chosen, most_cost) for chosen in (of_result, list(small)))
    return tuple(other for other in found if other not in (base, problem))


def with_fewer_steps(problem: Problem, steps: int) -> tuple[Problem, Problem, float] | None:
    """For an op with a long scan: the op at `steps` and at twice as many, and its own length in units of `steps`.

    None unless its tensors grow in proportion to that length.
    """
    lengths = {value_of(op.arguments["trips"]) for op in captured(problem).ops if op.name == "scan_begin"}
    if len(lengths) != 1 or (length := min(lengths)) < 8 * steps:
        return None
    search = _Search(problem)
    for size in (size for size in search.sizes() if abs(size.value - length) <= 1):
        if not (search.cost({size: steps}) and search.cost({size: 2 * steps})):
            continue
        short, longer = (search.resized({size: count}) for count in (steps, 2 * steps))
        ops = captured(short, like=problem).ops
        pairs = (
            pair for a, b in zip(ops, search.full.ops, strict=True) for pair in zip(a.results, b.results, strict=True)
        )
        is_linear = all(sum(map(ne, ours.shape, full.shape)) <= 1 for ours, full in pairs)
        if is_linear and all(value_of(op.arguments["trips"]) <= steps + 1 for op in ops if op.name == "scan_begin"):
            return short, longer, size.value / steps
    return None


class _Search:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.full = captured(problem)
        self.widths: list[_Size] = []  # written inside the model
        self.bounds: list[_Size] = []  # literals that change no shape
        self.costs: dict[Problem, int | None] = {problem: _cost(self.full)}
        self.captures_left = max(32, MOST_CAPTURED_OPS // (len(self.full.ops) + 20))

    def sizes(self) -> Iterator[_Size]:
        """Largest first. Equal literals are one size, but for those that can change alone."""
        sites: dict[int, list[ast.expr]] = defaultdict(list)
        for node, value in _size_literals(_outside_model(parse(self.problem.source))):
            sites[value].append(node)
        for value, nodes in sorted(sites.items(), reverse=True):
            alone = {node: self.cost({_Size(value, (node,)): value // 2}) for node in nodes}
            shapeless = [node for node, cost in alone.items() if cost == self.cost({})]
            if len(shapeless) == len(nodes):
                self.bounds.append(_Size(value, tuple(nodes)))
            elif shapeless:  # such as the bound of indices into an axis of that size
                yield _Size(value, tuple(nodes))
            else:
                yield from (_Size(value, (node,)) for node, cost in alone.items() if cost)
                yield from [_Size(value, tied)] if (tied := tuple(x for x in nodes if not alone[x])) else []

    def runnable(self, sizes: Sizes) -> Problem | None:
        """Fake tensors show neither an index out of range, nor what follows a branch on values.

        Lowering the literals that are no size may mend an index.
        """
        if self.full.graphs and all(value.dtype.is_floating_point for value in self.full.tensors):
            return self.resized(sizes)
        if (self.cost(sizes) or 0) > MOST_TRIED_COST:
            return self.resized(sizes)
        lowered = {
            x: min([x.value, *(new - 1 for size, new in sizes.items() if size.value > x.value)]) for x in self.bounds
        }
        for problem in map(self.resized, (sizes, {**sizes, **lowered})):
            with suppress(InputError):
                run_for_real(problem)
                return problem
        return None

    def all_runnable(self, choices: Iterable[Sizes]) -> dict[Problem, Sizes]:
        return {problem: sizes for sizes in choices if (problem := self.runnable(sizes))}

    def resized(self, sizes: Sizes) -> Problem:
        edits = {node: str(new) for size, new in sizes.items() if new != size.value for node in size.sites}
        is_narrowed = any(size in self.widths and new != size.value for size, new in sizes.items())
        return replace(self.problem, source=splice(self.problem.source, edits), is_narrowed=is_narrowed)

    def cost(self, sizes: Sizes) -> int | None:
        """None if the op does not run at these sizes, or is another graph there."""
        problem = self.resized(sizes)
        if problem not in self.costs and self.captures_left > 0:
            self.captures_left -= 1
            try:
                seen = captured(problem, like=self.problem)
                self.costs[problem] = _cost(seen) if _same_op(self.full, seen) else None
            except InputError:
                self.costs[problem] = None
        return self.costs.get(problem)

    def shrunk(self, sizes: Sizes, goal: int) -> Sizes:
        """Divide the largest size until the cost meets `goal`; sizes that cannot move alone move together."""
        stuck: set[_Size] = set()
        floor = 4 if goal else 6  # with no goal to meet, keep three values to an axis: two make norms degenerate
        while (now := self.cost(sizes) or 0) > goal and (
            free := [s for s in sizes if s not in stuck and sizes[s] >= floor]
        ):
            largest = max(free, key=sizes.__getitem__)
            far = now > 64 * goal or not goal
            steps = self._steps(sizes, largest, free, far)
            better = next((step for step in steps if (self.cost(step) or now) < now), None)
            sizes = better or sizes
            stuck.update([] if better else [largest])
        return sizes

    def _steps(self, sizes: Sizes, largest: _Size, free: list[_Size], far: bool) -> Iterator[Sizes]:
        value = sizes[largest]
        if far and value > 128:
            yield {**sizes, **{size: _fraction(sizes[size], 64) for size in free}}
            yield {**sizes, largest: _fraction(value, 64)}
        yield {**sizes, largest: value // 2}
        if value % 4 and value > 8:
            yield {**sizes, largest: 1 << (value // 2).bit_length() - 1}
        for other in sorted(sizes, key=lambda size: -sizes[size]):
            if other != largest and sizes[other] >= 4:
                yield {**sizes, largest: value // 2, other: sizes[other] // 2}
        yield {size: new // 2 if new >= 4 else new for size, new in sizes.items()}

    def narrowed(self, sizes: Sizes) -> Sizes | None:
        """For a whole network: divide the widths written in its constructors, by one factor so that they agree."""
        tree, sites = parse(self.problem.source), defaultdict(list)
        constructors = [x for s in needed_by(tree, ["Model"]) for x in ast.walk(s) if isinstance(x, ast.FunctionDef)]
        for node, value in dict(_size_literals(x for x in constructors if x.name != "forward")).items():
            sites[value].append(node)
        self.widths = [_Size(value, tuple(nodes)) for value, nodes in sites.items() if value % 8 == 0]
        others = [width for width in self.widths if width.value <= 48 and not self._is_width(width)]
        self.captures_left = 12
        for factor in (8, 4, 2):
            narrow = {width: width.value // factor for width in self.widths if width not in others}
            tied = {size: new // factor for size, new in sizes.items() if new == size.value and new % 8 == 0}
            # A size that the input shares with the constructors, such as an image's side, may have to stay in both.
            untied = {width: new for width, new in narrow.items() if all(width.value != size.value for size in tied)}
            for changes in (narrow, tied | narrow, untied) if narrow else ():
                if changes and self.cost(step := {**sizes, **changes}):
                    return step
        return None

    def _is_width(self, width: _Size) -> bool:
        """A small number may instead count layers, or be a constant of the arithmetic."""
        try:
            models = [problem.unallocated().model for problem in (self.problem, self.resized({width: 2 * width.value}))]
        except InputError:
            return True
        before, after = ([tensor.shape for tensor in model.parameters()] for model in models)
        return len({len(list(model.modules())) for model in models}) == 1 and before != after

    def grown(self, sizes: Sizes) -> Sizes:
        """Take back some of a step that went much further than it had to."""
        while (now := self.cost(sizes) or SMALL_COST) < SMALL_COST // 16:
            larger = {size: min(size.value, 2 * new) for size, new in sizes.items()}
            if not now < (self.cost(larger) or 0) <= SMALL_COST:
                break
            sizes = larger
        return sizes

    def odd(self, sizes: Sizes) -> Sizes:
        """Powers of two hide mask faults, and equal sizes hide swapped ones."""
        for size in list(sizes):
            value = sizes[size]
            options = [value + 1, value + 3, value - 1] if value % 2 == 0 else [value, value + 2]
            options += [value + 2, value + 4, value + 8] if value % 8 == 0 else []
            others = {new for old, new in sizes.items() if old != size}
            steps = ({**sizes, size: new} for new in options if new not in others and new > 1)
            sizes = next((step for step in steps if self.cost(step)), sizes)
        return sizes

    def result_elements(self, sizes: Sizes) -> int:
        ops = captured(self.resized(sizes), like=self.problem).ops if self.cost(sizes) else []
        return sum(value.numel for op in ops[-1:] for value in op.results)

    def enlarged(self, small: Sizes, chosen: list[_Size], most_cost: int) -> Sizes:
        """The shortest of the chosen sizes grows, for as long as any can within that cost."""
        sizes, growing = small, dict.fromkeys(chosen, 1.0)  # by what share of itself
        while growing:
            size = min(growing, key=sizes.__getitem__)
            longer = min(size.value, sizes[size] + int(growing[size] * sizes[size] / small[size]) * small[size])
            if longer > sizes[size] and 0 < (self.cost({**sizes, size: longer}) or 0) <= most_cost:
                sizes = {**sizes, size: longer}
            elif growing[size] > 0.25:
                growing[size] /= 2
            else:
                del growing[size]
        return sizes

    def lengthened(self, least: Sizes, small: Sizes, size: _Size, most_cost: int = LONG_COST) -> Sizes | None:
        most = min(size.value, LONG_SIZES[0] if most_cost <= LONG_COST else LONGEST_SIZE)
        for long in (length for length in (size.value, LONGEST_SIZE, *LONG_SIZES) if small[size] < length <= most):
            for value in (long, long // least[size] * least[size]):
                sizes = {**least, size: value}
                if cost := self.cost(sizes):
                    if (self.cost(least) or 0) < cost <= most_cost:
                        return sizes
                    break
        return None


def _fraction(value: int, limit: int) -> int:
    while value > limit:
        value = value // 2 if value % 2 == 0 else limit
    return value


def _same_op(full: Capture, other: Capture) -> bool:
    if other != full or (other.failure is None) != (full.failure is None):
        return False
    if full.failure and [value.unit_dims for value in full.tensors] != [value.unit_dims for value in other.tensors]:
        return False
    weights = [
        zip(a.weights.values(), b.weights.values(), strict=True) for a, b in zip(full.graphs, other.graphs, strict=True)
    ]
    dims = [pair for pairs in weights for a, b in pairs for pair in zip(a.shape, b.shape, strict=True)]
    results = [value for op in other.ops for value in op.results]
    return (
        all(old == new for old, new in dims if old < SMALLEST_SIZE)
        and all(value.numel for value in results)
        and all(map(_keeps_groups, full.ops, other.ops))
    )


def _keeps_groups(full: Op, other: Op) -> bool:
    """Normalising one or two values gives a constant, whatever they are."""
    if full.name != "group_norm" or other.name != "group_norm":
        return True
    sizes = [
        prod(op.results[0].shape[1:]) // getattr(g := op.arguments["num_groups"], "value", g) for op in (full, other)
    ]
    return sizes[1] >= min(sizes[0], 4)


def _outside_model(tree: ast.Module) -> list[ast.stmt]:
    """The top-level assignments and the input generators."""
    in_model = needed_by(tree, ["Model"])
    needed = needed_by(tree, [*GENERATORS, "Model"])
    return [x for x in needed if isinstance(x, ast.Assign | ast.AnnAssign) or x not in in_model]


def _size_literals(statements: Iterable[ast.stmt]) -> Iterator[tuple[ast.expr, int]]:
    """The integers of 8 or more; `2**15` counts as one."""
    pending: list[ast.AST] = list(statements)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.expr) and _is_arithmetic(node):
            value = eval(compile(ast.Expression(node), "<size>", "eval"))
            if type(value) is int and value >= SMALLEST_SIZE:
                yield node, value
        elif not isinstance(node, ast.JoinedStr):
            pending.extend(ast.iter_child_nodes(node))


def _is_arithmetic(node: ast.AST) -> bool:
    parts = ast.Constant | ast.BinOp | ast.UnaryOp | ast.Add | ast.Sub | ast.Mult | ast.Pow | ast.LShift | ast.USub
    return all(isinstance(part, parts) for part in ast.walk(node))
