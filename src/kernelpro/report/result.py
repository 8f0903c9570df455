"""result.json: the status of a run and the figures of the kernel that it delivers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from kernelpro.agents import ranking
from kernelpro.agents.evaluation import EARLIER_BASELINES
from kernelpro.agents.settings import Settings
from kernelpro.records import Finding, Knowledge, Measurement, Node, Step, Timing, Usage

Status = Literal["improved", "no_gain", "unmeasured", "unchanged", "failed", "undecided"]

FORMAT = 1
EXIT_STATUS: dict[Status, int] = {
    "improved": 0,
    "no_gain": 0,
    "unmeasured": 0,
    "unchanged": 0,
    "failed": 1,
    "undecided": 3,
}
LEAST_NOISE = 0.01  # of a baseline's time, however steady the two clocks were


@dataclass(frozen=True)
class Machine:
    gpu: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    protections: dict[str, bool] = field(default_factory=dict)


@dataclass(frozen=True)
class Energy:
    node: int
    time_ms: float
    joules: float | None
    proxy_joules: float | None
    idle_watts: float | None = None


@dataclass(frozen=True)
class Fastest:
    node: int
    time_ms: float
    peak_bytes: int | None


@dataclass(frozen=True)
class Result:
    """The fields are the keys of result.json. Figures are None when no kernel is delivered."""

    problem: str
    status: Status
    format: int = FORMAT
    verified_on: Literal["gpu", "interpreter"] | None = None
    timing: Timing | None = None
    time_ms: float | None = None
    spread_ms: float | None = None
    speedup: dict[str, float | None] = field(default_factory=lambda: {"eager": None, "compile": None})
    baselines_ms: dict[str, float] = field(default_factory=dict)
    missing_baselines: tuple[str, ...] = ()  # those that did not run beside it, or could not be estimated
    floor_ms: float | None = None
    generated_kernels: int = 0
    library_calls: tuple[str, ...] = ()
    candidates: int = 0
    node: int | None = None
    kernel_file: str = "kernel.py"  # another, if the user has edited that one
    summary: str = ""
    covers: str = ""  # the calls for which the kernels run; any other call runs the original
    advice: tuple[str, ...] = ()  # what the user could do next
    retimed: bool = False
    generated_share: float | None = None  # of the delivered kernel's time
    largest_generated_share: float | None = None  # over all accepted candidates
    peak_bytes: int | None = None  # beyond the inputs and the weights; of the kind that `timing` names
    baseline_peak_bytes: dict[str, int] = field(default_factory=dict)
    gradient_bytes: int = 0  # of the inputs and the weights, which every peak includes
    fastest: Fastest | None = None  # if the objective is memory, and has delivered another
    energy: dict[str, Energy] = field(default_factory=dict)  # "fastest" and "delivered"
    steps: tuple[Step, ...] = ()
    findings: tuple[Finding, ...] = ()
    checks: tuple[str, ...] = ()
    ending: str | None = None  # why the search stopped; None while it runs
    seconds: float = 0.0
    gpu_seconds: float | None = None  # for which the latest command had the card to itself
    settings: Settings = field(default_factory=Settings)
    machine: Machine = field(default_factory=Machine)
    knowledge: Knowledge | None = None
    simulated: bool = False  # the target is an NPU, whose limits and times are modelled
    usage: dict[str, Usage] = field(default_factory=dict)  # by language model


def speedups(measurement: Measurement) -> dict[str, float | None]:
    gains = {name: ms / measurement.time_ms for name, ms in measurement.baselines_ms.items() if measurement.time_ms}
    return {"eager": None, "compile": None, **gains}


def missing_baselines(measurement: Measurement) -> tuple[str, ...]:
    wanted = ("eager", "compile") if measurement.timing == "measured" else ()
    return tuple(name for name in wanted if name not in measurement.baselines_ms)


def generated_share(measurement: Measurement) -> float | None:
    """None if no step has a time, as on a GPU that cannot be traced."""
    total = sum(step.time_ms for step in measurement.steps)
    return sum(step.time_ms for step in measurement.steps if step.generated) / total if total else None


def status_of(measurement: Measurement | None) -> Status:
    if measurement is None or measurement.timing == "estimated":
        return "unmeasured"
    for name, baseline_ms in measurement.baselines_ms.items():
        noise = max(measurement.spread_ms + measurement.baseline_spreads_ms.get(name, 0), LEAST_NOISE * baseline_ms)
        if baseline_ms - measurement.time_ms <= noise:
            return "no_gain"
    return "improved" if measurement.baselines_ms else "no_gain"


def conclude(blank: Result, nodes: Sequence[Node], finalists: Sequence[Node]) -> Result:
    """Fill in `blank`, which says what is known of the op. The best of `finalists` is delivered."""
    blank = replace(blank, candidates=len(nodes))
    winner = ranking.best(finalists, blank.settings.objective)
    if winner is None:
        return _without_kernel(blank, nodes)
    is_unproven = any(finding.rule == EARLIER_BASELINES for finding in winner.verdict.findings)
    result = replace(
        blank,
        status="no_gain" if is_unproven else status_of(winner.measurement),
        verified_on=winner.verdict.verified_on,
        node=winner.id,
        summary=winner.candidate.summary,
        covers=winner.candidate.covers,
        findings=(*blank.findings, *winner.verdict.findings, *winner.findings),
        checks=winner.verdict.checks,
    )
    if (measurement := winner.measurement) is None:
        return result
    compared = {"fastest": ranking.best(finalists, "time") or winner, "delivered": winner}
    shares = [generated_share(node.measurement) for node in ranking.accepted(nodes) if node.measurement]
    return replace(
        result,
        timing=measurement.timing,
        time_ms=measurement.time_ms,
        spread_ms=measurement.spread_ms,
        speedup=speedups(measurement),
        baselines_ms=measurement.baselines_ms,
        missing_baselines=missing_baselines(measurement),
        floor_ms=measurement.floor_ms,
        generated_kernels=sum(step.generated for step in measurement.steps),
        library_calls=tuple(step.name for step in measurement.steps if not step.generated),
        generated_share=generated_share(measurement),
        largest_generated_share=max((share for share in shares if share is not None), default=None),
        peak_bytes=measurement.peak_bytes,
        baseline_peak_bytes=measurement.baseline_peak_bytes,
        gradient_bytes=measurement.gradient_bytes,
        fastest=_passed_over(compared["fastest"], winner) if blank.settings.objective == "memory" else None,
        energy={
            role: Energy(node.id, timed.time_ms, timed.joules, timed.proxy_joules, timed.idle_watts)
            for role, node in compared.items()
            if (timed := node.measurement)
        },
        steps=measurement.steps,
    )


def _passed_over(fastest: Node, winner: Node) -> Fastest | None:
    timed = fastest.measurement
    return Fastest(fastest.id, timed.time_ms, timed.peak_bytes) if timed and fastest.id != winner.id else None


def _without_kernel(blank: Result, nodes: Sequence[Node]) -> Result:
    if not nodes:
        return replace(blank, status="unchanged")
    unsettled = ranking.best((node for node in nodes if node.verdict.verdict != "reject"), "time")
    example = unsettled or nodes[0]
    status: Status = "undecided" if unsettled else "failed"
    findings = tuple(dict.fromkeys([*blank.findings, *example.verdict.findings]))
    return replace(blank, status=status, node=example.id, findings=findings)
