"""The `kernelpro` command. Each name in `COMMANDS` is a module here with a `command` function or a Typer `app`.

All of them are imported for `--help`, so they import torch and the API inside their functions.
"""

from __future__ import annotations

import atexit
import gc
import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from kernelpro.records import InputError
from kernelpro.version import __version__

COMMANDS = ("optimize", "check", "tune", "profile", "bench", "compare", "chat", "mcp", "knowledge", "cure", "doctor")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"kernelpro {__version__}")
        raise typer.Exit


def build_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

    @app.callback()
    def kernelpro(
        version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
    ) -> None:
        """Turn a PyTorch op into faster, readable, verified GPU kernels."""

    for name in COMMANDS:
        module = import_module(f"kernelpro.cli.{name}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command(name, cls=getattr(module, "Command", None))(module.command)
    return app


def main() -> None:
    # Importing torch makes a million lasting objects; collecting among them slows both the start and the exit.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    try:
        build_app()(prog_name="kernelpro")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        sys.stdout.flush()
        os.dup2(2, 1)  # whatever the op prints at exit must not follow the JSON
