"""The installed software that a confined worker may read."""

from __future__ import annotations

import os
import re
import shutil
import sys
from pathlib import Path

import torch

from kernelpro.sandbox.process.spawn import python_path

PATH_VARIABLES = re.compile(r"(LD_)?LIBRARY_PATH|CPATH|CUDA_HOME|CUDA_PATH|CUTLASS_PATH|TRITON_\w+_PATH")
# Of a compiler's prefix. Not all of it: ~/.local has the user's data in share/.
PREFIX_FOLDERS = ("bin", "lib", "lib64", "libexec", "include", "targets", "nvvm", "*-linux-*")


def installed_software() -> list[Path]:
    packages = [Path(entry) for entry in python_path() if any(Path(entry).glob("*.dist-info"))]
    values = [value for name, value in os.environ.items() if PATH_VARIABLES.fullmatch(name)]
    named = [Path(entry) for value in values for entry in value.split(os.pathsep) if entry.startswith("/")]
    compilers = [os.environ.get("CC", "cc"), os.environ.get("CXX", "c++"), "gcc", "clang", "nvcc"]
    roots = [
        Path(sys.prefix),
        Path(sys.base_prefix),
        Path(__file__).parents[2],
        Path(torch.__file__).parent,
        *packages,
        *named,
        *(part for name in compilers if (found := shutil.which(name)) for part in _installation(Path(found))),
    ]
    return [root for root in dict.fromkeys(roots) if not Path.home().is_relative_to(root)]


def _installation(program: Path) -> list[Path]:
    prefixes = {path.parents[1] for path in (program.absolute(), program.resolve()) if path.parent.name == "bin"}
    return [program.resolve(), *(folder for x in prefixes for name in PREFIX_FOLDERS for folder in x.glob(name))]
