"""Read a file that a profiler saved. Its kind is told by its content, since names such as out.txt tell nothing."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import re
import tempfile
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import webencodings

from kernelpro.profilers.readers import counters, ncu_csv, ncu_rep, nsys, sass, timeline, torch_trace
from kernelpro.profilers.readers.evidence import Gathered, of_code
from kernelpro.records import InputError

LARGE_BYTES = 1 << 24
MAX_TEXT_BYTES = 1 << 29
MAX_UNPACKED_BYTES = 1 << 31
NO_COUNTERS = "ERR_NVGPUCTRPERM"
_PACKERS: dict[bytes, Callable[[Path], Any]] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ\0": lzma.open, b"BZh": bz2.open}
_KINDS = "an .ncu-rep, ncu's CSV, an nsys SQLite export, a torch.profiler trace, SASS, a ptxas log or a cubin"


Progress = Callable[[float], None]  # hears the share of a large file that has been read


def read_saved(path: Path, metrics: Iterable[str] | None = None, progress: Progress | None = None) -> Gathered:
    """Of a CSV's thousands of counters, `metrics` names those to keep beside the ones that kernelpro derives from."""
    wanted = None if metrics is None else {*counters.counters_for(x.metric for x in counters.FORMULAS), *metrics}
    try:
        return _read(path, path.name, partial(_read_text, wanted=wanted, progress=progress))
    except (EOFError, lzma.LZMAError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path.name} is a truncated or damaged archive: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def _read(path: Path, origin: str, read_text: Callable[[Path, str], Gathered], packed: bool = False) -> Gathered:
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} is not a regular file: save the profiler's output first")
    with path.open("rb") as file:
        head = file.read(64)
    for magic, unpack in _PACKERS.items():
        if head.startswith(magic) and not packed:
            with unpack(path) as source, tempfile.NamedTemporaryFile(suffix=".ncu-rep") as copy:
                while chunk := source.read(1 << 24):
                    if copy.write(chunk) and copy.tell() > MAX_UNPACKED_BYTES:
                        raise InputError(f"{origin} unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB")
                copy.flush()
                return _read(Path(copy.name), origin, read_text, packed=True)
    if head.startswith(ncu_rep.MAGIC):
        return Gathered("Nsight Compute", counters.evidence_of(ncu_rep.read_report(path, origin)))
    if head.startswith(nsys.MAGIC):
        return _of_timeline("Nsight Systems", nsys.read_sqlite(path, origin))
    if head.startswith((b"\x7fELF", b"\x50\xed\x55\xba")):  # the second is a fat binary
        return _of_code(sass.read_binary(path))
    if head.startswith(b"NVIDIA Tegra Profiler Report") or origin.endswith((".nsys-rep", ".qdrep", ".qdstrm")):
        raise InputError(f"{origin} is Nsight Systems' own format: convert it with `nsys export -t sqlite {origin}`")
    return read_text(path, origin)


def _text_of(path: Path) -> str:
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    with path.open("rb") as file:
        pieces, _ = webencodings.iter_decode(iter(partial(file.read, 1 << 20), b""), "utf-8")
        return "".join([*map(newlines.decode, pieces), newlines.decode("", final=True)])


def _read_text(path: Path, origin: str, wanted: set[str] | None, progress: Progress | None) -> Gathered:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{origin} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB for a text file")
    text, progress = _text_of(path), progress if path.stat().st_size >= LARGE_BYTES else None
    if not text or text.isspace():
        raise InputError(f"{origin} is empty")
    if "\0" in text[:4096]:
        raise InputError(f"{origin} is binary, and not {_KINDS}")
    if ncu_csv.looks_like_csv(text):
        return Gathered("Nsight Compute", counters.evidence_of(ncu_csv.read_csv(text, origin, wanted, progress)))
    if re.match(r"\s*(\{|\[\s*[{\]])", text):
        return _of_timeline("torch.profiler", torch_trace.read_trace(text, origin, progress))
    if sass.looks_like_code(text):
        return _of_code(sass.read_text(text, origin))
    if NO_COUNTERS in text:
        raise InputError(f"{origin} holds no metrics: the GPU denied ncu its counters ({NO_COUNTERS})")
    if "Metric Name" in text or "kernel name" in text[:4096].lower():
        raise InputError(
            f"{origin} is ncu's text or source page, or its header was changed: save `ncu --csv --page raw`"
        )
    if "==PROF==" in text or "==ERROR==" in text:
        raise InputError(f"{origin} is ncu's log with no metrics; it ends: {text.strip().splitlines()[-1][:200]}")
    raise InputError(f"{origin} is not profiler output that can be read: expected {_KINDS}")


def _of_timeline(tool: str, recorded: timeline.Timeline) -> Gathered:
    return Gathered(tool, timeline.kernel_evidence(recorded), timeline.stretches(recorded))


def _of_code(codes: list[sass.Code]) -> Gathered:
    return Gathered("compiled code", [of_code(code) for code in codes])
