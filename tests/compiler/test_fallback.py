"""A call that the kernels do not cover runs the user's own function, from a kernel file that has been moved."""

import importlib.util
import sys

import pytest
import torch

from kernelpro.compiler.wrapper.support_code import with_support, without_support

ARGPARSE = "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('--scale', default=0.25)\n"
CASES = {
    "a method call": ("CONFIG = {'t': 1.0}\nCONFIG.update(t=0.25)", "x * CONFIG['t']", {}),
    "an alias": ("CONFIG = {'t': 1.0}\nsame = CONFIG\nsame['t'] = 0.25", "x * CONFIG['t']", {}),
    "a function that sets a global": ("T = 1.0\ndef tune(t):\n    global T\n    T = t\ntune(0.25)", "x * T", {}),
    "a result that is not used": ("STACK = [0.25, 1.0]\nunused = STACK.pop()", "x * STACK[-1]", {}),
    "a loop variable": ("T = 1.0\nfor T in (0.5, 0.25):\n    pass", "x * T", {}),
    "a decorator": (
        "ACTS = {'a': abs}\ndef register(f):\n    ACTS['a'] = f\n@register\ndef quarter(x):\n    return x / 4",
        "ACTS['a'](x)",
        {},
    ),
    "a subclass": (
        "class Base:\n    t = 1.0\n    def __init_subclass__(cls):\n        Base.t = 0.25\nclass Other(Base): pass",
        "x * Base.t",
        {},
    ),
    "parse_args": (f"{ARGPARSE}args = parser.parse_args()", "x * args.scale", {}),
    "parse_known_args": (f"{ARGPARSE}args, _ = parser.parse_known_args()", "x * args.scale", {}),
    "names that the kernel file has too": (
        "def cdiv(x): return x / 2\nre = 0.5\nguard = run_kernels = SETTINGS = launch_op = 1.0",
        "cdiv(x) * re * guard * SETTINGS * run_kernels",
        {},
    ),
    "one name in two files": (
        "from near_a import halve\nT = 0.5",
        "halve(x) * T",
        {"near_a.py": "import tomllib as unused\nT = 2\ndef halve(x):\n    return x / T"},
    ),
    "a setting of another file": (
        "import near_b\nnear_b.T = 2\nnear_b.CONFIG.update(t=0.5)",
        "near_b.scale(x)",
        {"near_b.py": "T, CONFIG = 1, {'t': 1.0}\ndef scale(x):\n    return x / T * CONFIG['t']"},
    ),
    "a package with a plug-in": (
        "import near_plugin\nfrom near_c import acts",
        "acts.TABLE['a'](x)",
        {
            "near_c/__init__.py": "",
            "near_c/acts.py": "from .more import same\nTABLE = {'a': same}",
            "near_c/more.py": "def same(x): return x",
            "near_plugin.py": "from near_c.acts import TABLE\nTABLE['a'] = lambda x: x / 4",
        },
    ),
    "an import in a function": (
        "def scale(x):\n    from .near_d import T\n    return x * T",
        "scale(x)",
        {"near_d.py": "T = 0.25"},
    ),
    "a data file": (
        "from pathlib import Path\nT = float(Path(__file__).with_name('t.txt').read_text())",
        "x * T",
        {"t.txt": "0.25"},
    ),
}
OP = """{top}

class Model(nn.Module):
    def forward(self, x):
        return ({forward}).tanh()

def get_inputs():
    return [torch.randn(8, 32)]

demo = Model()
print(demo(*get_inputs()))
"""


@pytest.mark.parametrize(("top", "forward", "files"), CASES.values(), ids=CASES)
def test_the_fallback_is_the_users_function(compile_text, tmp_path, monkeypatch, top, forward, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    compiled = compile_text(OP.format(top=top, forward=forward))
    source = compiled.source()
    assert "demo" not in source and "unused\n" not in source
    for name in (name for name in files if name.endswith(".py")):
        (tmp_path / name).unlink()
    for name in [name for name in sys.modules if name.startswith("near_")]:
        monkeypatch.delitem(sys.modules, name)
    (path := tmp_path / "elsewhere" / "kernel.py").parent.mkdir()
    path.write_text(source)
    monkeypatch.setattr(sys, "argv", arguments := ["train.py", "--scale=9", "--other"])
    spec = importlib.util.spec_from_file_location(f"{tmp_path.name}_kernel", path)
    spec.loader.exec_module(kernel := sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec)))
    x, new = torch.randn(8, 32), kernel.ModelNew()
    with pytest.warns(UserWarning, match="do not cover"):
        torch.testing.assert_close(new(x), (x / 4).tanh())
    torch.testing.assert_close(compiled.run(new, x), (x / 4).tanh())
    assert sys.argv is arguments


def test_the_support_code_is_left_out_for_a_language_model_and_put_back(compile_op):
    source = compile_op("x.tanh()", "R(9, 16)").source()
    shown = without_support(source)
    assert len(shown) < len(source) / 5 and "class ModelNew" in shown
    assert with_support(shown, source) == with_support(source, source) == source
    assert with_support(shown.rpartition("# The rest")[0], source) == source
    own = "import torch\n\n\ndef cdiv(a, b):\n    return -(-a // b)\n\n\nModelNew = cdiv(3, 2)\n"
    assert with_support(own, source) == own


@pytest.mark.parametrize(
    "view", ["y[:1].expand_as(z)", "y.flatten().view_as(z)", "y.T.reshape_as(z)", "y.type_as(z)", "y.to(z)"]
)
def test_pytorch_gets_a_view_that_is_shaped_like_a_tensor_which_is_never_stored(compile_op, view):
    op = compile_op(f"z = x.sin(); torch.linalg.pinv({view}).T + z", "R(9, 12), R(9, 12)")
    op.check()
    op.check(inputs=[torch.randn(10, 14), torch.randn(10, 14)])
