"""A kernel's source as a Python function that means what Triton's compiler takes it to mean."""

from __future__ import annotations

import ast
import builtins
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import cache, partial, reduce
from itertools import repeat
from traceback import walk_stack
from types import FunctionType
from typing import Any, TypeVar

import triton.language as tl
from triton.language import core
from triton.language.extra import libdevice as libdevice_stubs
from triton.language.extra.cuda import libdevice
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from kernelpro.intercept.patching import patch
from kernelpro.sandbox.interpreter import blocks
from kernelpro.sandbox.interpreter.builder import BUILDER, SEMANTIC, NotInterpretable, scalar_of
from kernelpro.sandbox.interpreter.replay import replaying

Index = TypeVar("Index")
RUNTIME = "_kernelpro"  # the name under which a rewritten kernel sees this module


class _Rewrite(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = _runtime_call("callee", node.func)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        node.value = _runtime_call("unpacked" if isinstance(node.targets[0], ast.Tuple) else "assigned", node.value)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        self.generic_visit(node)
        if node.value and "constexpr" not in ast.unparse(node.annotation):
            node.value = _runtime_call("assigned", node.value)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        no_arguments = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
        operands = [ast.Lambda(no_arguments, value) for value in node.values]
        return _runtime_call("logical", ast.Constant(isinstance(node.op, ast.And)), *operands)

    def visit_If(self, node: ast.If | ast.IfExp | ast.While) -> ast.AST:
        self.generic_visit(node)
        arms = (node.body, node.orelse) if isinstance(node, ast.If) else ([], [])
        lines = [(arm[0].lineno, arm[-1].end_lineno) if arm else () for arm in arms]
        node.test = _runtime_call("truth", node.test, *(ast.parse(repr(span), mode="eval").body for span in lines))
        return node

    visit_IfExp = visit_If

    def visit_While(self, node: ast.While) -> ast.AST:
        """As a `for` over its steps, which counts them."""
        self.visit_If(node)
        ending = ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], [])
        return ast.copy_location(
            ast.For(ast.Name(f"{RUNTIME}_step", ast.Store()), _runtime_call("steps"), [ending, *node.body], []), node
        )

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _runtime_call("negated", node.operand) if isinstance(node.op, ast.Not) else node


def _runtime_call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name(RUNTIME, ast.Load()), name, ast.Load()), list(arguments), [])


def as_python(kernel: Any) -> Callable[..., Any]:
    if "_as_python" not in vars(kernel):
        kernel._as_python = _rewritten(kernel if isinstance(kernel, JITFunction) else JITFunction(kernel.fn))
    return kernel._as_python


