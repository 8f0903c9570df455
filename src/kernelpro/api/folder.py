"""A run's folder: which one, whether it may be used, and that only one process uses it."""

from __future__ import annotations

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from kernelpro.agents.settings import Settings
from kernelpro.problem import dependencies
from kernelpro.records import InputError
from kernelpro.report.files import write_text, writing
from kernelpro.search.store import RunStore

DATABASE, KERNEL, UNVERIFIED, RESULT, REPORT = "run.db", "kernel.py", "unverified.py", "result.json", "report.html"
OUTPUTS = (KERNEL, UNVERIFIED, RESULT, REPORT)
OP_FILE = "op.py"  # kept by a run of a benchmark's definition
SCRATCH, LOCK = ".kernelpro-scratch", ".kernelpro-lock"
FLOOR_BUDGET, DEPENDENCIES = "floor_budget", "dependencies"
DEFAULT_PARENT = Path("runs")


@dataclass(frozen=True)
class Identity:
    """Two commands continue the same run only if all but `name` and `op_folder` is equal."""

    name: str
    op_digest: str
    start_digest: str | None
    gpu: str | None
    settings: Settings
    op_folder: str = ""

    def differences(self, earlier: Identity) -> list[str]:
        found = changed_settings(self.settings, earlier.settings)
        if self.op_digest != earlier.op_digest and self.settings.sizes == earlier.settings.sizes:
            same_name = self.name == earlier.name
            found.append(f"another version of {self.name}" if same_name else f"another op, {earlier.name}")
        if self.start_digest != earlier.start_digest:
            found.append("another --start kernel" if earlier.start_digest else "no --start kernel")
        if self.gpu != earlier.gpu:
            found.append(f"times from {earlier.gpu or 'a machine with no GPU'}")
        return found


def changed_settings(settings: Settings, earlier: Settings) -> list[str]:
    now = asdict(settings)
    return [
        f"{name} {value!r} instead of {now[name]!r}" for name, value in asdict(earlier).items() if value != now[name]
    ]


def refusal(folder: Path, identity: Identity) -> str | None:
    """Why writing this run to `folder` would overwrite something, if it would."""
    if folder.exists() and not folder.is_dir():
        return "is a file"
    store = RunStore(folder / DATABASE)
    if earlier := store.fact("identity", Identity):
        changed = changed_dependencies(store, Path(identity.op_folder))
        differences = identity.differences(earlier) or [f"another version of {name}" for name in changed]
        return f"holds a run with {'; '.join(differences)}" if differences else None
    present = [name for name in OUTPUTS if (folder / name).exists()]
    return f"already holds {' and '.join(present)}, and no run to resume" if present else None


def changed_dependencies(store: RunStore, op_folder: Path) -> list[str]:
    return dependencies.changed(store.fact(DEPENDENCIES, dict[str, str]) or {}, op_folder)


def deliver(folder: Path, name: str, source: str | None, ours: Collection[str]) -> str:
    """Write `source` as `name`, or remove that file if there is none. Returns the name that it was given.

    A file that holds none of the sources in `ours` has been edited, and stays. The next free name is used instead.
    """
    known = {b"", *(text.encode(errors="backslashreplace") for text in ours)}
    for number in count(1):
        path = folder / (name if number == 1 else f"{Path(name).stem}_{number}{Path(name).suffix}")
        with writing(path):
            if not path.exists() or path.read_bytes() in known:
                break
    if source is None:
        path.unlink(missing_ok=True)
    else:
        write_text(path, source)
    return path.name


def floor_budget(store: RunStore) -> int:
    """The budget of the search that ended at the hardware's floor; 0 if none has."""
    return store.fact(FLOOR_BUDGET, int) or 0


def default_folder(identity: Identity) -> Path:
    """runs/NAME, or the first of runs/NAME-2, -3... that is free or holds this run."""
    folders = (DEFAULT_PARENT / (identity.name + (f"-{n}" if n > 1 else "")) for n in count(1))
    return next(folder for folder in folders if not refusal(folder, identity))


@contextmanager
def claimed(folder: Path, identity: Identity) -> Iterator[Path]:
    """Hold `folder` for this run, and yield a scratch folder inside it."""
    _refuse_uncapturable(folder, identity)
    with locked(folder):
        _refuse_uncapturable(folder, identity)  # another run may have come and gone meanwhile
        scratch = folder.absolute() / SCRATCH
        shutil.rmtree(scratch, ignore_errors=True)
        with writing(folder):
            scratch.mkdir(exist_ok=True)
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """A folder that was made for nothing is removed again."""
    is_new = not folder.exists()
    with holding(folder / LOCK, f"another kernelpro is working in {folder}: wait for it, or give another --out"):
        try:
            yield
        finally:
            if is_new and all(path.name == LOCK for path in folder.iterdir()):
                shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def holding(path: Path, refusal: str) -> Iterator[None]:
    """Lock a file, or raise `refusal` at once. The system drops the lock when its holder dies."""
    lock = FileLock(path, timeout=0)
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(refusal) from None
    try:
        yield
    finally:
        lock.release()


def _refuse_uncapturable(folder: Path, identity: Identity) -> None:
    with writing(folder):
        reason = refusal(folder, identity)
    if reason:
        raise InputError(f"{folder} {reason}. Nothing was changed: give another --out, or delete it")
