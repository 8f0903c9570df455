"""`kernelpro knowledge`: look into the base, add to it and tidy it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Table

from kernelpro.cli.options import AsJson
from kernelpro.cli.terminal import err, out, plain, print_json, working
from kernelpro.records import InputError

if TYPE_CHECKING:
    from kernelpro.knowledge.database import Base, Stored

app = typer.Typer(help="The knowledge base that runs learn from and add to.", no_args_is_help=True)

BasePath = Annotated[str | None, typer.Option("--knowledge", metavar="PATH", help="The base. Default: your own.")]
OnlyTarget = Annotated[str | None, typer.Option("--target", help="Only entries for this chip.")]


def _open(path: str | None) -> Base:
    from kernelpro.knowledge.admission import open_base

    if path == "off":
        raise InputError("--knowledge off is for runs; this command needs a base")
    return open_base(path)


def _summary(stored: Stored) -> dict[str, Any]:
    entry = stored.entry
    return {
        "id": stored.id,
        "name": entry.name,
        "origin": stored.origin,
        "active": stored.active,
        "triggers": entry.triggers.model_dump(),
        "reason": entry.reason,
        "artefact": "moves" if entry.moves else "code",
        "uses": stored.effects,
    }


def _arbiter(name: str, base_url: str | None) -> Callable[[str], str]:
    from kernelpro.llm.choice import Models
    from kernelpro.llm.messages import Fault, Message, Request
    from kernelpro.llm.meter import Halt, Meter
    from kernelpro.llm.model import LanguageModel

    model = LanguageModel(name, base_url, Models(name, base_url=base_url), Meter(None, None))

    def ask(prompt: str) -> str:
        request = Request("You keep a knowledge base tidy.", (Message("user", prompt),), reply_tokens=2000)
        try:
            return model.ask(request).message.text
        except (Fault, Halt) as error:
            raise InputError(f"{error}; nothing was changed") from None

    return ask


def _say(text: str, style: str = "") -> None:
    out.print(plain(text, style), soft_wrap=True)


@app.command("list")
def list_entries(
    target: OnlyTarget = None,
    retired: Annotated[bool, typer.Option("--all", help="Pruned and merged entries too.")] = False,
    knowledge: BasePath = None,
    as_json: AsJson = False,
) -> None:
    """The entries, with how often each helped and harmed."""
    from kernelpro.hardware import load_target
    from kernelpro.knowledge.entry import names_of

    with working(as_json):
        names = set(names_of(load_target(target))) if target else None
        base = _open(knowledge)
        entries = [s for s in base.entries(inactive_too=retired) if not names or names & set(s.entry.triggers.targets)]
        digest, _ = base.digest()
    if as_json:
        print_json({"base": str(base.path), "digest": digest, "entries": [_summary(stored) for stored in entries]})
        return
    table = Table("id", "name", "targets", "findings", "artefact", "origin", "helped", "harmed", box=None)
    for column in table.columns:
        column.overflow = "fold"
    for stored in entries:
        triggers, origin = stored.entry.triggers, stored.origin if stored.active else "retired"
        cells = (stored.id, stored.entry.name, " ".join(triggers.targets), " ".join(triggers.findings))
        table.add_row(*map(plain, (*cells, _summary(stored)["artefact"], origin, stored.helped, stored.harmed)))
    out.print(table)
    _say(f"{len(entries)} entries in {base.path} ({digest})", "dim")


@app.command()
def show(
    name: Annotated[str, typer.Argument(help="Or its id.")], knowledge: BasePath = None, as_json: AsJson = False
) -> None:
    """One entry in full."""
    with working(as_json):
        stored = _open(knowledge).find(name)
    if as_json:
        print_json(_summary(stored) | stored.entry.model_dump())
        return
    _say(stored.entry.as_text())
    for kind, words in stored.entry.triggers:
        if words:
            _say(f"{kind}: {', '.join(words)}")
    uses = ", ".join(f"{effect} {count}" for effect, count in stored.effects.items()) or "never used"
    _say(f"{stored.origin}{'' if stored.active else ', retired'}; {uses}")
    _say(f"Checked with --precision {stored.entry.check.precision} on:\n{stored.entry.check.op}", "dim")


@app.command(context_settings={"ignore_unknown_options": True})
def search(
    text: Annotated[list[str], typer.Argument(help="Words, API names or an error message.")],
    target: OnlyTarget = None,
    knowledge: BasePath = None,
    as_json: AsJson = False,
) -> None:
    """The six entries that fit best."""
    from kernelpro.hardware import load_target
    from kernelpro.knowledge.embedding import sentence_model
    from kernelpro.knowledge.retrieval import NO_MODEL, Query, Retriever

    with working(as_json):
        chip, base, model = load_target(target) if target else None, _open(knowledge), sentence_model(download=True)
        if model is None:
            err.print(plain(NO_MODEL, "yellow"), soft_wrap=True)
        hits = Retriever(base, model).search(Query.of_text(" ".join(text)), chip)
    if as_json:
        found = [_summary(hit.stored) | {"score": hit.score, "ranks": hit.ranks} for hit in hits]
        print_json({"sentence_model": model and model.name, "entries": found})
        return
    for hit in hits:
        ranks = ", ".join(f"{axis} rank {rank}" for axis, rank in hit.ranks.items())
        _say(f"{hit.stored.entry.name} ({', '.join(hit.stored.entry.triggers.targets)}; {ranks})", "bold")
        _say(f"  {hit.stored.entry.reason}")
    if not hits:
        _say("No entry matches.")


@app.command("import")
@app.command("add")
def add(
    file: Annotated[Path, typer.Argument(help="One entry or several, as TOML or JSON.")],
    knowledge: BasePath = None,
    as_json: AsJson = False,
) -> None:
    """Execute a file's entries, and add them if all pass."""
    from kernelpro.knowledge.admission import admit
    from kernelpro.knowledge.entry_files import read_entries

    with working(as_json):
        entries = read_entries(file)
        added = admit(_open(knowledge), entries, f"add {file.name}")
    if as_json:
        print_json({"added": [entry.name for entry in added], "known": len(entries) - len(added)})
    else:
        _say(f"{len(added)} passed and added, {len(entries) - len(added)} known already")


