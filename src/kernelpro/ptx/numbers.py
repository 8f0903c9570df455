"""PTX's types. Floats are worked on in a wider type, and are rounded once when they are stored as bits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Format:
    bits: int
    mantissa: int  # bits, without the leading one
    least_exponent: int  # of a normal number
    largest: float


FORMATS = {
    "e4m3": Format(8, 3, -6, 448.0),
    "e5m2": Format(8, 2, -14, 57344.0),
    "f16": Format(16, 10, -14, 65504.0),
    "bf16": Format(16, 7, -126, (2 - 2**-7) * 2.0**127),
    "tf32": Format(32, 10, -126, (2 - 2**-10) * 2.0**127),
    "f32": Format(32, 23, -126, (2 - 2**-23) * 2.0**127),
    "f64": Format(64, 52, -1022, float(np.finfo(np.float64).max)),
}
BITS = {
    "pred": 1,
    **{f"{kind}{bits}": bits for kind in "bus" for bits in (8, 16, 32, 64)},
    **{name: form.bits for name, form in FORMATS.items()},
    **{f"{name}x2": 2 * form.bits for name, form in FORMATS.items() if form.bits <= 16},
}
ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}
_E4M3 = np.array([(i % 8 + 8 * (i > 7)) * 2.0 ** (max(i // 8, 1) - 10) for i in range(127)] + [np.nan])


def is_float(name: str) -> bool:
    return name.removesuffix("x2") in FORMATS


def unsigned(bits: int) -> np.dtype[Any]:
    return np.dtype(bool if bits == 1 else f"u{bits // 8}")


DTYPES = {name: np.dtype(f"i{bits // 8}") if name[0] == "s" else unsigned(bits) for name, bits in BITS.items()}


def decode(bits: Array, name: str, flush: bool = False) -> Array:
    """A packed pair gets a first axis, with the low half first."""
    if name.endswith("x2"):
        half = BITS[name] // 2
        return decode(np.stack([bits, bits >> half]).astype(unsigned(half)), name[:-2], flush)
    if name == "f64":
        return bits.view(np.float64).astype(np.longdouble)
    if name == "e4m3":
        return np.where(bits > 127, -1, 1) * _E4M3[bits & 127]
    stored = np.dtype(np.float16 if name in ("f16", "e5m2") else np.float32)
    if (shift := 8 * stored.itemsize - BITS[name]) > 0:
        bits = bits.astype(unsigned(8 * stored.itemsize)) << shift
    return (_flushed(bits.view(stored)) if flush else bits.view(stored)).astype(np.float64)


def encode(values: Array, name: str, rounding: str = "rn", flush: bool = False) -> Array:
    if name.endswith("x2"):
        low, high = encode(values, name[:-2], rounding, flush).astype(DTYPES[name])
        return low | high << BITS[name] // 2
    if rounding != "rn" or name not in ("f16", "f32", "f64"):
        values = rounded(values, FORMATS[name], rounding)
    if name == "f64":
        return values.astype(np.float64).view(np.uint64)
    if name == "e4m3":
        bits = np.searchsorted(_E4M3, np.abs(values)).clip(max=127) | np.signbit(values) << 7
    else:
        stored = values.astype(np.float16 if name in ("f16", "e5m2") else np.float32)
        width = 8 * stored.itemsize
        bits = (_flushed(stored) if flush else stored).view(unsigned(width)) >> width - BITS[name]
    return np.where(np.isnan(values), 2 ** (BITS[name] - 1) - 1, bits).astype(DTYPES[name], copy=False)


def rounded(values: Array, form: Format, rounding: str = "rn") -> Array:
    step = np.maximum(np.frexp(values)[1] - 1, form.least_exponent) - form.mantissa
    result = np.ldexp(ROUNDINGS[rounding](np.ldexp(values, -step)), step)
    stays_finite = {"rz": True, "rm": values > 0, "rp": values < 0}.get(rounding, False) & np.isfinite(values)
    beyond = np.copysign(np.where(stays_finite, form.largest, np.inf), values)
    return np.where(np.abs(result) > form.largest, beyond, result)


def _flushed(values: Array) -> Array:
    return values * (np.abs(values) >= np.finfo(values.dtype).tiny)
