import re
import runpy
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import pytest

from kernelpro.compiler.backends.cuda.device_code import gemm_source
from kernelpro.compiler.candidates import Compiler
from kernelpro.hardware import load_target
from kernelpro.intercept.cupy_launches import listening, raw_kernel
from kernelpro.intercept.fake_gpu import fake_gpu
from kernelpro.problem import load_problem
from kernelpro.records import Terms
from kernelpro.sandbox.interpreter import interpreting_cuda

FIXTURES = Path(__file__).parents[1] / "fixtures" / "cuda"


def plain_gemm():
    sizes = re.search(r"struct GemmSizes.*?(?=// One operand's ring)", gemm_source(), re.DOTALL)[0]
    return re.sub("// SIZES.*", lambda found: sizes, (FIXTURES / "plain_gemm.cuh").read_text())


def imported(source):
    module = ModuleType("kernel")
    exec(compile(source, "kernel.py", "exec"), vars(module))
    return module


@pytest.fixture
def interpreted():
    """Gives a file as a module, whose launches on CPU tensors are interpreted and are listed in its `launches`."""
    pytest.importorskip("cupy")

    @contextmanager
    def running(source):
        def note(launch, onward):
            onward()
            module.launches.append(launch)

        target = load_target("h100")
        with fake_gpu(target), interpreting_cuda(target), listening(note):
            module = imported(source)
            module.launches, module.check_tensors = [], lambda *tensors, **options: None
            module.built_for_hopper = lambda code, **constants: raw_kernel(
                module.DEVICE_CODE + plain_gemm() + module.specialised(code, constants),
                module.name_of(code),
            )
            yield module

    return running


@pytest.fixture(scope="session")
def load():
    return imported


@pytest.fixture
def coder_for(tmp_path):
    """The problem and the built-in coder for one of tests/fixtures/cuda/forms.py, by name or spelled out."""
    pytest.importorskip("cupy")
    forms = runpy.run_path(str(FIXTURES / "forms.py"))

    def make(form, backend="cuda", target=None):
        if backend == "cute" and not find_spec("cutlass_library"):
            pytest.skip("needs nvidia-cutlass")
        known = forms["FORMS"] | forms["PRODUCTS"]
        (tmp_path / "op.py").write_text(forms["op_file"](*(known[form] if isinstance(form, str) else form)))
        problem = load_problem(tmp_path / "op.py")
        return problem, Compiler(problem, (problem,), target or load_target("h100"), Terms(), backend)

    return make
