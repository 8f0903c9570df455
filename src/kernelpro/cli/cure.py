"""`kernelpro cure`: speculative decoding with local repair."""

from __future__ import annotations

import json
import time
from dataclasses import asdict
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from rich.table import Table

from kernelpro.agents.settings import Limits
from kernelpro.agents.settings import Settings as SearchSettings
from kernelpro.cli.options import AsJson, Budget
from kernelpro.cli.terminal import INTERRUPTED, err, out, plain, print_json, working
from kernelpro.cure.repair import Settings
from kernelpro.records import InputError, how_to_install

if TYPE_CHECKING:
    from kernelpro.cure.benchmark import Arm
    from kernelpro.cure.decoder import Decoder

app = typer.Typer(no_args_is_help=True, help="Speculative decoding that repairs a draft at its least certain token.")

TargetModel = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face causal model: a name or a folder.")]
DraftModel = Annotated[
    str | None, typer.Option("--drafter", metavar="MODEL", help="A smaller model. Default: look drafts up in the text.")
]
Dtype = Annotated[Literal["float32", "bfloat16", "float16"], typer.Option(help="The type that the models run in.")]
NewTokens = Annotated[int, typer.Option("--max-new-tokens", min=1, help="Stop after this many tokens.")]
Block = Annotated[int, typer.Option(help="Tokens on the original path: the last verified one and the draft.")]
NodeBudget = Annotated[int, typer.Option(help="The most nodes in a tree.")]
Margin = Annotated[float, typer.Option(help="A position is fragile if its best logit leads the second by less.")]
Repairs = Annotated[int, typer.Option(help="Fragile positions repaired in each block; 0 drafts without repair.")]
KernelFolder = Annotated[
    Path | None, typer.Option("--kernels", metavar="DIR", help="From `cure kernels`. Default: the PyTorch references.")
]


@app.command()
def generate(
    model: TargetModel,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text to continue.")],
    drafter: DraftModel = None,
    max_new_tokens: NewTokens = 64,
    block: Block = Settings.block,
    node_budget: NodeBudget = Settings.node_budget,
    margin: Margin = Settings.margin,
    repairs: Repairs = Settings.repairs,
    dtype: Dtype = "float32",
    kernels: KernelFolder = None,
    as_json: AsJson = False,
) -> None:
    """Continue a prompt. The text is that of plain greedy decoding."""
    with working(as_json):
        settings = Settings(block, node_budget, margin, repairs)
        decoder, tokenizer = _load(model, drafter, dtype, kernels)
        started = time.perf_counter()
        generation = decoder.generate(_encode(tokenizer, prompt), max_new_tokens, settings)
        ms_per_token = 1000 * (time.perf_counter() - started) / len(generation.tokens)
        text = tokenizer.decode(generation.tokens, skip_special_tokens=True)
    if as_json:
        figures = {"target_passes": generation.target_passes, "accepted_length": generation.accepted_length}
        print_json({"format": 1, "text": text, **figures, "ms_per_token": ms_per_token, **asdict(generation)})
        return
    out.print(plain(text), soft_wrap=True)
    err.print(
        f"{len(generation.tokens)} tokens in {generation.target_passes} target passes, "
        f"accepted length {generation.accepted_length:.2f}, {ms_per_token:.1f} ms per token"
    )


