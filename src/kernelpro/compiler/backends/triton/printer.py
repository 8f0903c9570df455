"""Print the loop IR's statements as the body of a Triton kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import ClassVar

import torch

from kernelpro.compiler.backends.printer import Printer, Term
from kernelpro.compiler.backends.triton.ops import COMBINERS, FUNCTIONS, INTEGER_REDUCTIONS, REDUCTIONS, TYPES
from kernelpro.compiler.ir.expr import Apply, Constant, Expr, Scalar, Tensor
from kernelpro.compiler.ir.index import Atom
from kernelpro.compiler.ir.scaling import BLOCK_SCALED
from kernelpro.compiler.ir.traversal import find
from kernelpro.compiler.loops.divisors import Divisor
from kernelpro.compiler.loops.epilogue import ColumnHalf
from kernelpro.compiler.loops.ir import (
    NUM_PROGRAMS,
    TRUE,
    Address,
    Assert,
    Barrier,
    Builtin,
    Descriptor,
    DescriptorLoad,
    Full,
    Lanes,
    ScanDown,
    TileDot,
    TileLoad,
    TileReduce,
    TileScan,
    TileStore,
    integer,
)
from kernelpro.compiler.loops.matmul import PromotedDot
from kernelpro.compiler.loops.repeats import Places, Repeat
from kernelpro.compiler.loops.shifted_loads import Shifted
from kernelpro.compiler.loops.statements import Assign, For, If, Let, Statement
from kernelpro.compiler.loops.tma import DescriptorStore
from kernelpro.compiler.wrapper import text as python
from kernelpro.compiler.wrapper.text import COMPARE, OPERATORS, PREFIXES, UNARY, Names, call_lines, indented

SHAPES = {0: "[:, None]", 1: "[None, :]", None: ""}  # of lanes along each dimension
CallText = tuple[str, list[str]]  # a function and its arguments


def _scales_a_product(statement: Statement) -> bool:
    dots = find(TileDot, statement.value) if isinstance(statement, Let | Assign) else []
    return any(dot.precision == BLOCK_SCALED for dot in dots)


class TritonPrinter(Printer):
    ADD, MUL, ATOM = python.ADD, python.MUL, python.ATOM
    functions: ClassVar[Mapping[str, str]] = FUNCTIONS

    def __init__(self, names: Names, name_of: Callable[[Tensor | Atom | Scalar], str]) -> None:
        super().__init__(names, name_of)
        self.descriptors: dict[Descriptor, str] = {}
        self.builtins: set[Builtin] = set()
        self.is_scan = False
        self.divisors: dict[Divisor, str] = {}
        self.stages = 0  # of the kernel's pipeline
        self._constants = Names()  # apart from the others, since a launcher passes them by name

    def lines(self, statements: Sequence[Statement], depth: int = 1) -> list[str]:
        return [line for statement in statements for line in self._statement(statement, depth)]

    def _statement(self, statement: Statement, depth: int) -> list[str]:
        match statement:
            case Let(local, DescriptorLoad() as load):
                name, tiles = self.text(local), self._descriptor(load.descriptor)
                origin, shape = (", ".join(map(self.text, x)) for x in (load.origin, load.shape))
                by_tma = self._wrapped(f"{name} = ", (f"{tiles}.load", [f"[{origin}]"]), depth + 1)
                if shape:
                    by_tma.append(f"{name} = {name}.reshape({shape})")
                by_tma[-1] += ".T" * load.transposed
                by_pointer = self._wrapped(f"{name} = ", self._load(load), depth + 1)
                return [f"if {tiles} is None:", *indented(by_pointer), "else:", *indented(by_tma)]
            case Let(local, value, "constexpr"):
                return [f"{self.text(local)}: tl.constexpr = {self.text(value)}"]
            case Assign(local, Apply(name="add", arguments=(first, second))) if first is local:
                return [f"{self.text(local)} += {self.text(second)}"]
            case Let(local, value) | Assign(local, value):
                call = self._call(value)
                text = "" if call else self.text(value)
                return (
                    self._wrapped(f"{self.text(local)} = ", call, depth) if call else [f"{self.text(local)} = {text}"]
                )
            case For(counter, start, stop, step, unroll, comment, body, is_pipelined):
                limits = (
                    (start, stop, step) if step is not integer(1) else (stop,) if start is integer(0) else (start, stop)
                )
                steps = f"{'tl.static_range' if unroll is True else 'range'}({', '.join(map(self.text, limits))})"
                if not is_pipelined:
                    steps = f"tl.{steps[:-1]}, num_stages=1)"
                elif self.is_scan or any(
                    map(_scales_a_product, body)
                ):  # by itself Triton loads only the operands ahead
                    steps = f"tl.{steps[:-1]}, num_stages={self.stages})"
                with nullcontext() if unroll is True else self.names.scope():  # an unrolled loop's variables outlive it
                    header = [f"# {comment}"] * bool(comment) + [f"for {self.text(counter)} in {steps}:"]
                    return [*header, *indented(self.lines(body, depth + 1))]
            case If(condition, body):
                return [f"if {self.text(condition)}:", *indented(self.lines(body, depth + 1))]
            case Barrier(reason=reason):
                return [f"tl.debug_barrier()  # {reason}"]
            case Assert(condition=condition, mask=mask, message=message):
                unless = (
                    "" if mask is TRUE else f" | ({self.operand(mask, COMPARE + 1)} == 0)"
                )  # it may be a Python bool
                return self._wrapped("", ("tl.device_assert", [self.text(condition) + unless, f'"{message}"']), depth)
        assert isinstance(statement, TileStore)
        arguments = [self.text(statement.address), self._typed(statement.value), *self._masked(statement.mask)]
        call = ("tl.atomic_add", [*arguments, 'sem="relaxed"']) if statement.adds else ("tl.store", arguments)
        if not isinstance(statement, DescriptorStore):
            return self._wrapped("", call, depth)
        tiles, origin = self._descriptor(statement.descriptor), ", ".join(map(self.text, statement.origin))
        tile = f"{self.operand(statement.value, self.ATOM)}.to({tiles}.dtype)"
        copy = self._wrapped("", (f"{tiles}.store", [f"[{origin}]", tile]), depth + 1)
        return [f"if {tiles} is None:", *indented(self._wrapped("", call, depth + 1)), "else:", *indented(copy)]

    def _wrapped(self, target: str, call: CallText, depth: int) -> list[str]:
        return call_lines(f"{target}{call[0]}(", call[1], indent=4 * depth)

    def _descriptor(self, descriptor: Descriptor) -> str:
        name = self.names.of(descriptor, f"{self.name_of(descriptor.tensor)}_desc")
        return self.descriptors.setdefault(descriptor, name)

    def _masked(self, mask: Expr) -> list[str]:
        return [] if mask is TRUE else [f"mask={self.text(mask)}"]

    def _typed(self, expr: Expr) -> str:
        """Text that has the expression's type even with no other operand to take it from."""
        if isinstance(expr, Constant) and expr.text != "-0.0":
            return f"tl.full([], {self.text(expr)}, {TYPES[expr.dtype]})"
        return self.text(expr)

    def _load(self, load: TileLoad) -> CallText:
        other = [f"other={self.text(load.other)}"] if load.other and load.mask is not TRUE else []
        return "tl.load", [self.text(load.address), *self._masked(load.mask), *other]

    def _call(self, expr: Expr) -> CallText | None:
        """For an expression that is one call, and so can be broken over several lines."""
        if isinstance(expr, TileLoad):
            return self._load(expr)
        if isinstance(expr, Repeat):
            self.called.add(function := ("repeat_rows", "repeat_cols")[expr.dim])
            return function, [self.text(expr.value), self.text(expr.times)]
        if isinstance(expr, Shifted):
            self.called |= {function := "shifted" if expr.stride == 1 else "every_other", "split_vectors"}
            return function, list(map(self.text, expr.operands()))
        if isinstance(expr, ColumnHalf):
            self.called.add("column_half")
            return "column_half", [self.text(expr.value), self.text(expr.half)]
        if isinstance(expr, PromotedDot):
            *operands, every = map(self.text, expr.operands())
            return "tl.dot", [*operands, f"max_num_imprecise_acc={every}"]
        if isinstance(expr, TileDot):
            precision = [f'input_precision="{expr.precision}"'] * (expr.left.dtype == torch.float32)
            return "tl.dot", [*map(self.text, expr.operands()), *precision]
        if not isinstance(expr, Apply) or expr.name not in self.functions:
            return None
        function = self.functions[expr.name]
        if expr.name in ("maximum", "minimum") and not expr.dtype.is_floating_point:
            function = f"tl.{expr.name}"
        self.called.add(function)
        return function, [self.text(x) if self._is_bare(expr) else self._typed(x) for x in expr.arguments]

    def _is_bare(self, expr: Apply) -> bool:
        """Whether its constants can be Python numbers, which take their type from the other operands."""
        values = expr.arguments[expr.name == "where" :]
        if all(isinstance(x, Constant) for x in values):
            is_plain = all(isinstance(x, Constant) and x.text in ("0.0", "1.0", "-inf") for x in values)
            return expr.name == "where" and expr.dtype == torch.float32 and is_plain
        if expr.dtype == torch.bool and values[0].dtype == torch.float64:  # a comparison takes a literal as float32
            return False
        return expr.name in OPERATORS or values[0].dtype in (torch.float32, torch.int32, torch.int64)

    def spelled(self, expr: Expr) -> Term:
        if call := self._call(expr):
            return f"{call[0]}({', '.join(call[1])})", self.ATOM
        match expr:
            case Constant(text="-0.0"):  # Triton makes every literal zero positive
                return f"tl.zeros([], {TYPES[expr.dtype]}) * -1.0", self.MUL
            case Constant(text="inf" | "-inf" | "nan"):
                return f'float("{expr.text}")', self.ATOM
            case Constant(text=text):
                return text, UNARY if text.startswith("-") else self.ATOM
            case Divisor(name=name):
                return self.divisors.setdefault(expr, self._constants.of(expr, name)), self.ATOM
            case Builtin(name=name):
                self.builtins.add(expr)
                return "tl.num_programs(0)" if expr is NUM_PROGRAMS else name, self.ATOM
            case Lanes(start=start, size=size, dim=dim):
                lanes = f"tl.arange(0, {self.text(size)}){SHAPES[dim]}"
                return (f"{self.operand(start, self.ADD)} + {lanes}", self.ADD) if start else (lanes, self.ATOM)
            case Places(size=size, length=length, dim=dim, memory=memory):
                self.called.add("places_in_word")
                arguments = f"{self.pointer(memory)}, {self.text(size)}, {self.text(length)}"
                return f"places_in_word({arguments}){SHAPES[dim]}", self.ATOM
            case Full(shape=shape, value=value):
                sizes, dtype = f"[{', '.join(map(self.text, shape))}]", TYPES[value.dtype]
                is_zero = isinstance(value, Constant) and value.text in ("0", "0.0")
                return (
                    f"tl.zeros({sizes}, {dtype})" if is_zero else f"tl.full({sizes}, {self.text(value)}, {dtype})",
                    self.ATOM,
                )
            case Address(terms=terms):
                return self.pointer(expr.tensor) + self.offsets(expr), self.ADD if terms else self.ATOM
            case TileScan(kind=kind, value=value):
                return f"tl.cum{kind}({self.text(value)}, {int(not isinstance(expr, ScanDown))})", self.ATOM
            case TileReduce():
                return self._reduction(expr), self.ATOM
        assert isinstance(expr, Apply)
        return self._applied(expr)

    def _reduction(self, reduce: TileReduce) -> str:
        arguments = [self.text(reduce.value), *([] if reduce.dim is None else [str(reduce.dim)])]
        direct = REDUCTIONS | (INTEGER_REDUCTIONS if reduce.dtype in (torch.int32, torch.int64) else {})
        if reduce.kind not in direct:
            self.called.add(COMBINERS[reduce.kind])
            arguments.append(COMBINERS[reduce.kind])
        kept = "" if reduce.dim is None else SHAPES[1 - reduce.dim]
        return f"{direct.get(reduce.kind, 'tl.reduce')}({', '.join(arguments)}){kept}"

    def _applied(self, expr: Apply) -> Term:
        name, (first, *others) = expr.name, expr.arguments
        if name in ("cast", "to_int32", "to_int64"):
            dtype = TYPES[torch.int64 if name == "to_int64" else expr.dtype]
            is_tensor = isinstance(first, TileLoad) or (
                not isinstance(first, Constant | Scalar) and first.dtype.is_floating_point
            )
            text = (
                f"{self.operand(first, self.ATOM)}.to({dtype})"
                if is_tensor
                else f"tl.cast({self.text(first)}, {dtype})"
            )
            return text, self.ATOM  # an integer may be a Python number when the kernel is compiled
        if name == "unsqueeze":
            return f"{self.operand(first, self.ATOM)}[:, :, None]", self.ATOM
        if name == "choose":
            return f"{self.text(others[0])} if {self.text(first)} else {self.text(others[1])}", COMPARE - 1

        def operand(argument: Expr, strength: int) -> str:
            is_plain = self._is_bare(expr) or not isinstance(argument, Constant) or argument.text == "-0.0"
            return self.operand(argument, strength) if is_plain else self._typed(argument)

        if name in PREFIXES:
            return PREFIXES[name] + operand(first, self.ATOM), UNARY
        symbol, strength = OPERATORS[name]
        return (
            f"{operand(first, strength + (strength == COMPARE))} {symbol} {operand(others[0], strength + 1)}",
            strength,
        )
