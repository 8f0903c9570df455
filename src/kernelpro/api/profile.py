"""Findings about an op's or a candidate's kernels: live, estimated, or from a file that a profiler saved."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kernelpro.profilers.readers.evidence import Basis, Gathered, likely_bound
from kernelpro.profilers.readers.saved import Progress, read_saved
from kernelpro.records import Bound, Finding, InputError, Precision, Timing
from kernelpro.tools import diagnosis

FORMAT = 1


@dataclass(frozen=True)
class KernelProfile:
    name: str
    bound: Bound
    findings: tuple[Finding, ...]
    basis: Basis
    bound_guessed: bool  # from its name, size or instructions, since the source has no throughputs
    metrics: dict[str, float]
    skipped: dict[str, str]  # by tool, why it could not run


@dataclass(frozen=True)
class Profile:
    source: str
    timing: Timing | None  # none where there are no times
    kernels: tuple[KernelProfile, ...]
    findings: tuple[Finding, ...]  # of the timeline
    timeline: dict[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    format: int = FORMAT
    conclusive: bool = True  # False if most tools lacked their metrics, so that finding nothing says little


def profile(
    op: str | Path | None = None,
    candidate: str | Path | None = None,
    *,
    saved: str | Path | None = None,
    target: str | None = None,
    precision: Precision = "match",
    sizes: Mapping[str, object] | None = None,
    progress: Progress | None = None,
) -> Profile:
    """Profile `candidate`, or else `op` itself; or read the file `saved`. Raises `InputError` for unusable input."""
    if (op is None) == (saved is None):
        raise InputError("give either an op file, with or without a candidate, or --from FILE")
    if saved is not None:
        if target or sizes:
            raise InputError("--target and --set do not apply to --from: the file says what ran, and where")
        metrics = [metric for tool in diagnosis.tools_for(None) for metric in tool.metrics]
        return _judged(read_saved(Path(saved), metrics, progress))
    from kernelpro.api.profile_session import gather

    return _judged(gather(op or "", candidate, target, precision, sizes))


def _judged(gathered: Gathered) -> Profile:
    profiles, skipped, tried, lacking = [], dict[str, str](), 0, 0
    for kernel in gathered.kernels:
        found = diagnosis.diagnose(kernel)
        shown = {metric: value for metric, value in kernel.metrics.items() if "__" not in metric}
        bound = kernel.bound or likely_bound(kernel)
        profiles.append(
            KernelProfile(kernel.name, bound, found.findings, kernel.basis, not kernel.bound, shown, found.skipped)
        )
        if kernel.generated:
            tried, lacking = tried + len(diagnosis.tools_for(kernel.bound)), lacking + len(found.skipped)
        for tool, why in found.skipped.items() if kernel.generated else ():
            skipped.setdefault(tool, why)
    timeline, notes = diagnosis.diagnose_timeline(gathered.stretches), gathered.notes
    if listed := "; ".join(f"{tool} ({why})" for tool, why in (skipped | timeline.skipped).items()):
        notes = (*notes, f"Skipped for some or all kernels: {listed}.")
    whole = dict(gathered.stretches[0].metrics) if gathered.stretches else {}
    findings = (*gathered.findings, *timeline.findings)
    return Profile(
        gathered.source, gathered.timing, tuple(profiles), findings, whole, notes, conclusive=2 * lacking <= tried
    )
