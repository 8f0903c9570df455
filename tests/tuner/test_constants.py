"""The ways in which people write a launch's constants."""

import pytest

from kernelpro.tuner.constants import constants_in, with_values

KERNEL = """import triton
import triton.language as tl

@triton.jit
def scale(x, rows, cols, BM: tl.constexpr, BN: tl.constexpr):  # naïve
    r = tl.program_id(0) // tl.cdiv(cols, BN) * BM + tl.arange(0, BM)
    c = tl.program_id(0) % tl.cdiv(cols, BN) * BN + tl.arange(0, BN)
    tl.store(x + r[:, None] * cols + c, 1, (r[:, None] < rows) & (c < cols))

"""
LAUNCHES = [
    "scale[(triton.cdiv(m, <64>) * triton.cdiv(n, 64),)](x, m, n, <64>, 64)",
    "scale[((m + <63>) // <64> * ((n + 63) // 64),)](x, m, n, BN=64, BM=<64>)",
    "grid = lambda meta: (cdiv(m, meta['BM']) * cdiv(n, meta['BN']),)\nscale[grid](x, m, n, BM=<64>, BN=64)",
    "TALL, WIDE = <64>, 64\ndef run(x):\n    scale[(cdiv(m, TALL) * cdiv(n, WIDE),)](x, m, n, TALL, WIDE)",
    "def run(x, tall=<64>):\n    tiles = cdiv(m, tall) * cdiv(n, 64)\n    scale[tiles,](x, m, n, tall, 64)",
    "CONFIG = dict(BM=<64>, BN=64)\nscale[grid](x, m, n, **CONFIG)",
    "scale[grid]('é', *x.shape, min(<64>, triton.next_power_of_2(m)), 64)",
    "class M:\n    def __init__(self):\n        self.b = <64>\n    def f(self):\n        scale[g](x, m, n, self.b, 64)",
]


@pytest.mark.parametrize("launch", LAUNCHES)
def test_a_block_changes_wherever_it_is_written_and_nothing_else_does(launch):
    source = KERNEL + launch.replace("<", "").replace(">", "")
    by_name = {constant.name: constant for constant in constants_in(source)}
    assert with_values(source, {by_name["BM"]: 128}) == KERNEL + launch.replace("<64>", "128").replace("<63>", "127")


@pytest.mark.parametrize(
    ("given", "tuned"), [("", ", num_warps=8"), (", num_warps=pick(n)", ", num_warps=8"), (",\n", ", num_warps=8,\n")]
)
def test_warps_are_added_or_replaced(given, tuned):
    source = KERNEL + f"scale[grid](x, m, n, 64, 64{given})"
    assert with_values(source, {constants_in(source)[-1]: 8}) == KERNEL + f"scale[grid](x, m, n, 64, 64{tuned})"


def test_a_block_that_spans_a_row_is_left_alone():
    """A smaller one could be right at every size that is checked, and wrong for the user's next."""
    kernel = "@triton.jit\ndef total(x, n, BLOCK: tl.constexpr):\n    tl.sum(tl.load(x + tl.arange(0, BLOCK)))\n"
    assert [constant.name for constant in constants_in(f"{kernel}total[1,](x, n, 8192)")] == ["num_warps"]


@pytest.mark.parametrize(("configs", "names"), [(1, ["BM", "BN", "num_warps"]), (2, [])])
def test_tritons_own_tuner_keeps_its_choice(configs, names):
    listed = "triton.Config({'BM': 16, 'BN': 32}), " * configs
    source = KERNEL.replace("@triton.jit", f"@triton.autotune(configs=[{listed}], key=[])\n@triton.jit")
    assert [constant.name for constant in constants_in(source + "scale[grid](x, m, n)")] == names
