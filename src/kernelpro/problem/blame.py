"""Turn a failure or a hang in the user's code into one message that names their line."""

from __future__ import annotations

import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from unittest.mock import patch

from kernelpro.intercept.patching import SharedPatch
from kernelpro.records import InputError

PATIENCE_S = 60.0
_NO_ARGUMENTS = SharedPatch(lambda: patch.object(sys, "argv", sys.argv[:1]))  # so argparse gives an op its defaults


class _Hang(BaseException):
    """Not an Exception, so that a `try` in the user's loop does not swallow it."""


def user_line(error: BaseException, path: Path) -> str:
    """The deepest line of the op file, or of a file beside it, that `error` passed through."""
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename).parent == path.parent
    ]
    return f"{Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else path.name


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}".removesuffix(": ")


@contextmanager
def blaming(path: Path, doing: str, patience_s: float | None = None) -> Iterator[None]:
    """Run the user's code; `doing` completes "... raised", as in "get_inputs()"."""
    patience_s = patience_s or PATIENCE_S
    try:
        with _alarm(patience_s), _NO_ARGUMENTS:
            yield
    except InputError:
        raise
    except _Hang as hang:
        raise InputError(f"{user_line(hang, path)}: {doing} did not finish within {patience_s:g} s") from None
    except (Exception, SystemExit) as error:
        raise InputError(f"{user_line(error, path)}: {doing} raised {first_line(error)}") from error


@contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread() or signal.getitimer(signal.ITIMER_REAL)[0]:
        yield
        return

    def ring(number: int, frame: FrameType | None) -> None:
        raise _Hang

    previous = signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
