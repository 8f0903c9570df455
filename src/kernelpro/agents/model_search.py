"""Who works when a run has models: the built-in coder lays the ground, and the model builds on it."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from kernelpro.agents.coder import Coder
from kernelpro.agents.critic import Critic
from kernelpro.agents.draft import Toolkit
from kernelpro.agents.exchanges import Exchanges, ModelConnection
from kernelpro.agents.model_coder import ModelCoder
from kernelpro.agents.model_critic import ModelCritic
from kernelpro.agents.settings import MOST_JOBS, Limits
from kernelpro.agents.workflow import Ending
from kernelpro.llm.meter import Halt
from kernelpro.records import Finding

if TYPE_CHECKING:
    from kernelpro.llm.model import RoleModels

Stretch = Callable[[Limits, Coder | None, Critic, float], Ending]  # searches; a coder of None is the built-in one

BUILT_IN_SHARE = 1 / 3  # of the budget and of the time; its candidates are free


class ModelSearch:
    """One search with language models. Each role has its own line, so that the coder can outlast the critic."""

    def __init__(
        self, role_models: RoleModels, toolkit: Toolkit, exchanges: Exchanges, note: Callable[[Finding], None]
    ) -> None:
        self._role_models, self._toolkit, self._note = role_models, toolkit, note
        self._coder_line = ModelConnection("coder", exchanges, partial(self._report, "The search ended early"))
        self._critic_line = ModelConnection(
            "critic", exchanges, partial(self._report, "The rules took over from the critic")
        )

    def work(
        self, stretch: Stretch, limits: Limits, rules: Critic, moves: Mapping[str, str], deadline: float
    ) -> Ending:
        role_models = self._role_models
        critic = (
            ModelCritic(role_models.critic, self._critic_line, self._toolkit.task, rules, moves)
            if role_models.critic
            else rules
        )
        try:
            if role_models.coder is None:
                return stretch(limits, None, critic, deadline)
            if not role_models.alone:
                now, share = time.monotonic(), max(1, int(BUILT_IN_SHARE * limits.budget))
                stretch(replace(limits, budget=share), None, rules, now + BUILT_IN_SHARE * (deadline - now))
            coder = ModelCoder(role_models.coder, self._coder_line, self._toolkit, self._note, role_models.tools)
            waiting_on_replies = replace(limits, jobs=limits.jobs or MOST_JOBS)  # which takes no core
            ending = stretch(waiting_on_replies, coder, critic, deadline)
            halt = self._coder_line.halt
            return halt.ending if halt and ending == "exhausted" else ending
        finally:
            self.stop()

    def stop(self) -> None:
        self._coder_line.hang_up()
        self._critic_line.hang_up()

    def _report(self, effect: str, halt: Halt) -> None:
        fix = "Raise the limit" if halt.ending == "spend-limit" else "Wait for the provider, or name another model"
        self._note(Finding(halt.ending, "warning", f"{effect}: {halt}", f"{fix}; the same command resumes."))
