"""Chips as data: each TOML file beside this one is a `Target`."""

from __future__ import annotations

import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from kernelpro.hardware.ascend import Ascend
from kernelpro.hardware.features import Features
from kernelpro.hardware.multiprocessors import Multiprocessor, multiprocessor
from kernelpro.records import InputError

CHIPS = Path(__file__).parent
# What libraries reach of the datasheet's rates on the H200, assumed for every card that was not measured.
_REACHED = {"copy": 0.89, "fp64": 0.9, "fp32": 0.76, "tf32": 0.72, "fp16": 0.68, "bf16": 0.68}


@dataclass(frozen=True)
class Target:
    name: str
    kind: Literal["cuda", "ascend"]
    arch: int  # compute capability, such as 90
    cores: int  # multiprocessors
    shared_bytes: int  # the most that one program may use
    l2_bytes: int
    copy_tbps: float  # what a large copy reaches, reads plus writes
    datasheet_tbps: float
    tflops: dict[str, float]  # what the vendor's library reaches, by operand type: fp64, fp32, tf32, fp16, bf16
    datasheet_tflops: dict[str, float]
    launch_us: float = 4.8
    clock_ghz: float = 1.8
    device_names: tuple[str, ...] = ()  # as the driver reports them
    ascend: Ascend | None = None
    memory_gib: float = 0.0  # 0 where it is not known
    features: Features = field(default_factory=Features)  # those of its architecture

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * 2**30)

    @property
    def simulated(self) -> bool:
        """Whether its limits and times come from a model of the chip, since nothing here can compile or run for it."""
        return self.ascend is not None

    @property
    def core(self) -> Multiprocessor:
        return multiprocessor(self.arch)


def target_names() -> list[str]:
    return sorted(path.stem for path in CHIPS.glob("*.toml"))


def load_target(name: str) -> Target:
    """The chip with this data file, or this machine's GPU by the name that `default_target` gives it."""
    if name in target_names():
        try:
            return _target(name, _read(name))
        except (OSError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{CHIPS / name}.toml does not describe a chip: {error!r}") from None
    if (local := default_target()).name == name:
        return local
    raise InputError(f"unknown target {name!r}; choose from {', '.join(target_names())}")


def default_target() -> Target:
    """This machine's GPU, else the H100."""
    import torch

    return target_of(torch.cuda.get_device_properties()) if torch.cuda.is_available() else load_target("h100")


def target_named(device_name: str) -> Target | None:
    """The data file for a card as its driver names it. Names must match whole: an H100 NVL is not an H100 SXM."""
    return next((target for target in map(load_target, target_names()) if device_name in target.device_names), None)


def target_of(properties: Any) -> Target:
    """The `Target` for what `torch.cuda.get_device_properties` returns, with or without a data file."""
    known = target_named(properties.name)
    if known and known.cores == properties.multi_processor_count:
        return known
    arch, cores = properties.major * 10 + properties.minor, properties.multi_processor_count
    core, clock_ghz = multiprocessor(arch), properties.clock_rate / 1e6
    tensor = core.fp16_flops * (core.geforce_share if "GeForce" in properties.name else 1)
    per_clock = {"fp64": core.fp64_flops, "fp32": core.fp32_flops, "fp16": max(tensor, core.fp32_flops)}
    per_clock["tf32"] = tensor / 2 if core.features.tf32 else core.fp32_flops
    per_clock["bf16"] = tensor if core.features.bf16 else core.fp32_flops
    facts = {
        "kind": "cuda",
        "arch": arch,
        "cores": cores,
        "shared_bytes": properties.shared_memory_per_block_optin,
        "l2_bytes": properties.L2_cache_size,
        "memory_gib": properties.total_memory / 2**30,
        "clock_ghz": clock_ghz,
        "datasheet_tbps": 2 * properties.memory_clock_rate * 1e3 * properties.memory_bus_width / 8 / 1e12,
        "datasheet_tflops": {kind: flops * cores * clock_ghz / 1e3 for kind, flops in per_clock.items()},
        "device_names": [properties.name],
    }
    name = "-".join(re.findall(r"[a-z0-9]+", properties.name.lower().removeprefix("nvidia ")))
    return _target(f"{name}-{cores}sm" if name in target_names() else name, facts)


def _read(name: str) -> dict[str, Any]:
    facts = tomllib.loads((CHIPS / f"{name}.toml").read_text())
    return _read(facts.pop("same_as")) | facts if "same_as" in facts else facts


def _target(name: str, facts: dict[str, Any]) -> Target:
    facts.setdefault("copy_tbps", facts["datasheet_tbps"] * _REACHED["copy"])
    if "tflops" not in facts:
        facts["tflops"] = {kind: rate * _REACHED[kind] for kind, rate in facts["datasheet_tflops"].items()}
    facts["device_names"] = tuple(facts.get("device_names", ()))
    if "ascend" in facts:
        facts["ascend"], facts["features"] = Ascend(**facts["ascend"]), Features(tf32_by_default=False)
    else:
        facts["features"] = multiprocessor(facts["arch"]).features
    return Target(name=name, **facts)
