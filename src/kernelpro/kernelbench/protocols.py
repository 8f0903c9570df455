"""The two ways of scoring a batch: what candidates may do, and what they are compared with."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from kernelpro.agents.settings import Settings
from kernelpro.records import InputError, Precision
from kernelpro.report.result import Result

ProtocolName = Literal["paper", "strict"]


@dataclass(frozen=True)
class Protocol:
    name: ProtocolName
    precision: Precision
    frozen_weights: bool
    baselines: tuple[str, ...]  # the gain is over the fastest of these

    def applied_to(self, settings: Settings, precision: Precision | None = None) -> Settings:
        if precision not in (None, self.precision) and self.name == "paper":
            raise InputError(f"the paper protocol fixes --precision at {self.precision}; strict takes another")
        if settings.backward and self.frozen_weights:
            raise InputError(f"the {self.name} protocol freezes the weights, so --backward needs the strict one")
        return replace(settings, precision=precision or self.precision, frozen_weights=self.frozen_weights)

    def speedup(self, result: Result) -> float | None:
        """None if a baseline has no time: a gain over the others may be a loss against that one."""
        return None if self.lacks_baseline(result) else _over_fastest(result, self.baselines)

    def lacks_baseline(self, result: Result) -> bool:
        if result.timing == "estimated":  # on an NPU, or with its estimate turned off, torch.compile is no baseline
            return not set(self.baselines).isdisjoint(result.missing_baselines)
        return result.timing == "measured" and not result.baselines_ms.keys() >= set(self.baselines)


PROTOCOLS: dict[ProtocolName, Protocol] = {
    "paper": Protocol("paper", "half", True, ("eager_default",)),
    "strict": Protocol("strict", "tf32", False, ("eager", "compile")),
}


def speedup_over_fastest_pytorch(result: Result) -> float | None:
    return _over_fastest(result, ("eager_default", "eager", "compile"))


def _over_fastest(result: Result, baselines: tuple[str, ...]) -> float | None:
    times = [result.baselines_ms[name] for name in baselines if name in result.baselines_ms]
    return min(times) / result.time_ms if times and result.time_ms else None
