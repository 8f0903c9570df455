"""The sentences that the terminal and the report share."""

from __future__ import annotations

from kernelpro.records import NO_FLOAT64, Measurement, Verdict
from kernelpro.report.model_result import ModelResult
from kernelpro.report.result import Result

BASELINES = {
    "eager": "PyTorch eager",
    "eager_default": "PyTorch eager, default precision",
    "compile": "torch.compile",
    "start": "your --start kernel",
    "floor": "hardware floor",
}
EARLY_ENDINGS = {
    "interrupted": ", interrupted",
    "floor": ", stopped within 5% of the hardware's floor (a larger budget goes on)",
    "time-limit": ", stopped at the time limit",
    "spend-limit": ", stopped at the spend limit",
    "provider-down": ", stopped because the provider does not answer",
}


def explain_status(result: Result) -> str:
    in_the_way = ", ".join(result.library_calls)
    chip = f"{'simulated ' * result.simulated}{result.settings.target}"
    if result.status == "unmeasured" and result.time_ms is None:
        return "Verified, but it could be neither timed nor estimated here; the findings say why."
    if result.status == "improved" and result.missing_baselines:
        beaten, missing = (
            " and ".join(map(BASELINES.__getitem__, x)) for x in (result.baselines_ms, result.missing_baselines)
        )
        return (
            f"Faster than {beaten}, measured on {result.machine.gpu}. Not compared with {missing}, which did not run."
        )
    return {
        "improved": f"Faster than every baseline by more than the noise, measured on {result.machine.gpu}.",
        "no_gain": f"Verified, but not faster than every baseline by more than the noise on {result.machine.gpu}.",
        "unmeasured": f"Verified, but its time is an estimate for the {chip}, not a measurement.",
        "unchanged": "There is nothing to generate yet" + (f"; left to PyTorch: {in_the_way}." if in_the_way else "."),
        "failed": "Every candidate was rejected; the findings are those of the first.",
        "undecided": "No candidate could be verified on this machine; the most promising is in unverified.py.",
    }[result.status]


def explain_model(result: ModelResult) -> str:
    found = sum(len(region.modules) for region in result.regions if region.kernel_file)
    gains = [f"{times(x)} over {BASELINES[name]}" for name, x in result.speedup.items() if x]
    how = f"measured on {result.machine.gpu}" if result.timing == "measured" else "estimated"
    figures = f" One call of each graph is {' and '.join(gains)}, {how}." if gains else ""
    return (
        f"There are verified kernels for {counted(found, 'region')} of {counted(len(result.graphs), 'graph')}.{figures}"
    )


def explain_no_kernel(result: Result) -> str:
    """The gravest finding, if there is one to blame."""
    blamed = [
        finding for severity in ("error", "warning") for finding in result.findings if finding.severity == severity
    ]
    return f"{blamed[0].rule}: {blamed[0].message}" if blamed and result.candidates else explain_status(result)


def explain_verification(checked: Verdict | Result) -> str:
    is_partial = any(finding.rule == NO_FLOAT64 for finding in checked.findings)
    reference = "PyTorch, some of them without a float64 reference," if is_partial else "a float64 reference"
    passed = f"Passed {len(checked.checks)} checks against {reference}"
    if checked.verified_on == "gpu":
        return f"{passed} on the GPU."
    return f"{passed} in the interpreter, at reduced sizes. It has not run on the chip, where races and timing show."


def explain_coverage(result: Result) -> str:
    return f"The kernels run for {result.covers}. Any other call runs the original op." if result.covers else ""


def explain_memory(figures: Result | Measurement) -> str:
    if figures.peak_bytes is None:
        return ""

    def listed(less: int) -> str:
        peaks = figures.baseline_peak_bytes.items()
        others = ", ".join(f"{BASELINES.get(name, name)}: {size_of(peak - less)}" for name, peak in peaks)
        return size_of((figures.peak_bytes or 0) - less) + (f" ({others})" if others else "")

    text = f"Peak memory beyond the inputs and weights, {figures.timing}: {listed(0)}."
    if gradients := figures.gradient_bytes:
        text += f" Beyond their {size_of(gradients)} of gradients too: {listed(gradients)}."
    if isinstance(figures, Result) and (fastest := figures.fastest):
        text += f" The fastest, node {fastest.node}, takes {fastest.time_ms:.4g} ms and {size_of(fastest.peak_bytes)}."
    return text


def explain_idle(result: Result) -> str:
    watts = next((energy.idle_watts for energy in result.energy.values() if energy.idle_watts), None)
    return f"The card drew {watts:.0f} W at rest." if watts else ""


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def times(speedup: float | None) -> str:
    return "-" if speedup is None else f"{speedup:.2f}x"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def size_of(count: int | None) -> str:
    if count is None or count >= 1e9:
        return gigabytes(count)
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{max(count, 0) / 1e3:.1f} kB"


def gigabytes(count: int | None) -> str:
    return "-" if count is None else f"{count / 1e9:.2f} GB"
