"""Which models the user chose, and what they may spend."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, get_args
from urllib.parse import urlsplit

from kernelpro.records import InputError

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Thinking = Literal["adaptive", "disabled"] | int  # or a budget of tokens

LEAST_THINKING = 1024
KEY_VARIABLES = {"anthropic": "ANTHROPIC_API_KEY", "openai": "OPENAI_API_KEY"}
RULES = "rules"  # as a critic: the built-in one, which costs nothing


@dataclass(frozen=True)
class Models:
    """Names are `anthropic:NAME` or `openai:NAME`. All of this may change when a run resumes."""

    coder: str | None = None  # None: the built-in coder alone
    critic: str | None = None  # None: the coder's model
    base_url: str | None = field(default=None, repr=False)  # it may hold a password
    critic_base_url: str | None = field(default=None, repr=False)  # None: `base_url`
    max_cost: float | None = None  # US dollars
    max_tokens: int | None = None  # read and written
    price: tuple[float, float] | None = None  # dollars a million tokens, in and out, of a model with no listed price
    reply_tokens: int = 16_000
    alone: bool = False  # the built-in coder writes nothing, as when models are compared
    unconfined: bool = False  # its code may run where the sandbox cannot confine files or the network
    effort: Effort | None = None  # of the coder's model; None: its own default
    thinking: Thinking | None = None  # the same, for Anthropic's models
    tools: bool = True  # the coder may test and inspect a kernel before it answers

    def __post_init__(self) -> None:
        for name in self.roles.values():
            provider_of(name)
        for url in (self.base_url, self.critic_base_url):
            if url is not None and not _is_http(url):
                raise InputError("--base-url must be a URL such as http://localhost:8080/v1")
        limits = {"max-cost": self.max_cost, "max-tokens": self.max_tokens, "reply-tokens": self.reply_tokens}
        for option, value in limits.items():
            if value is not None and not value > 0:
                raise InputError(f"--{option} must be more than 0, not {value}")
        if self.price and not all(0 <= rate < float("inf") for rate in self.price):
            raise InputError("--price must be two numbers of 0 or more")
        if self.alone and not self.coder:
            raise InputError("--model-only needs --model")
        if self.effort not in (None, *get_args(Effort)):
            raise InputError(f"unknown effort {self.effort!r}; choose from {', '.join(get_args(Effort))}")
        is_budget = isinstance(self.thinking, int) and LEAST_THINKING <= self.thinking < self.reply_tokens
        if not is_budget and self.thinking not in (None, "adaptive", "disabled"):
            tokens = f"a number of tokens from {LEAST_THINKING} that is under --reply-tokens"
            raise InputError(f"--thinking must be adaptive, disabled or {tokens}")
        if self.thinking and self.coder and provider_of(self.coder) != "anthropic":
            raise InputError("--thinking is for Anthropic's models; for this one, give --effort")

    @property
    def roles(self) -> dict[str, str]:
        named = {"coder": self.coder, "critic": None if self.critic == RULES else self.critic or self.coder}
        return {role: name for role, name in named.items() if name is not None}


def provider_of(name: str) -> str:
    provider, _, model = name.partition(":")
    if provider not in KEY_VARIABLES or not model.strip():
        raise InputError(
            f"{name!r} names no model: write anthropic:NAME or openai:NAME. "
            "For Ollama, llama.cpp or vLLM, write openai:NAME and give --base-url"
        )
    return provider


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and url.isprintable()
    except ValueError:
        return False
