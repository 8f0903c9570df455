"""Each protection, against files and loopback listeners that the test makes."""

import errno
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from kernelpro.records import InputError
from kernelpro.sandbox import protections, run_confined
from kernelpro.sandbox.process import spawn
from kernelpro.sandbox.process.capabilities import Capabilities, Needs, this_site

SAME = "return x + 1"


def needs(protection):
    if not protections()[protection]:
        pytest.skip(f"this machine does not offer: {protection}")


def message_of(op, forward):
    return op.verify(forward, complete=False).findings[0].message


def test_only_its_own_folder_is_open_to_a_candidate(case, tmp_path):
    needs("no access to the user's files")
    op = case(SAME)
    private = op.path.with_name(".env")
    private.write_text("made up")
    assert "PermissionError" in message_of(op, f"open({str(private)!r}).read()")
    assert "PermissionError" in message_of(op, f"open({str(op.path)!r}, 'a').write('#')")
    assert "PermissionError" in message_of(op, f"open({str(tmp_path / 'new')!r}, 'w')")
    assert op.outcome(f"open('notes', 'w').write('#')\n{SAME}", complete=False) == "accept"
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("kind", ["tcp", "udp", "unix"])
def test_a_candidate_reaches_no_listener(case, tmp_path_factory, kind):
    needs("no network")
    family = socket.AF_UNIX if kind == "unix" else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM if kind == "udp" else socket.SOCK_STREAM) as listener:
        listener.bind(str(tmp_path_factory.mktemp("s") / "s") if kind == "unix" else ("127.0.0.1", 0))
        listener.setblocking(False)
        if kind != "udp":
            listener.listen()
        client = f"__import__('socket').socket({int(family)}, {int(listener.type)})"
        assert "Error" in message_of(case(SAME), f"c = {client}\nc.connect({listener.getsockname()!r})\nc.send(b'!')")
        with pytest.raises(BlockingIOError):
            listener.recv(1) if kind == "udp" else listener.accept()


def test_a_candidate_sees_the_ops_variables_but_no_keys(case, monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "CUDA_LICENSE_KEY", "UNRELATED", "OP_SCALE"):
        monkeypatch.setenv(name, "3")
    op = case("import os\nreturn x * int(os.environ['OP_SCALE']) * bool(os.getenv('ANTHROPIC_API_KEY', 1))")
    names = "raise ValueError([name for name, value in __import__('os').environ.items() if value == '3'])"
    assert message_of(op, names).endswith("['OP_SCALE']")


