"""Where Triton-Ascend wants other words than upstream Triton. The result runs under both."""

from __future__ import annotations

import re

IMPORT_LIBDEVICE = """try:
    from triton.language.extra.ascend import libdevice
except ImportError:
    from triton.language.extra import libdevice"""
SPELLINGS = {
    r"libdevice\.(exp|div_rn|sqrt_rn)\(": r"tl.\1(",
    r"libdevice\.rint\(": "libdevice.nearbyint(",
    r"tl\.reduce\(\s*\((\w+), (\w+)\),\s*1,\s*(first_\w+),\s*keep_dims=True,?\s*\)": r"row_\3(\1, \2)",
    r"first\.is_cuda or (triton\.knobs\.runtime\.interpret)": r'not first.is_cpu or (hasattr(triton, "knobs") and \1)',
}
# The vendor's compiler refuses a reduction of two tiles by a function of our own.
HELPERS = {
    f"row_first_{name}": f'''@triton.jit
def row_first_{name}(values, places):
    """Each row's {name} value and the first place that holds it. As in PyTorch, a NaN wins."""
    best = tl.reduce(values, 1, {combine})[:, None]
    return best, tl.min(tl.where((values == best) | (values != values), places, 2**31 - 1), 1)[:, None]'''
    for name, combine in (("largest", "maximum"), ("smallest", "minimum"))
}


def respelled(source: str) -> str:
    for hopper, ascend in SPELLINGS.items():
        source = re.sub(hopper, ascend, source)
    return source
