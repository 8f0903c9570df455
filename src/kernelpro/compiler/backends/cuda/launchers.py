"""Lend the CUDA launchers and the GEMM's header to a file that somebody else wrote."""

from __future__ import annotations

from importlib.resources import files

from kernelpro.compiler.backends.cuda.device_code import gemm_source, launcher_source
from kernelpro.compiler.wrapper.support_code import HEADING, needed
from kernelpro.problem.source import names_bound, names_used, parse

ENTRY_POINTS = {"launch_gemm", "launch_grouped_gemm", "built_for_hopper", "tensor_map", "torch_stream", "GEMM_CODE"}
MODULES = ("ctypes", "cupy", "functools", "hashlib", "math", "numpy", "os", "pathlib", "re", "torch", "types")
IMPORTS = {
    **{name: f"import {name}" for name in MODULES},
    "importlib": "import importlib.metadata",
    "find_nvidia_header_directory": "from cuda.pathfinder import find_nvidia_header_directory",
}


def example_source(grouped: bool = False) -> str:
    return files(__package__).joinpath("grouped_example.py.txt" if grouped else "example.py.txt").read_text()


def with_launchers(source: str) -> str:
    try:
        statements = parse(source).body
    except (SyntaxError, ValueError):  # the verifier says what is wrong with it
        return source
    own = set[str]().union(*map(names_bound, statements))
    if not (missing := set[str]().union(*map(names_used, statements)) - own) & ENTRY_POINTS:
        return source
    lendable = f'{launcher_source().strip()}\n\n\nDEVICE_CODE = ""\n\n\nGEMM_CODE = None'
    lent = {name: text for name, text in needed(missing, lendable).items() if name not in own}
    if "GEMM_CODE" in lent:
        lent["GEMM_CODE"] = f'GEMM_CODE = r"""\n{gemm_source()}"""'
    used = set[str]().union(*(names_used(statement) for text in lent.values() for statement in parse(text).body))
    imports = "\n".join(line for name, line in IMPORTS.items() if name in used - own)
    heading = "" if HEADING in source else f"{HEADING}\n"
    return f"{source.rstrip()}\n\n\n{heading}" + "\n\n\n".join([imports, *lent.values()]) + "\n"
