"""What launch code needs of CuPy and of the driver on a machine that has no GPU."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch

from kernelpro.hardware import Target
from kernelpro.intercept.cupy_launches import CudaLaunch, listening, once_imported
from kernelpro.intercept.errors import CudaBuildError, NeedsGpu

ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4)  # by CUtensorMapDataType
SWIZZLE_BYTES = (1 << 20, 32, 64, 128)  # by CUtensorMapSwizzle: the most that a box's row may have


class _Handle:
    """A stream or a device."""

    id = 0

    def __init__(self, ptr: Any = 0, *args: Any, **kwargs: Any) -> None:
        self.ptr = ptr

    @classmethod
    def from_external(cls, stream: Any) -> _Handle:
        return cls(stream.cuda_stream)

    def __enter__(self) -> _Handle:
        return self

    def __exit__(self, *exception: object) -> None:
        """There is nothing to restore."""

    def use(self) -> None:
        """Nor anything to switch or wait for."""

    synchronize = use


def _as_array(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(tensor, torch.Tensor):
        raise NeedsGpu("CuPy's own arrays need a GPU")
    pointer = SimpleNamespace(ptr=tensor.data_ptr())
    return SimpleNamespace(data=pointer, shape=tuple(tensor.shape), size=tensor.numel(), ndim=tensor.ndim)


def _encode_tensor_map(
    out: int, kind: int, rank: int, address: int, sizes: Any, strides: Any, box: Any, *rest: Any
) -> int:
    """Holds its arguments to the driver's documented rules. The map it writes is the address, sizes and strides."""
    row_bytes, steps = box[0] * ELEMENT_BYTES[kind], strides[: rank - 1]
    rules = {
        "the map's own address must be a multiple of 64": out % 64 == 0,
        "the tensor's address must be a multiple of 16": address % 16 == 0,
        "each size must be from 1 to 2^32": all(0 < size <= 2**32 for size in sizes[:rank]),
        "each stride must be a multiple of 16 bytes, below 2^40": all(x % 16 == 0 and x < 2**40 for x in steps),
        "each side of the box must be from 1 to 256": all(0 < side <= 256 for side in box[:rank]),
        "a row of the box must be a multiple of 16 bytes": row_bytes % 16 == 0,
        "a row of the box must fit the swizzle's span": row_bytes <= SWIZZLE_BYTES[rest[2]],
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise CudaBuildError(f"cuTensorMapEncodeTiled would refuse this tensor map: {broken[0]}")
    (ctypes.c_uint64 * (2 * rank)).from_address(out)[:] = [address, *sizes[:rank], *steps]
    return 0


class _Library(ctypes.CDLL):
    """Any library as usual, but for the driver."""

    def __init__(self, name: Any, *args: Any, **kwargs: Any) -> None:
        is_driver = str(name).startswith("libcuda.so")
        super().__init__(None if is_driver else name, *args, **kwargs)
        if is_driver:
            integer, words, halves = ctypes.c_int, ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_uint32)
            kinds = (ctypes.c_void_p, integer, integer, ctypes.c_void_p, words, words, halves, halves, *[integer] * 4)

            def encode(*values: Any) -> int:
                pairs: list[tuple[Any, Any]] = list(zip(values, kinds, strict=True))
                plain = [getattr(x, "value", x) if kind is integer else ctypes.cast(x, kind) for x, kind in pairs]
                addresses: list[Any] = [x.value if isinstance(x, ctypes.c_void_p) else x for x in plain]
                return _encode_tensor_map(*addresses)

            self.cuTensorMapEncodeTiled = encode


def refusing_builds() -> ExitStack:
    """For a process that can run only PTX, and so need not spend seconds on a binary of CuTe. A dry run builds it."""

    def patches(cupy: Any) -> list[tuple[Any, str, Any]]:
        by_nvrtc = cupy.cuda.nvrtc.compileProgram

        def compile_program(program: int, options: Any) -> None:
            if not any("=compute_" in option for option in options):
                raise NeedsGpu("it builds a binary of its own, which can be compiled here but not run")
            by_nvrtc(program, options)

        return [(cupy.cuda.nvrtc, "compileProgram", compile_program)]

    undo = ExitStack()
    undo.enter_context(once_imported(patches))
    return undo


@contextmanager
def fake_cupy(target: Target) -> Iterator[None]:
    """A launch that no listener keeps to itself raises `NeedsGpu`."""

    def refuse(launch: CudaLaunch, onward: Callable[[], None]) -> None:
        raise NeedsGpu(f"the CUDA kernel {launch.name} can be compiled here, but not run")

    def patches(cupy: Any) -> list[tuple[Any, str, Any]]:
        attributes = {"MultiProcessorCount": target.cores, "MaxSharedMemoryPerBlockOptin": target.shared_bytes}
        device = type("Device", (_Handle,), {"attributes": attributes, "compute_capability": str(target.arch)})
        stream = type("Stream", (_Handle,), {"null": _Handle()})
        return [
            *((cupy.cuda, name, stream) for name in ("Stream", "ExternalStream", "get_current_stream")),
            *((cupy, name, _as_array) for name in ("asarray", "from_dlpack")),
            (cupy.cuda, "Device", device),
            (ctypes, "CDLL", _Library),
        ]

    with once_imported(patches), listening(refuse, last=True):
        yield
