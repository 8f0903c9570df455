"""The choices that define a run. A run resumes only under the settings it began with."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, get_args

from kernelpro.records import Autocast, InputError, Language, Precision, Terms

Objective = Literal["time", "energy", "memory"]
Strategy = Literal["mcts", "greedy"]
Feedback = Literal["tools", "raw", "none", "on-request"]

MOST_JOBS = 4  # by default; each further candidate is chosen without knowing the results of those in flight
CHOICES = {
    "backend": Language,
    "precision": Precision,
    "objective": Objective,
    "search": Strategy,
    "feedback": Feedback,
}


@dataclass(frozen=True)
class Settings:
    target: str | None = None  # None: this GPU, else the H100
    backend: Language = "triton"
    precision: Precision = "match"
    frozen_weights: bool = False
    seed: int = 0
    objective: Objective = "time"
    search: Strategy = "mcts"
    feedback: Feedback = "tools"
    sizes: dict[str, str] = field(default_factory=dict)
    knowledge: str | None = None  # "off", or a base's path; None: the user's own
    backward: bool = False  # gradients are generated, verified and timed too
    autocast: Autocast | None = None  # the op is called under `torch.autocast` with this dtype
    tunes_only: bool = False  # the run changes nothing but the constants of its start kernel

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in get_args(choices):
                raise InputError(f"unknown {name} {value!r}; choose from {', '.join(get_args(choices))}")
        if self.autocast not in (None, *get_args(Autocast)):
            raise InputError(f"unknown autocast {self.autocast!r}; choose from {', '.join(get_args(Autocast))}")
        if self.autocast and self.precision == "half":
            raise InputError("--precision half stands for an autocast of its own, so it cannot go with --autocast")
        if self.backward and self.frozen_weights:
            raise InputError("--backward trains the weights, so it cannot go with --frozen-weights")
        if self.backward and self.backend != "triton":
            raise InputError(f"--backward is not available with --backend {self.backend}; use triton")

    @property
    def terms(self) -> Terms:
        return Terms(self.precision, self.frozen_weights, self.seed)


@dataclass(frozen=True)
class Limits:
    """How far one search goes. These may change when a run resumes."""

    budget: int = 30  # candidates in the whole run, earlier searches included
    time_limit_s: float | None = None
    jobs: int | None = None  # candidates in flight; None: one a core, up to four

    def __post_init__(self) -> None:
        for option, value in {"budget": self.budget, "time-limit": self.time_limit_s, "jobs": self.jobs}.items():
            if value is not None and not value > 0:
                raise InputError(f"--{option} must be more than 0, not {value}")
