"""Compile CUDA C++ as CuPy would on the target, and read what the binary says of each kernel."""

from __future__ import annotations

import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

from kernelpro.intercept.cupy_launches import Source
from kernelpro.intercept.errors import CudaBuildError, NeedsGpu
from kernelpro.profilers.readers import sass
from kernelpro.ptx.syntax import SOURCE_NAME
from kernelpro.records import InputError, how_to_install

_PARAMETER = re.compile(r"Ordinal\s*:\s*(0x\w+)\s+Offset\s*:\s*0x\w+\s+Size\s*:\s*(0x\w+)")


@dataclass(frozen=True)
class Compiled:
    code: sass.Code
    parameter_bytes: tuple[int, ...]
    listing: str  # of its whole module, as is the next
    ptx: str  # empty unless NVRTC built it here


def require_cupy() -> None:
    if not find_spec("cupy"):
        raise InputError(f"CUDA kernels need CuPy and NVRTC: {how_to_install('cuda')}")


@lru_cache(maxsize=64)
def compiled(source: Source, arch: int) -> dict[str, Compiled]:
    """By the names that CuPy would find them by."""
    image = source.image
    ptx, lowered = "", dict[str, str]()
    if not image.startswith(b"\x7fELF"):
        is_nvrtc = source.backend == "nvrtc"
        image, ptx, lowered = _by_nvrtc(source, f"sm_{arch}") if is_nvrtc else (_by_nvcc(source, arch), "", {})
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(image)
        listing = sass.run_tool("cuobjdump", "--dump-resource-usage", "--dump-sass", file.name)
        sections = sass.run_tool("cuobjdump", "--dump-elf", file.name).stdout
    if listing.returncode:
        raise NeedsGpu(f"the kernel compiles, but cuobjdump cannot read it: {listing.stderr.strip()[-200:]}")
    codes = sass.read_text(listing.stdout, "the compiled kernel")
    found = {code.name: Compiled(code, _parameters(sections, code.name), listing.stdout, ptx) for code in codes}
    return found | {expression: found[name] for expression, name in lowered.items() if name in found}


@lru_cache(maxsize=64)
def ptx_of(source: Source, arch: int) -> tuple[str, dict[str, str]]:
    """With line numbers, and the names in it of the source's name expressions."""
    if source.image.startswith(b"\x7fELF") or (source.image and b".entry" not in source.image):
        raise NeedsGpu("its kernels are in a binary, which can be read here but not run")
    if source.image:
        return source.image.decode(errors="replace"), {}
    if source.backend == "nvrtc":
        return _by_nvrtc(source, f"compute_{arch}", "-lineinfo")[1:]
    return _by_nvcc(source, arch, "ptx", "-lineinfo").decode(errors="replace"), {}


def _parameters(sections: str, kernel: str) -> tuple[int, ...]:
    section = sections.partition(f"\n.nv.info.{kernel}\n")[2].partition("\n.")[0]
    return tuple(size for _, size in sorted((int(a, 16), int(b, 16)) for a, b in _PARAMETER.findall(section)))


def _options(source: Source) -> tuple[str, ...]:
    """As CuPy passes them. Its own function for this is private, and from 14.3 on leaves out the headers."""
    import cupy
    from cuda.pathfinder import find_nvidia_header_directory

    bundled = Path(cupy.__file__).parent / "_core" / "include"
    cccl = [bundled / "cupy" / "_cccl" / name for name in ("cub", "thrust", "libcudacxx")]
    folders = [*cccl, bundled, *filter(None, [find_nvidia_header_directory("cudart")])]
    standard = [] if any(re.match("--?std=", option) for option in source.options) else ["--std=c++17"]
    return (*source.options, *standard, *(f"-I{folder}" for folder in folders), "-ftz=true")


def _by_nvrtc(source: Source, arch: str, *options: str) -> tuple[bytes, str, dict[str, str]]:
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(source.code, SOURCE_NAME, (), ())
    try:
        for expression in source.name_expressions:
            nvrtc.addNameExpression(program, expression)
        nvrtc.compileProgram(
            program, (*_options(source), f"-arch={arch}", *options, "--device-as-default-execution-space")
        )
        is_binary = arch.startswith("sm_")
        cubin = nvrtc.getCUBIN(program) + b"\0" if is_binary else b""  # CuPy cuts off the last byte, which is a zero
        ptx = nvrtc.getPTX(program).decode()
        return cubin, ptx, {x: nvrtc.getLoweredName(program, x) for x in source.name_expressions}
    except nvrtc.NVRTCError:
        raise CudaBuildError(_errors(nvrtc.getProgramLog(program))) from None
    finally:
        nvrtc.destroyProgram(program)


def _by_nvcc(source: Source, arch: int, kind: str = "cubin", *options: str) -> bytes:
    """Also assembles a file of PTX."""
    if not (nvcc := shutil.which("nvcc")):
        raise NeedsGpu("this kernel is built by nvcc, which is not on the PATH")
    with tempfile.TemporaryDirectory() as folder:
        name = "kernels.ptx" if source.image else SOURCE_NAME
        Path(folder, name).write_bytes(source.image or source.code.encode())
        chip = f"{arch}a" if f".target sm_{arch}a".encode() in source.image else arch
        command = [nvcc, f"-gencode=arch=compute_{chip},code=sm_{chip}", f"--{kind}", *options, *_options(source), name]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise CudaBuildError(_errors(done.stdout + done.stderr))
        return Path(folder, f"kernels.{kind}").read_bytes()


def _errors(log: str) -> str:
    """From the first error on: warnings can fill a log."""
    first = re.search(r"^.*\berror\b", log, re.MULTILINE)
    return log[first.start() if first else 0 :][:800].strip()
