from __future__ import annotations

from rich.table import Table

from kernelpro.cli import options
from kernelpro.cli.terminal import out, plain, print_json, working


def command(as_json: options.AsJson = False) -> None:
    """Say what this machine can do."""
    with working(as_json):
        from kernelpro.api.machine import PROGRAMS, diagnose

        found = diagnose()
    if as_json:
        print_json(found)
        return
    machine = found.machine
    rows = {
        "versions": ", ".join(f"{name} {version}" for name, version in machine.versions.items()),
        "GPU": f"{found.gpus} x {machine.gpu}" if machine.gpu else "none that this build of torch can use",
        "verification": "on the GPU" if machine.gpu else "in the interpreter, at reduced sizes",
        "times": "measured" if machine.gpu else "estimated from the code compiled for the target",
        "targets": f"{', '.join(found.targets)} (default: {found.default_target})",
    }
    rows |= {name: path or f"not found; it adds {PROGRAMS[name]}" for name, path in found.programs.items()}
    rows |= {f"sandbox: {name}": "in force" if holds else "NOT in force" for name, holds in machine.protections.items()}
    table = Table.grid(padding=(0, 2))
    for name, value in rows.items():
        table.add_row(plain(name, "bold"), plain(value))
    out.print(table)
