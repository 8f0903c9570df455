"""The chat's terminal: a prompt that stays below whatever the search and the model print."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.patch_stdout import patch_stdout
from pydantic import TypeAdapter
from rich.syntax import Syntax

from kernelpro.agents.chat import Chat, Screen, checkpoints
from kernelpro.agents.settings import Settings
from kernelpro.api.folder import DEFAULT_PARENT, holding
from kernelpro.api.run import Progress
from kernelpro.api.workbench import Opening, Workbench
from kernelpro.cli import slash
from kernelpro.cli.progress import describe
from kernelpro.cli.terminal import out, plain
from kernelpro.llm.messages import Fault, ModelTool, ToolCall
from kernelpro.llm.meter import Halt
from kernelpro.llm.model import LanguageModel, RoleModels
from kernelpro.records import InputError

DATABASE = "chat.db"
OPENING = TypeAdapter(Opening)
NO_MODEL = "There is no model to answer: start with --model, or use the slash commands, which /help lists."
TYPED = "I typed"  # begins what the model is told of a slash command


class ChatTerminal:
    def __init__(
        self, settings: Settings, role_models: RoleModels, talker: LanguageModel | None, unconfined: bool = False
    ) -> None:
        self._settings, self._role_models, self._talker = settings, role_models, talker
        self._bench = Workbench(settings, "chat", role_models, self._on_progress, self._on_search_end, unconfined)
        self._unfinished_line = ""  # of the reply that is streaming
        self._prompt: PromptSession[str] | None = None

    def hold(self, op: Path | None, folder: Path | None) -> None:
        """The conversation is kept in the run's folder or, if no op is given, in `folder` or runs/."""
        with closing(self._bench), ExitStack() as stack:
            if op:
                with out.status("Opening the op"):
                    self._bench.open(Opening(str(op), self._settings, str(folder) if folder else None))
            path = (self._bench.run.folder if op else folder or DEFAULT_PARENT) / DATABASE
            refusal = f"another chat is using {path}: give an op, or another --out"
            stack.enter_context(holding(path.with_name(f".{DATABASE}-lock"), refusal))
            screen = Screen(self._stream, self._on_call, self._notice)
            tools = [ModelTool(verb) for verb in self._bench.verbs()]
            self._chat = Chat(stack.enter_context(checkpoints(path)), self._talker, tools, screen)
            self._guarded(self._resume)
            for line in self._lines():
                if line.strip():
                    self._guarded(lambda: self._turn(line.strip()))  # noqa: B023

    def _resume(self) -> None:
        messages = self._chat.messages
        if replies := [message.text for message in messages if message.role == "assistant" and message.text]:
            self._notice(f"Resumed a conversation of {len(messages)} messages; /new forgets it. The last reply:")
            show(replies[-1])
        self._notice(f"{f'Talking to {self._talker.name}' if self._talker else 'No model'}. /help lists the commands.")
        if not self._bench.opening and (opened := self._chat.opened):
            self._bench.open(OPENING.validate_json(opened))
        if self._bench.opening:
            show(self._bench.status())
            if not messages:
                self._introduce()

    def _introduce(self) -> None:
        self._chat.aside(f"This op is open:\n{self._bench.run.problem.source}\n{self._bench.status()}")

    def _lines(self) -> Iterator[str]:
        """From a pipe, a search that the last line began is seen through."""
        if not sys.stdin.isatty():
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace")  # type: ignore[union-attr]
            for line in sys.stdin:
                if line.strip() == "/quit":
                    return
                yield line
            yield "/wait" if self._bench.is_searching else ""
            return
        asked = [m.text for m in self._chat.messages if m.role == "user" and "\n" not in m.text]
        self._prompt = PromptSession(
            "> ",
            history=InMemoryHistory(asked),
            completer=WordCompleter(list(slash.COMMANDS), sentence=True),
            complete_while_typing=False,
            bottom_toolbar=self._toolbar,
            refresh_interval=1,
        )
        while True:
            try:
                with patch_stdout(raw=True):
                    line = self._prompt.prompt()
            except KeyboardInterrupt:
                line = "/stop" if self._bench.is_searching else ""
            except EOFError:
                return
            if line.strip() == "/quit":
                return
            yield line

    def _turn(self, line: str) -> None:
        if line.startswith("/"):
            own = {"/help": slash.help_text, "/new": self._forget, "/cost": self._cost}
            answer = slash.run_command(line, self._bench, own)
            if line != "/stop" or answer.startswith("No search"):  # else the search has just said so itself
                show(answer)
            if line not in own:
                self._chat.aside(f"{TYPED} {line} and got:\n{answer}")
        elif self._talker:
            self._chat.say(line)
        else:
            self._notice(NO_MODEL)

    def _guarded(self, action: Callable[[], None]) -> None:
        """Whatever goes wrong in one turn, there is another."""
        try:
            action()
        except (InputError, Fault, Halt) as error:
            self._notice(f"error: {error}", "red")
        except KeyboardInterrupt:
            self._notice("Interrupted.")
            if self._bench.opening:
                self._bench.stop_search()
                self._bench.run.evaluator.cancel()
        self._end_line()
        if self._bench.opening:
            self._chat.remember_opened(OPENING.dump_json(self._bench.opening).decode())

    def _forget(self) -> str:
        self._chat.forget()
        if self._bench.opening:
            self._introduce()
        return "The conversation is forgotten."

    def _cost(self) -> str:
        return str(self._role_models.meter.spent)

    def _toolbar(self) -> str:
        if not self._bench.opening:
            return "no op is open: /open OP.PY"
        run = self._bench.run
        parts = [run.problem.name, f"{len(run.nodes)} candidates"]
        if (best := run.best()) and best.measurement:
            parts.append(f"best #{best.id}, {best.measurement.time_ms:.4g} ms {best.measurement.timing}")
        return " | ".join(parts + ["searching; Ctrl-C stops"] * self._bench.is_searching)

    def _stream(self, text: str) -> None:
        if text:
            out.print(plain(text), end="", soft_wrap=True)
            self._unfinished_line = text.rpartition("\n")[2]

    def _end_line(self) -> None:
        if self._unfinished_line:
            self._unfinished_line = ""
            out.print()

    def _notice(self, text: str, style: str = "dim") -> None:
        self._end_line()
        out.print(plain(text, style), soft_wrap=True)

    def _on_call(self, call: ToolCall) -> None:
        self._notice(f"{call.name} {call.arguments[:100]}")

    def _on_progress(self, progress: Progress) -> None:
        if progress.node:
            self._end_line()
            out.print(describe(progress.node, progress.node == progress.best), soft_wrap=True)

    def _on_search_end(self, outcome: str) -> None:
        self._notice(outcome, "bold")


def show(text: str) -> None:
    """Plain text, except that fenced code is coloured."""
    prose, _, rest = text.partition("\n```")
    out.print(plain(prose), soft_wrap=True)
    if rest:
        language, _, rest = rest.partition("\n")
        code, _, after = rest.partition("\n```")
        coloured = Syntax("", language.strip("`") or "text", theme="ansi_dark").highlight(plain(code).plain)
        out.print(coloured, end="", soft_wrap=True)
        if after.strip("`\n"):
            show(after.lstrip("`"))