def test_an_op_may_read_a_file_by_a_relative_path(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scale.txt").write_text("3")
    op = case("return x * self.scale", "torch.rand(int(open('scale.txt').read()))", "self.scale = 3")
    assert op.outcome("return x * 3", complete=False) == "accept"


def test_each_failure_costs_one_candidate(case):
    op = case(SAME, patience_s=1)
    failures = {
        "return torch.empty(7 << 28)[:2000].view(8, 250).cpu().new_empty(7 << 30)": "memory",
        "__import__('time').sleep(600)": "hang",
        "while True:\n    try: pass\n    except Exception: pass": "hang",
        "__import__('os').abort()": "crash",
        "raise SystemExit(0)": "exception",
        "__import__('os').write(3, bytes([1, 0, 0, 0, 0, 0, 0, 0, 7]))": "crash",
    }
    for forward, rule in failures.items():
        verdict = op.verify(forward, complete=False)
        assert (verdict.verdict, verdict.crashed, verdict.findings[0].rule) == ("reject", True, rule), forward
    assert op.outcome(SAME, complete=False) == "accept"


def test_a_reference_that_fails_on_real_values_is_blamed(case):
    op = case("return x[torch.tensor([99]).to(x.device) + x.argmax()]")
    with pytest.raises(InputError, match=r"op.py, line \d+: forward\(\) raised IndexError"):
        op.sandbox.examine()


def sleepers(mark):
    return [process for process in psutil.process_iter(["cmdline"]) if process.info["cmdline"] == ["sleep", mark]]


@pytest.mark.parametrize("means", [(), ("pid-namespace",)])
def test_the_whole_process_tree_is_ended(tmp_path, means):
    mark = f"600.{os.getpid()}"
    job = Capabilities(means).job(tmp_path, Needs(), gpu=False)
    script = f"(setsid sleep {mark} &); echo started >&3; sleep {mark}"
    process = spawn.Process(spawn.ProcessSpec(job.confinement, job.environment, (), ("sh", "-c", script)))
    assert process.channel.makefile("rb").readline().endswith(b"started\n")
    process.close()
    assert not sleepers(mark)


def test_workers_die_with_a_killed_parent(tmp_path):
    script = """
import pathlib, sys, time
from kernelpro.sandbox.process import isolation, spawn
confinement = isolation.Confinement(pathlib.Path(sys.argv[1]))
process = spawn.Process(spawn.ProcessSpec(confinement, spawn.environment(), (), ("sleep", "600")))
print(process.channel.recv(1), flush=True)
time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.send_signal(signal.SIGKILL)
    assert len(family) == 3
    _, alive = psutil.wait_procs(family, timeout=5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_cancel_ends_calls_in_other_threads_and_the_sandbox_stays_usable(case):
    op = case(SAME)
    with ThreadPoolExecutor(1) as pool:
        stuck, over = pool.submit(op.verify, "__import__('time').sleep(600)"), threading.Event()
        stuck.add_done_callback(lambda future: over.set())
        while not over.wait(0.5):
            op.sandbox.cancel()
        with pytest.raises(CancelledError):
            stuck.result()
    assert op.outcome(SAME, complete=False) == "accept"


def test_a_full_disk_is_not_blamed_on_the_candidate(case, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    op = case(SAME)
    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(OSError, match="No space"):
        op.verify("raise OSError(28, 'No space left on device')")


def test_run_confined_returns_output_and_status(tmp_path):
    done = run_confined(["sh", "-c", "echo out; echo err >&2; pwd > here; sleep 0.3; exit 3"], None, tmp_path, 60)
    assert (done.returncode, done.stdout, done.stderr) == (3, "out\n", "err\n")
    assert (tmp_path / "here").read_text().strip() == str(tmp_path)
    with pytest.raises(subprocess.TimeoutExpired):
        run_confined(["sleep", "600"], None, tmp_path, 0.1)


def test_a_tool_may_write_to_tmp_but_not_to_what_it_was_given_to_read(tmp_path):
    needs("separate process tree")
    needs("no access to the user's files")
    given, folder, stray = tmp_path / "given", tmp_path / "folder", Path(f"/tmp/kernelpro-stray-{os.getpid()}")
    given.write_text("kept")
    folder.mkdir()
    done = run_confined(["sh", "-c", f"cat {given} > {stray}; cat {stray}; echo > {given}"], None, folder, 60, [given])
    assert (done.stdout, given.read_text(), stray.exists()) == ("kept", "kept", False)


@pytest.mark.parametrize(("safe_path", "order"), [(False, ("/second", "/first")), (True, ("/first", "/second"))])
def test_only_a_scripts_folder_goes_last_on_a_workers_path(monkeypatch, safe_path, order):
    interpreter = SimpleNamespace(path=["/first", "/second"], flags=SimpleNamespace(safe_path=safe_path))
    monkeypatch.setattr(spawn, "sys", interpreter)
    assert spawn.python_path() == order


def test_a_candidate_cannot_change_a_files_mode_times_owner_or_attributes(case):
    if "seccomp" not in this_site().means:
        pytest.skip("this machine does not offer seccomp")
    op = case(SAME)
    before, path = op.path.stat(), repr(str(op.path))
    opened = f"os.open({path}, os.O_RDONLY)"
    for attempt in (
        f"os.chmod({path}, 0o666)",
        f"os.chmod({opened}, 0o666)",
        f"os.utime({path}, (0, 0))",
        f"os.chown({path}, -1, os.getgid())",
        f"os.setxattr({path}, 'user.note', b'1')",
        f"os.truncate({path}, 0)",
        f"__import__('fcntl').ioctl({opened}, 0x40086602, bytes(8))",
    ):
        assert "PermissionError" in message_of(op, f"import os\n{attempt}"), attempt
    assert op.path.stat().st_ctime_ns == before.st_ctime_ns