@app.command()
def export(
    file: Annotated[Path | None, typer.Argument(help="Default: standard output.")] = None, knowledge: BasePath = None
) -> None:
    """Write the active entries as JSON. Those learnt from runs hold the source of your ops."""
    from kernelpro.knowledge.entry_files import as_json, is_json
    from kernelpro.report.files import write_text

    base = _open(knowledge)
    entries = [stored.entry for stored in base.entries()]
    if file is None:
        print(as_json(entries), end="")
        return
    if not is_json(file) or (file.exists() and file.samefile(base.path)):
        raise InputError(f"will not export to {file}: give a new file's name, ending in .json")
    write_text(file, as_json(entries))
    _say(f"{len(entries)} entries written to {file}")


@app.command()
def distill(
    recheck: Annotated[
        bool, typer.Option("--recheck", help="Execute every entry again, not only the suspect.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would change.")] = False,
    model: Annotated[str | None, typer.Option(metavar="PROVIDER:NAME", help="Let it settle conflicts.")] = None,
    base_url: Annotated[str | None, typer.Option(metavar="URL", help="The model's server.")] = None,
    knowledge: BasePath = None,
    as_json: AsJson = False,
) -> None:
    """Prune entries that did harm or no longer pass, and merge duplicates."""
    from kernelpro.knowledge import distillation

    with working(as_json):
        base = _open(knowledge)
        ask = _arbiter(model, base_url) if model else None
        result = distillation.distill(base, distillation.failing(base, everything=recheck), ask, dry_run=dry_run)
    if as_json:
        print_json(asdict(result))
        return
    for name, reason in result.pruned.items():
        _say(f"pruned {name}: {reason}")
    for name, others in result.merged.items():
        _say(f"merged {', '.join(others)} into {name}")
    for first, second in result.conflicts:
        _say(f"kept both {first} and {second}, which answer the same triggers differently")
    _say(f"`kernelpro knowledge undo {result.change}` takes this back." if result.change else "Nothing was changed.")


@app.command()
def log(knowledge: BasePath = None, as_json: AsJson = False) -> None:
    """Every change to the base."""
    with working(as_json):
        changes = _open(knowledge).changes()
    if as_json:
        print_json({"changes": changes})
        return
    for change in changes:
        _say(f"{change.id}  {change.at} UTC  {change.what}{' (undone)' if change.undone else ''}")


@app.command()
def undo(
    change: Annotated[int | None, typer.Argument(min=1, max=2**62, help="From `log`. Default: the latest.")] = None,
    knowledge: BasePath = None,
    as_json: AsJson = False,
) -> None:
    """Take back a change."""
    with working(as_json):
        undone = _open(knowledge).undo(change)
    if as_json:
        print_json(undone)
    else:
        _say(f"undone: {undone.id} {undone.what}")