@app.command()
def bench(
    model: TargetModel,
    drafter: DraftModel = None,
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A JSON list of strings. Default: 50 built-in prompts.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use only the first so many prompts.")] = None,
    max_new_tokens: NewTokens = 64,
    block: Block = Settings.block,
    node_budget: NodeBudget = Settings.node_budget,
    sweep: Annotated[
        list[int] | None, typer.Option(metavar="NODES", help="A further node budget; repeat it. Default: two smaller.")
    ] = None,
    margin: Margin = Settings.margin,
    repairs: Repairs = Settings.repairs,
    dtype: Dtype = "float32",
    kernels: KernelFolder = None,
    folder: Annotated[Path, typer.Option("--out", help="Where bench.json and bench.png go.")] = Path("cure-bench"),
    as_json: AsJson = False,
) -> None:
    """Compare the target alone, drafting without repair, and CURE over node budgets and without resynchronisation."""
    with working(as_json):
        settings = Settings(block, node_budget, margin, repairs)
        texts = _read_prompts(prompts)[:limit]
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot write to {folder}: {error.strerror}") from None
        decoder, tokenizer = _load(model, drafter, dtype, kernels)
        from kernelpro.cure.benchmark import compare
        from kernelpro.cure.plot import plot

        def show_progress(done: int) -> None:
            err.print(f"prompt {done} of {len(texts)}")

        budgets = sweep or {block + (node_budget - block) // share for share in (8, 3)} - {block}
        encoded = [_encode(tokenizer, text) for text in texts]
        arms = compare(decoder, encoded, max_new_tokens, settings, list(budgets), show_progress)
        run = {"model": model, "drafter": drafter or "lookup", "dtype": dtype, "device": str(decoder.target.device)}
        result = {"format": 1, **run, "max_new_tokens": max_new_tokens, "settings": asdict(settings)}
        result["arms"] = [asdict(arm) for arm in arms]
        (folder / "bench.json").write_text(json.dumps(result, indent=2) + "\n")
        plot(arms, "{model}, drafted by {drafter} ({dtype}, {device})".format(**run), folder / "bench.png")
    if as_json:
        print_json(result)
    else:
        out.print(_table(arms), plain(f"Figures and plot are in {folder}"), sep="\n")


@app.command("kernels")
def generate_kernels(
    model: TargetModel,
    dtype: Dtype = "float32",
    folder: Annotated[Path, typer.Option("--out", help="Gets one run folder for each kernel.")] = Path("cure-kernels"),
    budget: Budget = Limits.budget,
    as_json: AsJson = False,
) -> None:
    """Optimise the five verification kernels at a model's sizes, for --kernels. The same command resumes."""
    with working(as_json):
        decoder, _ = _load(model, None, dtype, None)
        from kernelpro.api.optimize import optimize_file
        from kernelpro.cure.kernels import sizes_for

        results = {}
        for name, sizes in sizes_for(decoder.target).items():
            err.print(f"optimising cure:{name}")
            results[name], _ = optimize_file(f"cure:{name}", SearchSettings(sizes=sizes), Limits(budget), folder / name)
            if results[name].ending == "interrupted":
                raise typer.Exit(INTERRUPTED)
    if as_json:
        print_json({"format": 1, "kernels": {name: asdict(result) for name, result in results.items()}})
    else:
        for name, result in results.items():
            figures = f", {result.time_ms:.4f} ms ({result.timing})" if result.time_ms else ""
            out.print(f"{name}: {result.status}{figures}")
    raise typer.Exit(0 if all(result.verified_on for result in results.values()) else 1)


def _load(model: str, drafter: str | None, dtype: str, kernels: Path | None) -> tuple[Decoder, Any]:
    if not (find_spec("transformers") and find_spec("matplotlib")):
        raise InputError(f"CURE needs transformers and matplotlib: {how_to_install('cure')}")
    from kernelpro.cure.kernels import load_kernels
    from kernelpro.cure.pretrained import load_decoder

    decoder, tokenizer = load_decoder(model, drafter, dtype)
    if kernels:
        generated = load_kernels(kernels, decoder.target)
        if decoder.target.device.type == "cuda":
            decoder.kernels = generated
        else:
            err.print("There is no GPU, so the PyTorch references run in place of the generated kernels.")
    return decoder, tokenizer


def _encode(tokenizer: Any, text: str) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("a prompt is not valid UTF-8 text") from None
    return tokenizer.encode(text, verbose=False)


def _read_prompts(path: Path | None) -> list[str]:
    try:
        prompts = json.loads((path or files("kernelpro.cure") / "prompts.json").read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} as JSON: {error}") from None
    if not (isinstance(prompts, list) and prompts and all(isinstance(prompt, str) and prompt for prompt in prompts)):
        raise InputError(f"{path} must hold a JSON list of prompts, each a string that is not empty")
    return prompts


def _table(arms: list[Arm]) -> Table:
    table = Table("decoding", box=None)
    for heading in ("budget", "accepted", "passes", "ms/token", "same text"):
        table.add_column(heading, justify="right")
    for arm in arms:
        figures = (arm.node_budget, f"{arm.accepted_length:.3f}", arm.target_passes, f"{arm.ms_per_token:.1f}")
        table.add_row(arm.name, *map(str, figures), f"{arm.identical}/{arm.prompts}")
    return table
