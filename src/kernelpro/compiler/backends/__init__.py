"""One `Backend` for each kernel language and kind of chip. No other part of the compiler asks which it has."""

from __future__ import annotations

from kernelpro.compiler.backends.ascend import AscendBackend
from kernelpro.compiler.backends.base import Backend
from kernelpro.compiler.backends.cuda import CudaBackend, CuteBackend
from kernelpro.compiler.backends.triton import TritonBackend
from kernelpro.hardware import Target
from kernelpro.records import InputError, Language

BACKENDS: dict[tuple[Language, str], type[Backend]] = {
    ("triton", "cuda"): TritonBackend,
    ("triton", "ascend"): AscendBackend,
    ("cuda", "cuda"): CudaBackend,
    ("cute", "cuda"): CuteBackend,
}
MOVES = tuple({move.name: move for backend in BACKENDS.values() for move in backend.moves}.values())


def backend_for(language: Language, target: Target) -> Backend:
    if (language, target.kind) not in BACKENDS:
        raise InputError(f"--backend {language} needs an NVIDIA target, and {target.name} is not one")
    return BACKENDS[language, target.kind](target)


def require_toolchain(language: Language) -> None:
    for backend in (backend for backend in BACKENDS.values() if backend.language == language):
        backend.require_toolchain()
