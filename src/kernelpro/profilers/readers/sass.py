"""Machine code and its resource usage: from a cubin, or from what cuobjdump, nvdisasm and ptxas print."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import lru_cache
from hashlib import sha256
from pathlib import Path

from kernelpro.records import InputError

TENSOR_OPCODES = ("HMMA", "IMMA", "QMMA", "DMMA", "BMMA")
WARPGROUP_OPCODES = ("HGMMA", "IGMMA", "QGMMA", "BGMMA", "UTCHMMA", "UTCQMMA", "UTCIMMA", "UTCOMMA")
_INSTRUCTION = re.compile(r"^\s*/\*[0-9a-f]{4,}\*/\s+\{?\s*(?:@!?\w+\s+)?([A-Z][\w.]*)", re.MULTILINE)
_ADDRESSED = re.compile(r"^\s*/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([A-Z]\w*)[^;\n]*?(0x[0-9a-f]+)?\s*;", re.MULTILINE)
_LISTING = re.compile(r"^\s*(?:Function : |\.text\.)(\S+?):?\s*$", re.MULTILINE)
_USAGE = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+) LOCAL:(\d+)")
_PTXAS = re.compile(r"Compiling entry function '(\S+)' for 'sm_(\d+)\w*'(.*?Used (\d+) registers[^\n]*)", re.DOTALL)
_ARCH = re.compile(r"(?:code for |\.target\s+|arch = )sm_(\d+)|EF_CUDA_SM(\d+)")


@dataclass(frozen=True)
class Code:
    """What is known of one compiled kernel. A listing alone has no registers; a resource report has no opcodes."""

    name: str
    arch: int | None = None
    opcodes: dict[str, int] = field(default_factory=dict)
    registers: int | None = None
    local_bytes: int | None = None  # per thread; spills show as stack
    static_shared_bytes: int | None = None
    spills_in_main_loop: int = 0  # loads and stores of spilled registers; known only for a kernel of Triton's
    serialised_wgmma: int = 0  # those that are waited for one by one; likewise


def looks_like_code(text: str) -> bool:
    return any(pattern.search(text) for pattern in (_LISTING, _USAGE, _PTXAS))


def read_text(text: str, origin: str) -> list[Code]:
    """The kernels in a SASS listing, a resource report, a `ptxas -v` log, or several of them joined."""
    found: dict[tuple[str, int | None], Code] = {}
    targets = [(mark.start(), int(mark[1] or mark[2])) for mark in _ARCH.finditer(text)]

    def code_at(name: str, position: int) -> Code:
        arch = next((arch for start, arch in reversed(targets) if start < position), targets[0][1] if targets else None)
        return found.get((name, arch), Code(name, arch))

    headings = list(_LISTING.finditer(text))
    for heading, end in zip(headings, [*(heading.start() for heading in headings[1:]), len(text)], strict=False):
        opcodes = Counter(_INSTRUCTION.findall(text, heading.end(), end))
        closed = "Function" not in heading[0] or "......" in text[heading.end() : end]
        if not opcodes or not closed:
            raise InputError(f"{origin} is truncated: the listing of {heading[1]} stops before its end")
        del opcodes["NOP"]
        code = replace(code_at(heading[1], heading.start()), opcodes=dict(opcodes))
        found[code.name, code.arch] = code
    for usage in _USAGE.finditer(text):
        registers, stack, shared, local = map(int, usage.groups()[1:])
        code = code_at(usage[1], usage.start())
        found[code.name, code.arch] = Code(code.name, code.arch, code.opcodes, registers, stack + local, shared)
    for log in _PTXAS.finditer(text):
        stack, shared = (_bytes_before(label, log[3]) for label in ("stack frame", "smem"))
        code = found.get((log[1], int(log[2])), Code(log[1], int(log[2])))
        found[code.name, code.arch] = replace(
            code, registers=int(log[4]), local_bytes=stack, static_shared_bytes=shared
        )
    return list(found.values())


def read_binary(path: Path, with_listing: bool = True) -> list[Code]:
    """The kernels in a cubin, or in any object file, library or program that embeds some."""
    done = run_tool("cuobjdump", "--dump-resource-usage", *["--dump-sass"] * with_listing, str(path))
    if done.returncode or not looks_like_code(done.stdout):
        raise InputError(f"{path.name} holds no GPU code that cuobjdump can read: {done.stderr.strip()[-200:]}")
    return read_text(done.stdout, path.name)


def listing(cubin: bytes) -> str:
    """It is kept in Triton's cache, since disassembling is slow."""
    from triton.runtime.cache import get_cache_manager

    cache = get_cache_manager(sha256(cubin).hexdigest())
    if not (kept := cache.get_file("kernel.sass")):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(cubin)
            done = run_tool("cuobjdump", "--dump-resource-usage", "--dump-sass", file.name)
        done.check_returncode()
        kept = cache.put(re.sub(r"\s*/\* 0x\w+ \*/", "", done.stdout), "kernel.sass", binary=False)
    return Path(kept).read_text()


