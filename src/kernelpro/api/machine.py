"""What this machine is and what it can do."""

from __future__ import annotations

import platform
from dataclasses import dataclass

import torch
import triton

from kernelpro import sandbox
from kernelpro.hardware import Target, default_target, load_target, target_names
from kernelpro.profilers.collect import find_program
from kernelpro.report.result import Machine
from kernelpro.version import __version__

PROGRAMS = {"ncu": "hardware counters", "nsys": "timelines", "compute-sanitizer": "memory checks on the GPU"}


@dataclass(frozen=True)
class MachineReport:
    machine: Machine
    gpus: int
    default_target: str
    targets: list[str]
    verified_on: str
    timing: str
    programs: dict[str, str | None]


def this_machine() -> Machine:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {"triton": triton.__version__, "kernelpro": __version__}
    protections = sandbox.protections()  # first, since it names the cause if the card cannot be used
    return Machine(torch.cuda.get_device_name() if torch.cuda.is_available() else None, versions, protections)


def find_target(name: str | None) -> Target:
    return load_target(name) if name else default_target()


def diagnose() -> MachineReport:
    machine = this_machine()
    return MachineReport(
        machine=machine,
        gpus=torch.cuda.device_count(),
        default_target=default_target().name,
        targets=target_names(),
        verified_on="gpu" if machine.gpu else "interpreter",
        timing="measured" if machine.gpu else "estimated",
        programs={name: str(path) if (path := find_program(name)) else None for name in PROGRAMS},
    )
