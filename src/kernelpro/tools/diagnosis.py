"""Find the tools, run those that fit the evidence, and rank what they find."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from importlib.metadata import entry_points

from kernelpro.hardware import Target
from kernelpro.profilers.readers import evidence as evidence_from
from kernelpro.profilers.readers.evidence import INSTRUCTION_KINDS, Basis, Evidence
from kernelpro.records import Bound, Counters, Finding, Measurement
from kernelpro.tools import arithmetic, memory, parallelism, whole_call
from kernelpro.tools.rule import Symptom, Tool

ENTRY_POINTS = "kernelpro.tools"
BUILT_IN = (*memory.TOOLS, *parallelism.TOOLS, *arithmetic.TOOLS, *whole_call.TOOLS)
ROOFS = ("at-memory-roof", "at-compute-roof")  # their advice is to stop tuning
FROM_CODE = ("local_bytes", "load_bytes", "flops", "call_share", *(f"{kind}_share" for kind in INSTRUCTION_KINDS))
WORTHWHILE = 0.1  # the least saving, as a share, that makes a warning
SHORT_MS = 0.008  # a launch as short as this is mostly its own start and end


@dataclass(frozen=True)
class Diagnosis:
    findings: tuple[Finding, ...]
    skipped: dict[str, str]  # by tool, why it could not run


@cache
def _installed() -> tuple[tuple[Tool, ...], dict[str, str]]:
    """Each entry point is a `Tool` or several; one named like a built-in tool replaces it."""
    tools, broken = {tool.name: tool for tool in BUILT_IN}, {}
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            loaded = entry.load()
            tools.update(
                {tool.name: tool for tool in ([loaded] if isinstance(loaded, Tool) else loaded) if tool.metrics}
            )
        except Exception as error:
            broken[entry.name] = f"its entry point {entry.value} gave no tool: {type(error).__name__}: {error}"
    return tuple(tools.values()), broken


def tools_for(bound: Bound | None, scope: str = "kernel") -> list[Tool]:
    """The first stage: the roofline class picks the tools. Where it is unknown, all of them run."""
    return [tool for tool in _installed()[0] if tool.scope == scope and (bound is None or bound in tool.bounds)]


def catalogue() -> dict[str, str]:
    return {tool.name: tool.description for tool in _installed()[0]}


def diagnose(evidence: Evidence, scope: str = "kernel", only: Collection[str] | None = None) -> Diagnosis:
    findings, skipped = [], dict(_installed()[1])
    for tool in tools_for(evidence.bound, scope):
        if only is not None and tool.name not in only:
            continue
        if missing := tool.missing(evidence):
            skipped[tool.name] = "needs " + ", ".join(need.split("|")[0] for need in missing)
            continue
        try:
            symptom = tool.trigger(evidence)
        except Exception as error:  # a user's tool, or a counter that is zero where it cannot be
            skipped[tool.name] = f"failed with {type(error).__name__}: {error}"
            continue
        if symptom:
            findings.append((symptom.saving, _finding(tool, symptom, evidence)))
    findings.sort(key=lambda found: -found[0])
    return Diagnosis(ranked(_consistent([finding for _, finding in findings])), skipped)


def _consistent(findings: list[Finding]) -> list[Finding]:
    """A kernel at a roof has nothing small left to tune. If it has something large, the roof is not the last word."""
    roofs = [finding for finding in findings if finding.rule in ROOFS]
    warnings = [finding for finding in findings if finding.severity == "warning"]
    return (warnings or roofs) if roofs else findings


def diagnose_timeline(stretches: Sequence[Evidence]) -> Diagnosis:
    """One finding for each rule. It names a phase if that is a minor part of the whole and holds most of the saving."""
    if not stretches:
        return Diagnosis((), {})
    whole = diagnose(stretches[0], "timeline")
    best = {finding.rule: finding for finding in whole.findings}
    to_beat = {rule: (finding.saving_ms or 0) / 2 for rule, finding in best.items()}
    for phase in stretches[1:]:
        for finding in diagnose(phase, "timeline").findings:
            is_new = finding.rule not in best or phase["time_ms"] < 0.8 * stretches[0]["time_ms"]
            if is_new and (finding.saving_ms or 0) >= to_beat.get(finding.rule, 0):
                best[finding.rule] = replace(finding, message=f"In {phase.name!r}: {finding.message}")
                to_beat[finding.rule] = finding.saving_ms or 0
    return Diagnosis(ranked(best.values()), whole.skipped)


def step_evidence(measurement: Measurement, target: Target) -> tuple[list[Evidence], Evidence]:
    """Of each step, and of the call as a whole."""
    basis: Basis = "timed" if measurement.timing == "measured" else "estimated"
    call = evidence_from.of_call(measurement.steps, target, basis)
    kernels = []
    for step in measurement.steps:
        kernel = evidence_from.of_step(step, target, basis)
        share = step.time_ms / max(call["time_ms"], 1e-9)
        kernels.append(replace(kernel, metrics={**kernel.metrics, "call_share": share}))
    return kernels, call


def with_counters(step: Evidence, counted: Evidence) -> Evidence:
    """Counters replace what was worked out, except for what only the kernel's own code tells."""
    kept = {metric: step[metric] for metric in FROM_CODE if metric in step}
    return replace(counted, metrics={**kept, **counted.metrics}, lines={**counted.lines, **step.lines})


def advise(
    measurement: Measurement, target: Target, only: Collection[str] | None = None, counters: Counters | None = None
) -> tuple[Finding, ...]:
    """What the tools find in a candidate's steps, the most valuable first. `only` names the tools to run."""
    if not measurement.steps:
        return ()
    (kernels, call), counters = step_evidence(measurement, target), counters or Counters()
    by_rule = {finding.rule: finding for finding in diagnose(call, "timeline", only).findings}
    for found in diagnose(Evidence("", counters.timeline, "timed"), "timeline", only).findings:
        by_rule[found.rule] = replace(found, saving_ms=(found.saving_ms or 0) / counters.timeline["timed_calls"])
    findings = list(by_rule.values())
    for kernel in () if target.simulated else kernels:
        if metrics := counters.kernels.get(kernel.name):
            kernel = with_counters(kernel, Evidence(kernel.name, metrics, "counters", counters.bounds.get(kernel.name)))
        findings += diagnose(kernel, "kernel", only).findings
    return ranked(findings)


def raw_metrics(measurement: Measurement, counters: Counters | None = None) -> str:
    """Each step's numbers with no interpretation: the control against which the tools' advice is judged."""
    return "\n".join(map(json.dumps, [*map(asdict, measurement.steps), *([asdict(counters)] if counters else [])]))


def ranked(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda finding: (finding.severity == "info", -(finding.saving_ms or 0))))


def _finding(tool: Tool, symptom: Symptom, evidence: Evidence) -> Finding:
    on_kernel = tool.scope == "kernel"
    short = on_kernel and evidence.get("time_ms", 1) / evidence.get("launches", 1) < SHORT_MS
    worthwhile = symptom.any_size or (symptom.saving >= WORTHWHILE and not short)
    line = evidence.lines.get(tool.line)
    return Finding(
        tool.name,
        "warning" if worthwhile else "info",
        f"Line {line}: {symptom.message}" if line else symptom.message,
        symptom.fix or tool.fix,
        kernel=evidence.name if on_kernel else None,
        saving_ms=symptom.saving * evidence["time_ms"] if "time_ms" in evidence else None,
    )
