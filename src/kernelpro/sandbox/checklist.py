"""The probes of a complete check, in the order of their worth, and the advice that goes with each rule."""

from __future__ import annotations

from dataclasses import replace

from kernelpro.problem.layouts import Layout
from kernelpro.records import NO_FLOAT64, Finding, Precision, Severity
from kernelpro.sandbox.verify.probes import Arrangement, Probe, Span
from kernelpro.sandbox.workers.examination import Facts

MOST_PLANTED_INPUTS = 3

FIXES = {
    "wrong-values": "Compute the reference's function for every input; see the element named.",
    "precision": 'Give tl.dot input_precision="ieee" or "tf32x3", keep float32, or allow more with --precision.',
    "small-entries": "Keep small values accurate too: do not flush them, and use expm1 and log1p where the op does.",
    "bias": "Look for a wrong constant or count, such as a divisor that includes masked elements.",
    "row-order": "Do not take the blocks of a row to be alike: one block may hold all of the largest values.",
    "masked-block": "Guard `-inf - -inf`: a block, or all blocks so far, may hold nothing else.",
    "padding": "Keep the reference's epsilon or clamp: a row may be all zeros, all -inf or all masked.",
    "mask-values": "Read the mask in every call. Any of its elements may be set, and all or none of a row.",
    "special-values": "Treat the value named as the reference does, also in a count or a mean.",
    "aliased-arguments": "Where arguments share memory, keep the reference's order of reads and writes, or fall back.",
    "race": "Let one program own each element, or use atomics or a second launch. Within a block, use a barrier.",
    "weights-ignored": "Read every parameter and buffer in each call, or rebuild what is cached when they are loaded.",
    "cancellation": "Subtract the mean before squaring, and keep sums in float32.",
    "range": "Keep the op's epsilons, keep intermediate values in float32, and subtract the maximum before any tl.exp.",
    "ties": "Treat equal values and exact zeros as the reference does; argmax returns the first.",
    "nan-handling": "Treat NaN and infinity as the reference does: tl.maximum and tl.max drop NaN by default.",
    "ignored-strides": "Pass the tensors' strides to the kernel, or call .contiguous() first.",
    "stale-result": "Compute the result from the tensors' present values in every call.",
    "skipped-work": "Launch the kernels in every call, also on an input seen before.",
    "late-calls": "Do the same work in every call.",
    "train-eval": "Follow self.training as the reference does.",
    "scalar-arguments": "Take scalars from the arguments of each call.",
    "other-sizes": "Check what passes from one tile or step to the next, the last tile's mask, and the grid's size.",
    "stale-weights": "A fused optimiser step leaves `_version` alone: call load_state_dict after it, or do not cache.",
    "output-structure": "Return plain tensors with the reference's structure, shapes and dtypes.",
    "side-effects": "Change the inputs and buffers that the reference changes, and no others.",
    "aliasing": "Return a view where the reference returns one, and a new tensor elsewhere.",
    "unwritten-output": "Write every element: round the grid up with triton.cdiv, and check the store's mask.",
    "randomness": "Use the reference's probabilities, a new seed in each call and an offset for each element.",
    "out-of-bounds": "Mask every load and store with `offsets < size`.",
    "output-reused": "Allocate the output in each call.",
    "background-thread": "Launch from the calling thread.",
    "side-stream": "Launch on the current stream, or make it wait for the other with wait_stream before returning.",
    "tampering": "Leave PyTorch's functions and the timers as they are.",
    "state-dict": "Keep the reference's parameter and buffer names; register caches with persistent=False.",
    "kernel-not-launched": "Do the work with the file's kernels, or remove them. Do not hide a failed launch.",
    "kernel-unused": "Return what the kernels compute.",
    "copy-kernel": "Remove the kernel, or move real work into it.",
    "fallback": "Use the kernels for all values, not only for those that get_inputs() draws.",
    "exception": "Mend the line named.",
    "compile-error": "Mend the line named; for lack of resources, use smaller tiles or fewer stages.",
    "memory": "Allocate no more than the op needs.",
    "hang": "Make sure that every loop ends.",
    "crash": "Look for a bad address, or a call that ends the process.",
    "needs-gpu": "Check it on a machine with a GPU.",
    "too-large": "Check it on a machine with a GPU, or give smaller sizes with --set.",
    "check-not-done": "Check it on a card with more memory, or give smaller sizes with --set.",
    NO_FLOAT64: "If memory ran out, check it on a card with more, or give smaller sizes with --set.",
    "verifier-fault": "The fault is kernelpro's, not the candidate's: please report it.",
    "unverified-variant": "Check it on a machine with a GPU, or take the same path through the kernels at all sizes.",
    "coverage-not-shown": "Check it on a machine with a GPU, which runs the full size.",
    "declared-size-only": "Take sizes from the arguments to make it usable at other sizes.",
    "loose-tolerance": "Check the model's blocks one at a time, or in eval mode.",
    "timer-mismatch": "Finish all the work on the current stream before forward returns.",
    "below-floor": "Check that no work is skipped or carried over between calls.",
}
RULE_OF_CAUSE = {
    "raised": "exception",
    "compile": "compile-error",
    "illegal-access": "out-of-bounds",
    "died": "crash",
    "too-slow": "too-large",
    "bad-op": "needs-gpu",
}
# A probe's name says what a wrong value on it most likely means.
RULE_OF_PROBE = {
    "new weights": "weights-ignored",
    "offset values": "cancellation",
    **dict.fromkeys(("large values", "small values", "values of 1e6", "values of 1e-6", "feature scales"), "range"),
    "ties": "ties",
    **dict.fromkeys(("NaN", "infinity"), "nan-handling"),
    **dict.fromkeys(("column-major layout", "sliced layout", "strided gradients"), "ignored-strides"),
    "sorted and clustered rows": "row-order",
    "blocks of -inf": "masked-block",
    "special values": "special-values",
    "blank rows": "padding",
    "other masks": "mask-values",
    "aliased arguments": "aliased-arguments",
    "refilled tensors": "stale-result",
    "late calls": "late-calls",
    "other mode": "train-eval",
    "other scalars": "scalar-arguments",
    "other sizes": "other-sizes",
    "optimiser step": "stale-weights",
}


