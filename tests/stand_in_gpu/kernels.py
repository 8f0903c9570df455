"""Triton's kernels. They are compiled and launched as on a card, and interpreted from what reaches the driver."""

import ctypes
import re
import struct
import traceback

from stand_in_gpu import card, graphs

ILLEGAL_ADDRESS, ASSERTION, LAUNCH_FAILURE = 700, 710, 719
SCALARS = {"i1": "?", "u1": "?", "i8": "b", "i16": "h", "i32": "i", "i64": "q", "u8": "B", "u16": "H", "u32": "I"}
SCALARS |= {"u64": "Q", "fp16": "e", "fp32": "f", "fp64": "d"}
TENSORS = {"i1": "bool", "u1": "bool", "bf16": "bfloat16", "fp8e4nv": "float8_e4m3fn", "fp8e5": "float8_e5m2"}
KINDS = {"i": "int", "u": "uint", "fp": "float"}

loaded = {}  # the source of each kernel, by its function's handle


def install(compiler):
    load = compiler.CompiledKernel._init_handles

    def load_and_note(kernel):
        load(kernel)
        loaded[kernel.function] = kernel.src

    compiler.CompiledKernel._init_handles = load_and_note
    ctypes.c_void_p.in_dll(card.DRIVER, "stand_in_listener").value = ctypes.cast(_launched, ctypes.c_void_p).value


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_uint] * 3, ctypes.POINTER(ctypes.c_void_p))
def _launched(function, x, y, z, parameters):
    if function not in loaded:  # Inductor loads its kernels by itself. They compute nothing here.
        graphs.issue(card.charge_library_time)
        return
    source = loaded[function]
    values = _Parameters(source, parameters).values()
    graphs.issue(lambda: _interpret(source.fn, (x, y, z), values))


def _interpret(kernel, grid, values):
    """As on a card, a kernel's failure shows at the next synchronisation."""
    import torch
    from torch.utils._python_dispatch import _disable_current_modes

    from kernelpro.sandbox import interpreter

    try:
        with _disable_current_modes(), torch._C.DisableTorchFunction(), interpreter.install():
            arguments = [_resolved(value) for value in values]
            interpreter._launch(kernel, grid, arguments, {}, interpreter._tensors_in(arguments))
    except BaseException as error:
        traceback.print_exc()
        failure = ASSERTION if "assert" in f"{type(error).__name__} {error}".lower() else LAUNCH_FAILURE
        card.sticky_error.value = ILLEGAL_ADDRESS if isinstance(error, interpreter.IllegalAccess) else failure


def _resolved(value):
    if type(value) is tuple:
        return tuple(map(_resolved, value))
    return value.on_host() if isinstance(value, _Pointer | _Descriptor) else value


class _Pointer:
    def __init__(self, address, kind):
        self.address, self.kind = address, kind

    def on_host(self):
        """The rest of its allocation, all of which a kernel on a card could reach."""
        import torch

        name = TENSORS.get(self.kind) or re.sub(r"^\D+", lambda kind: KINDS[kind[0]], self.kind)
        if (allocation := card.allocation_around(self.address)) is None:
            return torch.empty(0, dtype=getattr(torch, name), device="cpu")
        base, size = allocation
        memory = torch.frombuffer((ctypes.c_byte * size).from_address(base), dtype=torch.uint8)
        return memory[self.address - base :].view(getattr(torch, name))


class _Descriptor:
    def __init__(self, pointer, shape, strides, block):
        self.pointer, self.layout = pointer, (shape, strides, block)

    def on_host(self):
        from triton.tools.tensor_descriptor import TensorDescriptor

        return TensorDescriptor(self.pointer.on_host(), *self.layout)


class _Parameters:
    """Reads a launch's parameters by the signature that the kernel was compiled for."""

    def __init__(self, source, parameters):
        self.source, self.parameters, self.count = source, parameters, 0

    def values(self):
        names, signature = self.source.fn.arg_names, self.source.signature
        return [self._value(signature.get(name, "constexpr"), (place,)) for place, name in enumerate(names)]

    def _value(self, kind, path):
        if isinstance(kind, tuple):
            return tuple(self._value(item, (*path, place)) for place, item in enumerate(kind))
        if kind == "constexpr":
            return self.source.constants[path]
        if kind.startswith("*"):
            return _Pointer(self._next("u64"), kind.lstrip("*k"))
        if descriptor := re.match(r"tensordesc<(\w+)\[(.*?)]", kind):
            block = list(map(int, descriptor[2].split(",")))
            pointer = _Pointer(self._next("u64"), descriptor[1])
            return _Descriptor(pointer, [self._next("i32") for _ in block], [self._next("i64") for _ in block], block)
        return self._next(kind)

    def _next(self, kind):
        self.count += 1
        data = ctypes.string_at(self.parameters[self.count - 1], struct.calcsize(SCALARS[kind]))
        return struct.unpack(SCALARS[kind], data)[0]
