"""Emitted CUDA files, run on CPU tensors by tests/fixtures/cuda/emulation.h. This proves their logic, and no more."""

import ctypes
import re
import runpy
import shutil
import subprocess
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import pytest

from kernelpro.compiler.candidates import Compiler
from kernelpro.hardware import load_target
from kernelpro.intercept.cupy_launches import listening, raw_kernel
from kernelpro.intercept.fake_gpu import fake_gpu
from kernelpro.problem import load_problem
from kernelpro.profilers.estimate.cuda_cost import as_passed
from kernelpro.records import Terms

HEADER = Path(__file__).parents[1] / "fixtures" / "cuda" / "emulation.h"
FLAGS = ["-std=c++20", "-fPIC", "-w", "-fsanitize=alignment", "-fwrapv", "-fno-gnu-unique"]


def imported(source):
    module = ModuleType("kernel")
    exec(compile(source, "kernel.py", "exec"), vars(module))
    return module


class Emulator:
    def __init__(self, folder):
        self.folder, self.launches = folder, []
        self.header = Path(shutil.copy(HEADER, folder))
        subprocess.run(["g++", *FLAGS, "-x", "c++-header", self.header], check=True)
        self.built = cache(self._build)

    def _build(self, code, name):
        library = self.folder / f"{self.built.cache_info().currsize}.so"
        entry = f"return emulation::launch(specialised::{name}, blocks, width, height, arguments);"
        code = re.sub(r"#include <cuda_\w+\.h>", "", code)
        code += f'extern "C" int run(int blocks, int width, int height, void** arguments) {{ {entry} }}'
        command = ["g++", *FLAGS, "-shared", "-include", self.header, "-x", "c++", "-", "-o", library]
        done = subprocess.run(command, input=code, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[:3000]
        return ctypes.CDLL(library).run

    def _run(self, launch, onward):
        values = [as_passed(argument) for argument in launch.arguments]
        pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        width, height = (*launch.block, 1)[:2]
        outcome = self.built(launch.source.code, launch.name)(launch.grid[0], width, height, pointers)
        if outcome == 2:
            raise RuntimeError(f"device-side assertion in {launch.name}")
        assert not outcome, f"some threads of {launch.name} wait for others that never come"
        self.launches.append(launch)

    @contextmanager
    def running(self, source):
        """The file as a module, whose launches on CPU tensors are emulated."""
        self.launches = []
        with fake_gpu(load_target("h100")), listening(self._run):
            module = imported(source)
            module.check_tensors = lambda *tensors, **options: None
            module.built_for_hopper = lambda code, **constants: raw_kernel(
                module.DEVICE_CODE + module.specialised(code, constants), module.name_of(code)
            )
            yield module


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    pytest.importorskip("cupy")
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    return Emulator(tmp_path_factory.mktemp("emulated"))


@pytest.fixture(scope="session")
def load():
    return imported


@pytest.fixture
def coder_for(tmp_path):
    """The problem and the built-in coder for one of tests/fixtures/cuda/forms.py, by name or spelled out."""
    pytest.importorskip("cupy")
    forms = runpy.run_path(str(HEADER.with_name("forms.py")))

    def make(form, backend="cuda", target=None):
        if backend == "cute" and not find_spec("cutlass_library"):
            pytest.skip("needs nvidia-cutlass")
        known = forms["FORMS"] | forms["PRODUCTS"]
        (tmp_path / "op.py").write_text(forms["op_file"](*(known[form] if isinstance(form, str) else form)))
        problem = load_problem(tmp_path / "op.py")
        return problem, Compiler(problem, (problem,), target or load_target("h100"), Terms(), backend)

    return make
