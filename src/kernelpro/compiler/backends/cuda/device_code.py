"""What a file of CUDA kernels carries besides them: the device functions and the launch code that it uses."""

from __future__ import annotations

import re
from importlib.resources import files

from kernelpro.compiler.backends.cuda.launch import CudaForward
from kernelpro.compiler.backends.cuda.ops import HEADERS
from kernelpro.compiler.wrapper.kernel_file import Language

_ANY_DEVICE = "first.is_cuda or triton.knobs.runtime.interpret"
_TRITONS_HOOK = "triton.knobs.runtime.launch_enter_hook"
_HOPPER = "first.is_cuda and torch.cuda.get_device_capability(first.device) == (9, 0)"


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text()


def gemm_source() -> str:
    """The Hopper GEMM, as C++."""
    return _read("gemm.cuh")


def launcher_source() -> str:
    """The Python with which a kernel file builds and launches its kernels."""
    return _read("launch.py.txt")


def _definitions(text: str, separator: str, name: str) -> dict[str, str]:
    return {re.findall(name, block)[0]: block.strip() for block in text.split(separator)}


_DEVICE = _definitions(_read("device.cuh"), "\n\n", r"(?:struct (?:alignas\(.*\) )?|#define |__ [\w<>, ]+ )(\w+)")
_HOST = _definitions(launcher_source(), "\n\n\n", r"def (\w+)")


def _needed(definitions: dict[str, str], text: str, use: str) -> list[str]:
    """Those that `text` uses, directly or through others, in their own order."""
    found: set[str] = set()
    while fresh := {name for name in definitions.keys() - found if re.search(rf"(?<![.\w]){name}{use}", text)}:
        found |= fresh
        text = "\n".join(definitions[name] for name in fresh)
    return [definition for name, definition in definitions.items() if name in found]


def _completed(text: str) -> str:
    kernels = "\n".join(re.findall(r'^extern "C".*?^}', text, re.MULTILINE | re.DOTALL))
    includes = "\n".join(f"#include <{header}>" for use, header in HEADERS.items() if use in kernels)
    device = "\n\n".join(filter(None, [includes, *_needed(_DEVICE, kernels, r"\b")]))
    code = [f'DEVICE_CODE = r"""\n{device}\n"""'] if kernels else []
    if "launch_gemm(" in text:
        code.append(f'GEMM_CODE = r"""\n{gemm_source()}"""')
    return "\n\n\n".join([text, *_needed(_HOST, text, r"\("), *code])


def _respelled(support: str, code: str) -> str:
    support = support.replace(_ANY_DEVICE, _HOPPER if "launch_gemm(" in code else "first.is_cuda")
    return support.replace("triton.knobs.runtime.interpret or ", "").replace(_TRITONS_HOOK, "None")


CUDA = Language("CUDA", CudaForward, (*_HOST, "arguments", "vec"), _completed, _respelled, launches_directly=False)