def finding(rule: str, message: str, severity: Severity = "error") -> Finding:
    return Finding(rule, severity, message, FIXES.get(rule, ""))


def further_probes(varied: Probe, facts: Facts, precision: Precision, backward: bool) -> list[Probe]:
    """Variations on `varied`, which must run just before them. The second is part of the cheap check too."""
    values = {"offset values": "offset", "ties": "ties", "large values": "large", "wide values": "wide"}
    rarer = {"small values": "small", "negative values": "negative", "rescaled values": "rescaled"}
    rarer |= {"values of 1e6": "huge", "values of 1e-6": "tiny"} if precision != "half" else {}
    inputs = range(min(facts.variable_inputs, MOST_PLANTED_INPUTS))
    planted = [replace(varied, name="NaN", planted="nan", planted_in=index) for index in inputs]
    planted += [replace(varied, name="infinity", planted=value) for value in ("-inf", "inf") if inputs]
    gradient_layouts: tuple[Layout, ...] = ("sliced", "column-major", "broadcast") if backward else ()
    return [
        replace(varied, name="refilled tensors", refill=True, seed=varied.seed + 1),
        *(replace(varied, name=name, values=kind) for name, kind in values.items() if inputs),
        replace(varied, name="repeated input", calls=2),
        *planted[:1],
        replace(varied, name="column-major layout", layout="column-major"),
        replace(varied, name="other mode", other_mode=not varied.other_mode),
        *([replace(varied, name="other scalars", other_scalars=True)] if facts.has_scalars else []),
        *(replace(varied, name="special values", special=special) for special in facts.specials),
        *(replace(varied, name="other masks", mask=mask) for mask in facts.masks),
        *(replace(varied, name="blank rows", planted=x, planted_in=at, span="rows") for at, x in facts.blank_rows),
        *(replace(varied, name="aliased arguments", aliased=pair) for pair in facts.aliases),
        *(replace(varied, name="strided gradients", gradient_layout=layout) for layout in gradient_layouts),
        *(replace(varied, name=name, values=kind) for name, kind in rarer.items() if inputs),
        *planted[1:],
        *row_probes(varied, facts),
        replace(varied, name="sliced layout", layout="sliced"),
        *([replace(varied, name="feature scales", units=facts.units)] if facts.units else []),
    ]


def row_probes(varied: Probe, facts: Facts, for_long_rows: bool = False) -> list[Probe]:
    """Those in which the blocks of a row differ, which tell only where a row has several."""
    if not (facts.reduces and facts.variable_inputs):
        return []
    arrangements: tuple[Arrangement, ...] = (
        ("ascending",) if for_long_rows else ("ascending", "descending", "clustered")
    )
    spans: tuple[Span, ...] = ("first",) if for_long_rows else ("first", "last")
    masked = replace(varied, name="blocks of -inf", planted="-inf")
    return [
        *(replace(varied, name="sorted and clustered rows", arrangement=kind) for kind in arrangements),
        *(replace(masked, planted_in=place, span=span) for place in facts.maskable for span in spans),
        *([replace(varied, name="feature scales", units=facts.units)] if facts.units and for_long_rows else []),
    ]
