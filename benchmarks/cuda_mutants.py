"""Single faults in the lines of CUDA C++ that a kernel file runs, for mutation.py."""

import re

# The kind of fault, what it replaces, and with what.
FAULTS = (
    ("barrier", r"__syncthreads\(\);", ";"),
    ("mask", r" < ", " <= "),
    ("mask", r" >= ", " > "),
    ("mask", r" > ", " >= "),
    ("mask", r" == ", " != "),
    ("mask", r" && ", " || "),
    ("mask", r"\bif \(", "if (true || "),
    ("operator", r" \+ ", " - "),
    ("operator", r" - ", " + "),
    ("operator", r"(?<=[\w)\]]) \* ", " + "),
    ("operator", r" / ", " * "),
    ("operator", r" % ", " / "),
    ("operator", r"\bfmaxf\b", "fminf"),
    ("operator", r"\bexpf\b", "exp2f"),
    ("operator", r"\brsqrtf\b", "sqrtf"),
    ("constant", r"\b\d+\.\d+(e-?\d+)?f\b", lambda found: f"({found[0]} * 1.02f + 0.002f)"),
    ("constant", r"(?<![\w.])\d+(?![\w.])", lambda found: str(int(found[0]) + 1)),
    ("accumulator", r"(?<=[\w\]]) \+= (?![^;]*\) )", " = "),
    ("threads", r"threadIdx\.x", "threadIdx.y"),
    ("threads", r"__shfl_xor_sync", "__shfl_up_sync"),
    ("threads", r"atomicAdd\(&([^,]+), ([^;]+)\);", r"\1 += \2;"),
)


def mutants(source, lines_run):
    lines = source.split("\n")
    for number, line in enumerate(lines):
        code = line.partition("//")[0]
        for kind, pattern, replacement in FAULTS if line.strip() in lines_run else ():
            for found in re.finditer(pattern, code):
                new = replacement(found) if callable(replacement) else found.expand(replacement)
                changed = line[: found.start()] + new + line[found.end() :]
                words = f"line {number + 1}: {line.strip()[:90]!r} -> {changed.strip()[:90]!r}"
                yield kind, words, "\n".join([*lines[:number], changed, *lines[number + 1 :]])