@lru_cache(maxsize=256)
def read_cubin(cubin: bytes) -> Code:
    """The one kernel that Triton compiled."""
    codes = read_text(text := listing(cubin), "the compiled kernel")
    opcodes = sum((Counter(code.opcodes) for code in codes), Counter[str]())
    spills = spills_in_main_loop(text) if count(opcodes, "LDL", "STL") else 0
    code = max(codes, key=lambda code: code.registers or 0)
    return replace(code, opcodes=dict(opcodes), spills_in_main_loop=spills, serialised_wgmma=serialised_wgmma(text))


def read_usage(cubin: bytes) -> Code:
    """Only its registers and memory, which take a hundredth of the time."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        codes = read_binary(Path(file.name), with_listing=False)
    return max(codes, key=lambda code: code.registers or 0)


def serialised_wgmma(listing: str) -> int:
    """ptxas waits for each wgmma before the next if it cannot prove that their registers are left alone meanwhile."""
    between_waits = re.split(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x0\b", listing)[:-1]
    return sum(len(re.findall(r"\b[HIQB]GMMA\.", part)) == 1 for part in between_waits)


def spills_in_main_loop(listing: str) -> int:
    """The main loops are the innermost ones that use the tensor cores or, if none does, all of them."""
    lines = [(int(at, 16), name, int(target or "0", 16)) for at, name, target in _ADDRESSED.findall(listing)]
    # Slow paths lie after the last exit, and branch back without being loops.
    last = max((at for at, name, _ in lines if name == "EXIT"), default=0)
    loops = [range(target, at) for at, name, target in lines if name == "BRA" and target < at < last]
    matmuls = [at for at, name, _ in lines if name in (*TENSOR_OPCODES, *WARPGROUP_OPCODES)]
    main = {min(around, key=len) for at in matmuls if (around := [loop for loop in loops if at in loop])} or set(loops)
    return sum(any(at in loop for loop in main) for at, name, _ in lines if name in ("LDL", "STL"))


def count(opcodes: dict[str, int], *families: str) -> int:
    """Instructions whose mnemonic, without suffixes, is one of `families`."""
    return sum(number for opcode, number in opcodes.items() if opcode.partition(".")[0] in families)


def load_widths(opcodes: dict[str, int]) -> Counter[int]:
    """The number of global loads that fetch each number of bytes a thread."""
    return _widths(opcodes, "LDG", "LDGSTS")


def store_widths(opcodes: dict[str, int]) -> Counter[int]:
    return _widths(opcodes, "STG")


def _widths(opcodes: dict[str, int], *families: str) -> Counter[int]:
    widths: Counter[int] = Counter()
    for opcode, number in opcodes.items():
        if opcode.partition(".")[0] in families:
            bits = re.search(r"\.[US]?(8|16|64|128|256)\b", opcode)
            widths[int(bits[1]) // 8 if bits else 4] += number
    return widths


def _bytes_before(label: str, text: str) -> int:
    found = re.search(rf"(\d+) bytes {label}", text)
    return int(found[1]) if found else 0


def run_tool(tool: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    from triton import knobs

    path = getattr(knobs.nvidia, tool).path
    environment = os.environ | {"PATH": str(Path(knobs.nvidia.nvdisasm.path).parent)}
    return subprocess.run([path, *arguments], capture_output=True, text=True, errors="replace", env=environment)
