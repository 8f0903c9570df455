"""Hold the compiler to PyTorch's own OpInfo samples. `test_opinfo.py` runs a slice, and `benchmarks/opinfo.py` all.

A sample becomes an op file that calls the op and copies its results, so that views and library calls get a kernel too.
That is run in the interpreter and compared with eager PyTorch: on the sample's values, and then on extreme ones.
"""

import math
import sys
import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, reduce
from types import ModuleType
from unittest.mock import patch

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelpro.compiler import build, lower
from kernelpro.compiler.backends.triton import TritonBackend
from kernelpro.compiler.build import Builder
from kernelpro.compiler.ir.plan import Plan, Structure
from kernelpro.compiler.wrapper.support_code import HEADING
from kernelpro.hardware import load_target
from kernelpro.intercept.fake_gpu import fake_gpu
from kernelpro.intercept.triton_launches import compiling_only
from kernelpro.problem import load_problem
from kernelpro.problem.shrink import forget
from kernelpro.records import InputError, Terms
from kernelpro.sandbox import interpreter

DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool)
TARGET = load_target("h100")
FLOATS = (0.0, -0.0, math.inf, -math.inf, math.nan, 1.0, -1.0, 0.5, -2.5, 88.0, -104.0, 3.0)
FAR = (1e-30, -1e-30, 1e30, -1e30)  # for pointwise ops: in a sum, what they cancel depends on the order
EXTREMES = {
    torch.int64: (0, 1, -1, 2, -7, 63, 64, 2**31, -(2**31) - 1, 2**32 + 1, 2**53 + 1, 2**63 - 1, -(2**63) + 1),
    torch.uint8: (0, 1, 2, 7, 8, 127, 128, 254, 255),
    torch.bool: (False, True),
}
# Their results are random, or are memory that was never written.
UNDEFINED = ("empty", "rand", "dropout", "bernoulli", "multinomial", "normal", "uniform", "cauchy", "exponential")
UNDEFINED += ("geometric", "rrelu", "fractional_max_pool", "lowrank", "resize_", "resize_as_", "unpool", "jiterator")
# These cast a float to an integer, which C++ leaves undefined if it does not fit.
INTEGER_CASTS = ("byte", "char", "short", "int", "long", "masked.logsumexp")
# PyTorch's own algorithms disagree on infinities and NaNs: Welford's mean, a weight times padding, a masked score.
FINITE_ONLY = ("var_mean", "std_mean", "_softmax_backward_data", "conv_transpose", "attention")
# Its devices disagree on the sign of a zero from these, and on which of equal values an index points to.
ANY_ZERO = ("max", "min", "clamp", "relu", "hardtanh", "softshrink")
ANY_TIE = ("topk", "kthvalue", "adaptive_max_pool")


@dataclass(frozen=True)
class Outcome:
    kind: str  # generated, pytorch, wrong, crash; or skipped, if it is random or no valid call with literals
    detail: str = ""


def pairs():
    """Each op with each type that it supports."""
    defined = [op for op in op_db if not any(word in op.name for word in UNDEFINED) and _function(op)]
    return [(op, dtype) for op in defined for dtype in DTYPES if op.supports_dtype(dtype, "cpu")]


def name_of(op, dtype):
    return f"{op.full_name}-{str(dtype).removeprefix('torch.')}"


def samples(op, dtype):
    with _quietly():
        torch.manual_seed(0)
        return list(op.sample_inputs_func(op, "cpu", dtype, False))


@contextmanager
def _quietly():
    """`torch.manual_seed` records a stack trace for each kind of device, which was a third of the time."""
    with torch.no_grad(), warnings.catch_warnings(), patch("torch.manual_seed", torch.default_generator.manual_seed):
        warnings.simplefilter("ignore")
        yield


def _function(op):
    for owner in ("torch", "torch.Tensor", "torch.ops.aten"):
        found = reduce(lambda x, name: getattr(x, name, None), f"{owner}.{op.name}".split(".")[1:], torch)
        if callable(found) and not isinstance(found, type):
            return f"{owner}.{op.name}"
    return {"T": "torch.Tensor.T.__get__", "mT": "torch.Tensor.mT.__get__"}.get(op.name)


