"""What the user can do about the steps that take the time. The profiler's findings are for whoever writes kernels."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from kernelpro.records import Step
from kernelpro.report.result import Result

MATTERS = 0.1  # of the call's time
NEAR_FLOOR = 1.1
WORTH_SEARCHING = 1.25  # times the floor
ABOUT_THE_OP = {
    "host-sync": "Avoid .item(), .cpu(), boolean masks and branches on tensors in the op: torch.where often can.",
    "host-copies": "Keep the op's tensors on the GPU.",
    "launch-bound": "A larger batch, or a CUDA graph around the whole model, would hide that.",
}


def closing_advice(result: Result, weights_only: Collection[str], unknown: Collection[str]) -> list[str]:
    """`weights_only` are the kernels that read nothing but weights, and `unknown` the ops that have no lowering."""
    if not result.time_ms or not result.steps:
        return []
    advice = [*_about_steps(result, weights_only, unknown)]
    advice += [
        f"{x.message} {ABOUT_THE_OP[x.rule]}"
        for x in result.findings
        if x.rule in ABOUT_THE_OP and x.severity != "info"
    ]
    over_floor = result.time_ms / result.floor_ms if result.floor_ms else 0
    if 0 < over_floor <= NEAR_FLOOR and not advice:
        advice.append(
            f"It is within {max(over_floor - 1, 0.01):.0%} of the hardware floor. To gain more, use a narrower dtype "
            "or put the neighbouring ops into the op file."
        )
    if over_floor >= WORTH_SEARCHING and result.ending == "budget":
        advice.append(f"It takes {over_floor:.1f} times the floor. A larger --budget continues this search.")
    if result.timing == "estimated" and (result.speedup["eager"] or 1) < 1:
        advice.insert(0, "It is estimated to be slower than eager, so keep the original unless a GPU shows otherwise.")
    elif result.timing == "estimated" and (result.speedup.get("compile") or 1) < 0.95:
        advice.insert(0, "It is estimated to be slower than torch.compile, so time both on a GPU before you choose.")
    return advice


def _about_steps(result: Result, weights_only: Collection[str], unknown: Collection[str]) -> Iterator[str]:
    whole = sum(step.time_ms for step in result.steps) or 1.0

    def share(steps: Iterable[Step]) -> float:
        return sum(step.time_ms for step in steps) / whole

    for step in result.steps:
        if not step.generated and step.name.removeprefix("aten.") in unknown and share([step]) >= MATTERS:
            yield (
                f"{step.name} takes {share([step]):.0%} of the time, and the built-in compiler has no kernel for it. "
                "A language model can try one (--model), or you can bring your own (--start)."
            )
    exact = share(step for step in result.steps if step.operands == "fp32" and step.bound in ("compute", "mixed"))
    if exact >= MATTERS and result.settings.precision == "match" and not result.simulated:
        yield (
            f"Matmuls in full float32 take {exact:.0%} of the time. If TF32's rounding is acceptable, use "
            "--precision tf32."
        )
    if (repeated := share(step for step in result.steps if step.name in weights_only)) >= MATTERS:
        yield (
            f"{repeated:.0%} of the time goes to work on the weights alone. If they do not change between calls, "
            "--frozen-weights does it once."
        )
