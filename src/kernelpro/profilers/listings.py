"""The compiled code of a call's kernels, as text."""

from __future__ import annotations

import re
from collections.abc import Sequence

from kernelpro.hardware import Target
from kernelpro.intercept.triton_launches import Launch
from kernelpro.profilers.estimate.call_cost import Work
from kernelpro.profilers.estimate.cuda_cost import CudaWork
from kernelpro.profilers.readers import nvrtc, sass
from kernelpro.records import Listing

NOT_CODE = re.compile(r"^\s*(\.loc\b|#loc|//|\$L__tmp).*\n| loc\(.*\)$|\s*/\* 0x\w+ \*/", re.MULTILINE)


def listings(work: Sequence[Work], kind: Listing, target: Target) -> dict[str, str]:
    """By kernel, of its first launch. A kernel that has no such code is left out."""
    found = {}
    for name, piece in {piece.name: piece for piece in reversed(work)}.items():
        if isinstance(piece, Launch) and piece.cubin:
            found[name] = sass.listing(piece.cubin) if kind == "sass" else piece.ptx if kind == "ptx" else piece.ttgir
        elif isinstance(piece, CudaWork) and kind != "ttgir":
            built = nvrtc.compiled(piece.source, target.arch or 90)[name]
            found[name] = built.listing if kind == "sass" else built.ptx
    code = {name: NOT_CODE.sub("", text.partition(".section\t.debug")[0]) for name, text in reversed(found.items())}
    return {name: text for name, text in code.items() if text}