def _rewritten(kernel: JITFunction) -> Callable[..., Any]:
    decorator_lines = next(number for number, text in enumerate(kernel.raw_src) if text.lstrip().startswith("def "))
    filename, line = kernel.fn.__code__.co_filename, kernel.starting_line_number + decorator_lines
    definition = ast.increment_lineno(kernel.parse(), line - 1).body[0]
    definition.returns, definition.args.defaults = None, []
    for argument in ast.walk(definition.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    closure = inspect.getclosurevars(kernel.fn).nonlocals
    tree: Any = ast.parse(f"def make({', '.join([RUNTIME, *closure])}): return {definition.name}")
    tree.body[0].body.insert(0, _Rewrite().visit(definition))
    scope: dict[str, Any] = {}
    exec(compile(ast.fix_missing_locations(tree), filename, "exec"), kernel.fn.__globals__, scope)
    function = scope["make"](sys.modules[__name__], **closure)
    function.__defaults__ = kernel.fn.__defaults__
    return function


def assigned(value: Any) -> Any:
    """A number becomes a tensor when it is assigned, unless it is annotated as a constexpr."""
    if isinstance(value, core.constexpr):
        value = value.value
    return SEMANTIC.to_tensor(value) if isinstance(value, int | float) else value


def unpacked(values: Any) -> list[Any]:
    return [assigned(value) for value in values]


def logical(is_and: bool, *operands: Callable[[], Any]) -> Any:
    """`and` and `or` stop early on constants, and work element by element on tensors."""
    tensors = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            tensors.append(value)
        elif bool(value) != is_and:
            return value
    return reduce(SEMANTIC.logical_and if is_and else SEMANTIC.logical_or, tensors) if tensors else value


def truth(value: Any, if_true: Any, if_false: Any) -> bool:
    """The last two are the first and last lines of each arm."""
    value = core._unwrap_if_constexpr(value)
    if not isinstance(value, tl.tensor):
        return bool(value)
    if value.handle.data[(0,) * BUILDER.leading_axes].size != 1:
        raise blocks.BranchOnBlock("the condition of an `if` or a `while` must be a scalar; use tl.where on a block")
    holds = bool(scalar_of(value.handle))
    for lines, is_run in ((if_true, holds), (if_false, not holds)):
        if lines and not BUILDER.branches.get(lines):
            BUILDER.branches[lines] = is_run
    return holds


def steps() -> Iterator[None]:
    """One for each test of a `while` loop."""
    yield from _counted(repeat(None), _line_in_kernel())


def _counted(indices: Iterable[Index], line: int) -> Iterator[Index]:
    """A step whose accesses are all masked off has checked nothing, and does not count."""
    taken, most = 0, BUILDER.loop_steps
    most.setdefault(line, 0)
    for index in indices:
        real, masked = BUILDER.real_accesses, BUILDER.masked_accesses
        yield index
        taken += BUILDER.real_accesses > real or BUILDER.masked_accesses == masked
        most[line] = max(most[line], taken)


def negated(value: Any) -> Any:
    return SEMANTIC.not_(value) if isinstance(value, tl.tensor) else not value


def callee(function: Any) -> Any:
    if isinstance(function, core.constexpr):
        function = function.value
    if isinstance(function, JITFunction | InterpretedFunction):
        return as_python(function)
    return _builtin(function) if isinstance(function, FunctionType | type) else REPLACED.get(id(function), function)


@cache
def _builtin(function: Any) -> Any:
    if id(function) in REPLACED:
        return REPLACED[id(function)]
    if function.__module__ == libdevice_stubs.__name__:
        function = getattr(libdevice, function.__name__)
    return replaying(function) if core.is_builtin(function) else function


def _static_range(arg1: Any, arg2: Any = None, step: Any = None, **hints: Any) -> range:
    start, end = (0, arg1) if arg2 is None else (arg1, arg2)
    return range(start, end, 1 if step is None else step)


def _range(arg1: Any, arg2: Any = None, step: Any = None, **hints: Any) -> Iterator[tl.tensor]:
    bounds = [SEMANTIC.to_tensor(bound).dtype for bound in (arg1, arg2, step) if bound is not None]
    dtype = reduce(SEMANTIC.integer_promote_impl, bounds, tl.int32)
    indices = _counted(_static_range(arg1, arg2, step), _line_in_kernel())
    return (SEMANTIC.scalar_constant(index, dtype) for index in indices)


def _line_in_kernel() -> int:
    """Within a helper, that of the call, as in the compiled kernel."""
    return [line for frame, line in walk_stack(sys._getframe()) if RUNTIME in frame.f_code.co_freevars][-1]


def _extreme(of_constants: Callable[..., Any], of_tensors: Callable[..., Any], *values: Any) -> Any:
    if any(isinstance(value, tl.tensor) for value in values):
        return reduce(partial(of_tensors, _semantic=SEMANTIC), values)
    return of_constants(*values)


def _static_assert(condition: Any, msg: str = "") -> None:
    if not condition:
        raise AssertionError(f"static_assert failed: {msg}")


def _hint(input: Any, values: Any) -> Any:
    return input


def _reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **compiler: Any) -> Any:
    return blocks.reduce(input, core._unwrap_if_constexpr(axis), callee(combine_fn), bool(keep_dims))


def _scan(input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **compiler: Any) -> Any:
    return blocks.scan(input, core._unwrap_if_constexpr(axis), callee(combine_fn), bool(reverse))


def _unsupported(name: str, *args: Any, **kwargs: Any) -> None:
    raise NotInterpretable(f"the interpreter has no tl.{name}")


REPLACED: dict[int, Any] = {
    id(builtins.range): _range,
    id(tl.range): _range,
    id(tl.static_range): _static_range,
    id(builtins.min): partial(_extreme, min, tl.minimum),
    id(builtins.max): partial(_extreme, max, tl.maximum),
    id(tl.static_assert): _static_assert,
    id(tl.reduce): _reduce,
    id(tl.associative_scan): _scan,
    **{id(hint): _hint for hint in (tl.multiple_of, tl.max_contiguous, tl.max_constancy)},
    **{id(getattr(tl, name)): partial(_unsupported, name) for name in ("map_elementwise", "dot_scaled")},
}


@cache
def _replacements() -> list[tuple[Any, str, Any]]:
    """Operators and methods, which the rewritten source reaches without a call that `callee` could replace."""
    methods = {
        (owner, name): callee(member)
        for owner in (tl.tensor, core.tensor_descriptor_base)
        for name, member in vars(owner).items()
        if core.is_builtin(member) or isinstance(member, JITFunction)
    }
    return [
        *((owner, name, method) for (owner, name), method in methods.items()),
        *((dtype, "to_ir", lambda self, builder: self) for dtype in (tl.dtype, tl.block_type, tl.pointer_type)),
        (tl.tensor, "__init__", blocks.fast_constructor(tl.tensor.__init__)),
        (
            tl.tensor,
            "__index__",
            lambda self: int(scalar_of(self.handle) if BUILDER.leading_axes else self.handle.data.item()),
        ),
        (tl.tensor, "__str__", lambda self: str(self.handle.data)),
        (tl.tensor, "T", property(lambda self: callee(tl.permute)(self, (1, 0)))),
        (InterpretedFunction, "__call__", lambda self, *args, **kwargs: as_python(self)(*args, **kwargs)),
        (core, "reduce", _reduce),
        (core, "associative_scan", _scan),
        (tl.tensor, "reduce", _reduce),
        (tl.tensor, "associative_scan", _scan),
    ]


def interpreted_language() -> ExitStack:
    undo = ExitStack()
    for owner, name, value in _replacements():
        patch(undo, owner, name, value)
    return undo
