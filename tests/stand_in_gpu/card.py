"""The stand-in libraries. Once they are loaded, whatever asks for NVIDIA's by name gets these."""

import ctypes
from pathlib import Path

FOLDER = Path(__file__).parent
LIBRARY_MS = 1000.0

DRIVER = ctypes.CDLL(str(FOLDER / "libcuda.so.1"))
RUNTIME = ctypes.CDLL(str(FOLDER / "libcudart.so.13"), ctypes.RTLD_GLOBAL)
NVML = ctypes.CDLL(str(FOLDER / "libnvidia-ml.so.1"))
sticky_error = ctypes.c_int.in_dll(DRIVER, "stand_in_sticky_error")


def charge_library_time():
    """PyTorch's kernels cost a second on the events' clock, so that an interpreted kernel can be the faster."""
    DRIVER.stand_in_advance_clock(ctypes.c_double(LIBRARY_MS))


def allocation_around(address):
    """Its first address and its size, or None."""
    base, size = ctypes.c_uint64(), ctypes.c_size_t()
    error = DRIVER.cuMemGetAddressRange_v2(ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(address))
    return None if error else (base.value, size.value)
