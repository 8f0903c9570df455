from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelpro.cli import options
from kernelpro.cli.terminal import out, plain, print_findings, print_json, working

if TYPE_CHECKING:
    from kernelpro.api.check import CheckResult

EXIT_STATUS = {"accept": 0, "reject": 1, "undecided": 3}
STYLES = {"accept": "bold green", "reject": "bold red", "undecided": "bold yellow"}


def command(
    op: options.OpFile,
    candidate: Annotated[Path, typer.Argument(metavar="CANDIDATE.PY", help="Defines ModelNew.")],
    target: options.TargetName = None,
    precision: options.PrecisionName = "match",
    sizes: options.Sizes = None,
    frozen_weights: options.FrozenWeights = False,
    backward: options.Backward = False,
    autocast: options.AutocastName = None,
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
) -> None:
    """Verify and time anyone's kernel against an op."""
    from kernelpro import sandbox

    with working(as_json):
        values = options.parse_sizes(sizes)
        sandbox.warm_up()
        from kernelpro.api.check import check

        checked = check(
            op,
            candidate,
            target=target,
            precision=precision,
            sizes=values,
            frozen_weights=frozen_weights,
            seed=seed,
            backward=backward,
            autocast=autocast,
        )
    if as_json:
        print_json(_with_figures(checked))
    else:
        _print(checked, candidate.name)
    raise typer.Exit(EXIT_STATUS[checked.verdict])


def _with_figures(checked: CheckResult) -> dict[str, object]:
    """The figures go under the keys that result.json gives them."""
    from kernelpro.hardware import load_target
    from kernelpro.report.result import FORMAT, speedups

    timed = checked.measurement
    return {
        "format": FORMAT,
        **vars(checked),
        "simulated": load_target(checked.target).simulated,
        "timing": timed.timing if timed else None,
        "time_ms": timed.time_ms if timed else None,
        "speedup": speedups(timed) if timed else None,
        "floor_ms": timed.floor_ms if timed else None,
    }


def _print(checked: CheckResult, name: str) -> None:
    from kernelpro.cli.figures import print_memory, print_protections, print_times
    from kernelpro.report.wording import explain_verification

    out.print(plain(f"{name}: {checked.verdict}", STYLES[checked.verdict]))
    print_findings(checked.findings)
    if timed := checked.measurement:
        others_ms = {**timed.baselines_ms, "floor": timed.floor_ms}
        print_times(name, timed.timing, timed.time_ms, timed.spread_ms, others_ms)
        print_memory(timed)
    if checked and checked.verified_on:
        out.print(plain(explain_verification(checked)), soft_wrap=True)
    print_protections(checked.machine)
