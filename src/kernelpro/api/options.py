"""The keywords of `kernelpro.optimize`, which are also the options of the `torch.compile` backend."""

from __future__ import annotations

import hashlib
import sys
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import platformdirs
import torch
import triton

from kernelpro.agents.settings import Limits, Settings
from kernelpro.api.machine import find_target
from kernelpro.api.upgrade import EDITION
from kernelpro.llm.choice import Models
from kernelpro.records import Precision
from kernelpro.version import __version__


@dataclass(frozen=True)
class Options:
    backward: bool = False
    precision: Precision = "match"
    frozen_weights: bool = False
    target: str | None = None
    budget: int = Limits.budget
    time_limit: float | None = None
    model: str | None = None
    base_url: str | None = None
    unconfined: bool = False
    knowledge: str | Path | None = None
    seed: int = 0
    cache_dir: str | Path | None = None

    def __post_init__(self) -> None:
        Limits(self.budget, self.time_limit)
        _ = self.settings, self.models  # each refuses what is wrong with it

    @cached_property
    def settings(self) -> Settings:
        knowledge = None if self.knowledge is None else str(self.knowledge)
        settings = Settings(find_target(self.target).name, "triton", self.precision, self.frozen_weights, self.seed)
        return replace(settings, knowledge=knowledge, backward=self.backward)

    @property
    def models(self) -> Models:
        return Models(self.model, base_url=self.base_url, unconfined=self.unconfined)

    @cached_property
    def cache(self) -> Path:
        return Path(self.cache_dir or platformdirs.user_cache_path("kernelpro") / "modules").absolute()

    def key(self, *subject: object) -> str:
        """For a folder of the cache. A larger budget or time limit continues the search in the same one."""
        card = torch.cuda.get_device_name() if torch.cuda.is_available() else None
        versions = __version__, EDITION, torch.__version__, triton.__version__, sys.version_info[:2]
        terms = self.settings, self.model, self.base_url
        return hashlib.sha256(repr((subject, terms, card, versions)).encode()).hexdigest()[:16]
