"""What one plan changes of another, in the words of the kernel file: `BLOCK_M 64 -> 128`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from kernelpro.compiler.ir.plan import Structure

Parameters = Mapping[str, int | bool]  # of one kernel's launch
MOST_SHOWN = 3
OF_MATMULS = {
    "library": ("left to the library", "generated"),
    "repacked": ("packed the other way", "packed as at first"),
    "prologues": ("with the other prologue", "with its first prologue"),
    "bare": ("with no epilogue", "with its epilogue"),
}


def _changed(before: Parameters, after: Parameters) -> list[str]:
    def shown(value: int | bool) -> str:
        return ("on" if value else "off") if isinstance(value, bool) else str(value)

    return [f"{name} {shown(before[name])} -> {shown(x)}" for name, x in after.items() if before.get(name, x) != x]


def _listed(items: list[str], separator: str) -> str:
    more = [f"and {len(items) - MOST_SHOWN} more"] * (len(items) > MOST_SHOWN)
    return separator.join([*items[:MOST_SHOWN], *more])


def structure_changes(before: Structure, after: Structure) -> Iterator[str]:
    yield from _changed(*({name: x for name, x in vars(s).items() if name not in OF_MATMULS} for s in (before, after)))
    for name, words in OF_MATMULS.items():
        old, new = getattr(before, name), getattr(after, name)
        for keys, word in zip((new - old, old - new), words, strict=True):
            yield from [f"{_listed(sorted(keys), ', ')} {word}"] if keys else []


def schedule_changes(launches: Mapping[str, tuple[Parameters, Parameters]], is_only_kernel: bool) -> str:
    """`launches` has, by the name of each kernel, its parameters before and after."""
    kernels: dict[str, list[str]] = defaultdict(list)
    for name, (before, after) in launches.items():
        if changed := _changed(before, after):
            kernels[", ".join(changed)].append(name)
    where = {text: names[0] if len(names) == 1 else f"{len(names)} kernels" for text, names in kernels.items()}
    return _listed([text if is_only_kernel else f"{text} in {name}" for text, name in where.items()], "; ")
