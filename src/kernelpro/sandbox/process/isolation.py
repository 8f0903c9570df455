"""Confine a process by Linux's own means: namespaces, Landlock, seccomp and resource limits."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import platform
import resource
import signal
import socket
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Means = Literal["pid-namespace", "network-namespace", "seccomp", "landlock"]
ALL_MEANS: tuple[Means, ...] = ("pid-namespace", "network-namespace", "seccomp", "landlock")

SYSTEM_FILES = (
    *(
        "/usr",
        "/bin",
        "/sbin",
        "/lib",
        "/lib32",
        "/lib64",
        "/nix/store",
        "/run/nvidia",
        "/sys",
        "/proc",
        "/dev/random",
        "/dev/urandom",
    ),
    *(f"/etc/{name}" for name in ("ld.so.cache", "ld.so.conf", "ld.so.conf.d", "alternatives", "localtime")),
    *(f"/etc/{name}" for name in ("passwd", "group", "nsswitch.conf", "os-release")),
)
DEVICES = ("null", "zero", "full", "nvidia*", "dxg")
LARGEST_FILE_BYTES = 1 << 30

_NEWNS, _NEWIPC, _NEWUSER, _NEWPID, _NEWNET = 0x20000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
_RDONLY, _NOSUID_NODEV_NOEXEC, _REMOUNT, _BIND, _RECURSIVE_PRIVATE, _DETACH = 1, 14, 32, 4096, 0x44000, 2
_SET_PDEATHSIG, _SET_SECCOMP, _SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVS = 1, 22, 36, 38
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _TRUNCATE = 1, 2, 4, 8, 1 << 14
_MAKE_DEVICE = 1 << 6 | 1 << 11
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
# By machine: its audit number, then the system call numbers of socket, connect, io_uring_setup and ioctl.
_SYSTEM_CALLS = {"x86_64": (0xC000003E, 41, 42, 425, 16), "aarch64": (0xC00000B7, 198, 203, 425, 29)}
# Landlock lets a process change the mode, owner, times and attributes of any file, and truncate it before Linux 6.2.
_NEW_METADATA_CALLS = (452, 463, 466, 469)  # fchmodat2, setxattrat, removexattrat, file_setattr
_METADATA_CALLS = {
    "x86_64": (90, 91, 268, 92, 93, 94, 260, 132, 235, 261, 280, 188, 189, 190, 197, 198, 199, 76),
    "aarch64": (52, 53, 54, 55, 88, 5, 6, 7, 14, 15, 16, 45),
}
# FS_IOC_SETFLAGS, FS_IOC_FSSETXATTR, FS_IOC_SETVERSION and FS_IOC_ENABLE_VERITY, which a file open for reading takes.
_METADATA_REQUESTS = (0x40086602, 0x401C5820, 0x40087602, 0x40806685)

_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Confinement:
    folder: Path  # the working directory, and the only place that may be written
    means: tuple[Means, ...] = ()
    readable: tuple[Path, ...] = ()  # beside the system's own files
    listable: tuple[Path, ...] = ()  # folders whose names an import needs to see, but not the files' contents
    resident_bytes: int | None = None
    extra_address_bytes: int | None = None  # not with CUDA, which reserves terabytes
    profiling: bool = False  # keep root's right to the GPU's counters, and let a tool's processes talk to each other


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _prctl(option: int, first: int, second: Any = None) -> None:
    _checked(_libc.prctl(option, ctypes.c_ulong(first), second, None, None))


def _works(step: Callable[[], object]) -> bool:
    try:
        step()
    except OSError:
        return False
    return True


def adopt_orphans() -> None:
    _prctl(_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_SET_PDEATHSIG, signal.SIGKILL)


def enter_namespaces(confinement: Confinement) -> list[Means]:
    """Call this before forking the worker, which becomes the first process of the new PID namespace."""
    flags: dict[Means, int] = {"pid-namespace": _NEWPID | _NEWIPC, "network-namespace": _NEWNET}
    wanted = [means for means in flags if means in confinement.means]
    user, group = os.geteuid(), os.getegid()
    keeps_root = confinement.profiling and user == 0
    if wanted and not keeps_root and _libc.unshare(_NEWUSER) == 0:
        with suppress(OSError):
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
            Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    if "pid-namespace" in wanted and not _may_have_own_proc():
        wanted.remove("pid-namespace")
    return [means for means in wanted if _libc.unshare(flags[means]) == 0]


def _may_have_own_proc() -> bool:
    """Containers forbid it, and cuobjdump crashes when its process id is not the one that /proc knows."""

    def mounts() -> bool:
        return _works(_own_mounts) and _works(lambda: _mount("proc", "/proc", b"proc", _NOSUID_NODEV_NOEXEC))

    return _in_a_child(lambda: _libc.unshare(_NEWPID) == 0 and _in_a_child(mounts))


def _in_a_child(attempt: Callable[[], bool]) -> bool:
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    succeeded = False
    try:
        succeeded = attempt()
    finally:
        os._exit(0 if succeeded else 1)


def confine(confinement: Confinement, namespaces: list[Means]) -> list[Means]:
    """Restrict this process and all that it starts, for good. Returns the means that are in force."""
    writable: list[str | Path] = [confinement.folder, *(["/dev/shm"] if confinement.profiling else [])]
    if "pid-namespace" in namespaces and _works(_own_mounts):
        _works(_mount_own_proc)
        if confinement.profiling and _works(lambda: _mount_own_tmp(confinement)):
            writable.append("/tmp")
    has_own_loopback = confinement.profiling and "network-namespace" in namespaces and _works(_raise_loopback)
    _limit(confinement)
    _prctl(_SET_NO_NEW_PRIVS, 1)
    in_force = list(namespaces)
    if "landlock" in confinement.means and _works(lambda: _landlock(confinement, writable, has_own_loopback)):
        in_force.append("landlock")
    if "seccomp" in confinement.means and _works(lambda: _seccomp(confinement.profiling, has_own_loopback)):
        in_force.append("seccomp")
    if confinement.means and not confinement.profiling:
        _libc.capset(struct.pack("Ii", 0x20080522, 0), bytes(24))
    return in_force


def _limit(confinement: Confinement) -> None:
    limits = {resource.RLIMIT_CORE: 0}
    if not confinement.profiling:
        limits[resource.RLIMIT_FSIZE] = LARGEST_FILE_BYTES
    if confinement.extra_address_bytes:
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        limits[resource.RLIMIT_AS] = mapped + confinement.extra_address_bytes
    for kind, limit in limits.items():
        with suppress(ValueError):  # the limit is lower already
            resource.setrlimit(kind, (limit, limit))


def _mount(source: str | None, target: str | Path, kind: bytes | None, flags: int) -> None:
    _checked(_libc.mount(source and os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), None))


def _bind(source: str, target: str | Path, writable: bool) -> None:
    _mount(source, target, None, _BIND)
    if not writable:
        _mount(None, target, None, _BIND | _REMOUNT | _RDONLY | os.statvfs(target).f_flag & _NOSUID_NODEV_NOEXEC)


def _own_mounts() -> None:
    _checked(_libc.unshare(_NEWNS))  # not before the fork: the supervisor needs the old /proc
    _mount(None, "/", None, _RECURSIVE_PRIVATE)


def _mount_own_proc() -> None:
    _mount("proc", "/proc", b"proc", _NOSUID_NODEV_NOEXEC)
    for settings in ("/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/proc/sys"):
        with suppress(FileNotFoundError):
            _bind(settings, settings, writable=False)


def _mount_own_tmp(confinement: Confinement) -> None:
    """Nsight Systems writes to /tmp whatever TMPDIR says. What the job needs of the real one is mounted back."""
    needed = {path.resolve() for path in (*confinement.readable, confinement.folder) if path.exists()}
    kept = {path: os.open(path, os.O_PATH) for path in sorted(needed) if path.is_relative_to("/tmp")}
    _mount("tmpfs", "/tmp", b"tmpfs", 0)
    try:
        for path, descriptor in kept.items():
            source = Path(f"/proc/self/fd/{descriptor}")
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.mkdir() if source.is_dir() else path.touch()
            _bind(str(source), path, writable=path.is_relative_to(confinement.folder.resolve()))
        os.chdir(confinement.folder)
    except OSError:
        _libc.umount2(b"/tmp", _DETACH)
        raise


def _raise_loopback() -> None:
    with socket.socket() as control:
        fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP


def _landlock(confinement: Confinement, writable: list[str | Path], allow_tcp: bool) -> None:
    version = _checked(_libc.syscall(444, None, ctypes.c_size_t(0), 1))
    handled = (1 << min(12 + version, 15)) - 1
    tcp = 3 if version >= 4 and not allow_tcp else 0
    scopes = 3 if version >= 6 else 0  # signals and abstract sockets
    attributes = struct.pack("QQQ", handled, tcp, scopes)
    ruleset = _checked(_libc.syscall(444, attributes, ctypes.c_size_t(len(attributes)), 0))

    def allow(paths: Iterable[str | Path], rights: int) -> None:
        for path in paths:
            with suppress(OSError):  # it does not exist on this machine
                descriptor = os.open(path, os.O_PATH)
                granted = rights & handled & (~0 if Path(path).is_dir() else _FILE_RIGHTS)
                _libc.syscall(445, ruleset, 1, struct.pack("=Qi", granted, descriptor), 0)
                os.close(descriptor)

    # CUDA names its threads through /proc. All of it may be written only where the kernel's settings cannot be.
    proc = "/proc/self" if os.access("/proc/sys/kernel/core_pattern", os.W_OK) else "/proc"
    allow([*SYSTEM_FILES, *confinement.readable], _EXECUTE | _READ_FILE | _READ_DIR)
    allow([*confinement.listable, "/dev"], _READ_DIR)
    allow([proc, *(device for name in DEVICES for device in Path("/dev").glob(name))], _FILE_RIGHTS)
    allow(writable, ~_MAKE_DEVICE)
    _checked(_libc.syscall(446, ruleset, 0))
    os.close(ruleset)


def _seccomp(profiling: bool, allow_sockets: bool) -> None:
    """No sockets but local ones, and no connecting: Landlock does not stop UDP, nor a path such as Docker's socket."""
    if platform.machine() not in _SYSTEM_CALLS:
        raise OSError(errno.ENOSYS, "no system call table for this machine")
    machine, make_socket, connect, io_uring_setup, ioctl = _SYSTEM_CALLS[platform.machine()]
    load, if_equal, if_above, answer = 0x20, 0x15, 0x25, 0x06
    allow, deny = (answer, 0, 0, 0x7FFF0000), (answer, 0, 0, 0x50000 | errno.EACCES)
    # A profiler is told that the change was made, since it may give up otherwise.
    unchanged = (answer, 0, 0, 0x50000) if profiling else deny
    metadata_calls = (*_METADATA_CALLS[platform.machine()], *_NEW_METADATA_CALLS)
    requests = [step for request in _METADATA_REQUESTS for step in [(if_equal, 0, 1, request), deny]]
    program = [
        *[(load, 0, 0, 4), (if_equal, 1, 0, machine), deny],
        *[(load, 0, 0, 0), (if_above, 0, 1, 0x3FFFFFFF), deny],  # the x32 numbers
        *[(if_equal, 0, 1, io_uring_setup), deny],
        *(step for number in metadata_calls for step in [(if_equal, 0, 1, number), unchanged]),
        *[(if_equal, 0, len(requests) + 2, ioctl), (load, 0, 0, 24), *requests, allow],
        *[(if_equal, 0, 1, connect), allow if profiling else deny],
        *[(if_equal, 1, 0, make_socket), allow],
        *[(load, 0, 0, 16), (if_equal, 0, 1, socket.AF_UNIX), allow, allow if allow_sockets else deny],
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    _prctl(_SET_SECCOMP, 2, struct.pack("HP", len(program), ctypes.addressof(code)))