def _is_among(op, words):
    return any(word in op.name for word in words)


def _is_pointwise(op):
    return "Ufunc" in type(op).__name__


def _extremes(op, dtype):
    if not dtype.is_floating_point:
        return EXTREMES[dtype]
    return [x for x in FLOATS + FAR * _is_pointwise(op) if math.isfinite(x) or not _is_among(op, FINITE_ONLY)]


def _literal(value, tensors):
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_conj() or value.is_neg():
            raise TypeError
        tensors.append(value.detach())
        return f"x{len(tensors) - 1}"
    if isinstance(value, list | tuple):
        items = "".join(f"{_literal(item, tensors)}, " for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f"float('{value}')"
    if isinstance(value, torch.device):
        return "'cpu'"
    if value is None or type(value) in (bool, int, str, complex, slice, type(...), torch.dtype, torch.memory_format):
        return repr(value)
    raise TypeError


def op_file(op, sample):
    """The call as text, the whole file, and the tensors that it takes."""
    tensors = []
    arguments = [_literal(x, tensors) for x in (sample.input, *sample.args)]
    arguments += [f"{name}={_literal(x, tensors)}" for name, x in sample.kwargs.items()]
    call, names = f"{_function(op)}({', '.join(arguments)})", [f"x{number}" for number in range(len(tensors))]
    inputs = [f"torch.empty_strided({tuple(x.shape)}, {x.stride()}, dtype={x.dtype})" for x in tensors]
    text = (
        f"import torch\n\n\nclass Model(torch.nn.Module):\n    def forward({', '.join(['self', *names])}):\n"
        f"        result = {call}\n"
        "        return [x.clone() for x in (result if isinstance(result, (tuple, list)) else [result])]\n\n\n"
        f"def get_inputs():\n    return [{', '.join(inputs)}]\n"
    )
    return f"{call} of {[tuple(x.shape) for x in tensors]}", text, tensors


def _copied(tensor, values=None):
    """With its strides, even if they overlap."""
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    flat = tensor.as_strided((length if tensor.numel() else 0,), (1,)).clone()
    if values is not None:
        drawn = torch.tensor(values, dtype=tensor.dtype)[torch.randint(len(values), flat.shape)]
        flat = torch.where(torch.rand(flat.shape) < min(0.7, 64 / max(1, len(flat))), drawn, flat)
    return flat.as_strided(tensor.shape, tensor.stride())


def _eager(model, tensors, dtype=None):
    try:
        return model(*(_copied(x).to(dtype) if x.is_floating_point() else _copied(x) for x in tensors))
    except Exception:
        return None


def _differences(op, got, wanted, wider):
    """An element is right if it is close to eager's, or to eager's in a wider type."""
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return f"{got.dtype} {tuple(got.shape)} for {wanted.dtype} {tuple(wanted.shape)}"
    is_right = torch.zeros(got.shape, dtype=torch.bool)
    for reference in (wanted, *(x.to(got.dtype) for x in wider if x.shape == got.shape)):
        if not got.is_floating_point() and not got.is_complex():
            is_right |= got == reference
            continue
        ours, theirs = (x.to(torch.complex128 if x.is_complex() else torch.float64) for x in (got, reference))
        tolerance = max(2e-5, 2 * torch.finfo(got.dtype).eps)
        finite = theirs.abs().nan_to_num(0, 0, 0)
        scale = 0.1 if _is_pointwise(op) else max([1.0, *finite[finite < 1e4].flatten().sort().values[-1:].tolist()])
        close = torch.isclose(ours, theirs, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
        if _is_pointwise(op) and not got.is_complex() and not _is_among(op, ANY_ZERO):
            close &= (ours != 0) | (theirs != 0) | (ours.signbit() == theirs.signbit())
        is_right |= close
    if is_right.all():
        return None
    place = tuple((~is_right).nonzero()[0].tolist())
    return f"{got[place].item()!r} for {wanted[place].item()!r} at {place}"


def _compare(op, reference, new, tensors):
    """What is wrong, if anything. Values that eager refuses are not an input."""
    if (wanted := _eager(reference, tensors)) is None:
        return None
    with interpreter.install(), interpreter.interpreting(exact_matmuls=True):
        got = new(*tree_map_only(torch.Tensor, _copied, tensors))
    for number, (ours, theirs) in enumerate(zip(tree_leaves(got), wanted, strict=True)):
        if (
            number
            and _is_among(op, ANY_TIE)
            and len(tensors[0].unique()) - tensors[0].isnan().sum() < tensors[0].numel()
        ):
            continue
        if _differences(op, ours, theirs, []):
            widened = [_eager(reference, tensors, dtype) for dtype in (torch.float32, torch.float64)]
            if found := _differences(op, ours, theirs, [x[number] for x in widened if x]):
                return found
    return None


def check(op, dtype, sample, folder, compiles=False):
    """With `compiles`, the op is captured at other sizes too, and Triton's own front end must take the kernels."""
    try:
        call, text, tensors = op_file(op, sample)
    except TypeError:
        return Outcome("skipped")
    path = folder / "op.py"
    path.write_text(text)
    with _quietly():
        problem = load_problem(path)
        reference, state = problem.model(), torch.get_rng_state()
        if not tensors or _eager(reference, tensors) is None or not torch.equal(state, torch.get_rng_state()):
            return Outcome("skipped")
        warnings.filterwarnings("error", "The kernels do not cover")
        try:
            return _checked(op, dtype, problem, reference, tensors, compiles, call)
        except InputError as error:
            return Outcome("crash", f"{call}: refused: {error}")
        except (Exception, interpreter.IllegalAccess, interpreter.NotInterpretable) as error:
            if str(error).startswith("The kernels do not cover"):
                return Outcome("pytorch")
            return Outcome("crash", f"{call}: {type(error).__name__}: {str(error)[-300:]}")
        finally:
            sys.modules.pop(problem.module().__name__, None)
            forget(path)


@cache
def _compiled_once(support):
    return compile(support, "support", "exec")


def _casts_floats(op, dtype):
    return dtype.is_floating_point if hasattr(torch.Tensor, op.name) else not dtype.is_floating_point


def _raise_again(*args, **kwargs):
    """Users get a PyTorch call where a rule fails. Here that counts as a crash."""
    if not isinstance(sys.exception(), lower.Unsupported):
        raise


def _checked(op, dtype, problem, reference, tensors, compiles, call):
    builder = Builder(problem, (problem,), TritonBackend(TARGET), Terms())
    other_sizes = nullcontext() if compiles else patch.object(build, "unproven", lambda *args: {})
    with patch.object(lower.LOG, "debug", _raise_again), other_sizes:
        built = builder.build(Plan())
    if not built:
        return Outcome("pytorch")
    path = problem.path.with_name(f"kernel_{abs(hash(built.source))}.py")
    own, _, support = built.source.partition(HEADING)
    path.write_text(own)
    module = sys.modules[path.stem] = ModuleType(path.stem)
    try:
        module.__file__ = str(path)
        exec(compile(own, str(path), "exec"), vars(module))
        exec(_compiled_once(support), vars(module))
        is_generated = not builder.library_calls(Structure())
        trials = [tensors]
        if is_generated and not (op.name in INTEGER_CASTS and _casts_floats(op, dtype)):
            torch.manual_seed(0)
            for changed in (tensors, tensors, tensors[:1]):  # the last leaves any indices valid
                extreme = [_copied(x, _extremes(op, dtype) if x.dtype == dtype else None) for x in changed]
                trials.append(extreme + tensors[len(changed) :])
        for number, given in enumerate(trials):
            if found := _compare(op, reference, module.ModelNew(), given):
                shown = [x.flatten().tolist() for x in given] if sum(x.numel() for x in given) <= 12 else ""
                return Outcome("wrong", f"{call}{', extreme' * bool(number)}: {found} {shown}")
        if compiles and is_generated:
            with (
                interpreter.install(),
                fake_gpu(TARGET),
                compiling_only(TARGET, False, lambda launch: None, lambda launch: 0),
            ):
                module.ModelNew()(*map(_copied, tensors))
        return Outcome("generated" if is_generated else "pytorch")
    finally:
        del sys.modules[path.stem]
        path.unlink()
