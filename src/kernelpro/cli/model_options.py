"""The options that choose models, which `optimize`, `bench` and `chat` share."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from kernelpro.cli.options import Unconfined
from kernelpro.cli.terminal import working
from kernelpro.llm.choice import Effort, Models
from kernelpro.records import InputError

NAME = "PROVIDER:NAME"


def _models(
    model: Annotated[
        str | None, typer.Option(metavar=NAME, help="Let anthropic:NAME or openai:NAME write kernels too.")
    ] = None,
    base_url: Annotated[str | None, typer.Option(metavar="URL", help="Ollama, llama.cpp, vLLM or a gateway.")] = None,
    critic_model: Annotated[
        str | None, typer.Option(metavar=f"{NAME}|rules", help="Default: --model. rules costs nothing.")
    ] = None,
    critic_base_url: Annotated[str | None, typer.Option(metavar="URL", help="Default: --base-url.")] = None,
    model_only: Annotated[bool, typer.Option("--model-only", help="Leave out the built-in coder.")] = False,
    max_cost: Annotated[float | None, typer.Option(metavar="DOLLARS", help="Stop before a run costs more.")] = None,
    max_tokens: Annotated[int | None, typer.Option(metavar="N", help="Stop before a run uses more.")] = None,
    price: Annotated[
        str | None, typer.Option(metavar="IN,OUT", help="Dollars a million tokens, for a model with no listed price.")
    ] = None,
    reply_tokens: Annotated[int, typer.Option(metavar="N", help="The longest reply.")] = Models.reply_tokens,
    effort: Annotated[Effort | None, typer.Option(help="How hard --model reasons. Default: its own choice.")] = None,
    thinking: Annotated[
        str | None, typer.Option(metavar="adaptive|disabled|TOKENS", help="Thinking, for Anthropic's models.")
    ] = None,
    no_tools: Annotated[bool, typer.Option("--no-tools", help="The coder answers without testing first.")] = False,
    unconfined: Unconfined = False,
) -> Models:
    rates = _parse_price(price) if price is not None else None
    mode: Any = int(thinking) if thinking and thinking.isdecimal() else thinking
    return Models(
        model,
        critic_model,
        base_url,
        critic_base_url,
        max_cost,
        max_tokens,
        rates,
        reply_tokens,
        model_only,
        unconfined,
        effort,
        mode,
        not no_tools,
    )


def _parse_price(text: str) -> tuple[float, float]:
    try:
        read, written = map(float, text.split(","))
    except ValueError:
        raise InputError(f"--price {text}: expected dollars a million tokens as IN,OUT, such as 3,15") from None
    return read, written


def with_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Typer sees the options above in place of the command's `models` parameter."""
    own, added = inspect.signature(command, eval_str=True), inspect.signature(_models, eval_str=True).parameters

    @wraps(command, assigned=("__name__", "__doc__"))
    def wrapper(**options: Any) -> None:
        with working(options.get("as_json", False)):
            models = _models(**{name: options.pop(name) for name in added})
            if models.base_url and not (models.roles or options.get("chat_model")):
                raise InputError("--base-url needs a model, such as --model openai:NAME")
        command(**options, models=models)

    kept = [parameter for parameter in own.parameters.values() if parameter.name != "models"]
    wrapper.__signature__ = own.replace(parameters=[*kept, *added.values()])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in (*kept, *added.values())}
    return wrapper
