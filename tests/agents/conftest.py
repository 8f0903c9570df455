"""A scripted coder and judge. A candidate's source says how it fares: "0.5", "0.5 subtle", "wrong", "hang"..."""

import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kernelpro.records import Candidate, Finding, Measurement, Step, Verdict
from kernelpro.sandbox.measurement import EARLIER_BASELINES

EAGER_MS, FLOOR_MS = 1.0, 0.001


class Judge:
    gpu_seconds = None

    def __init__(self, timing="estimated"):
        self.timing = timing
        self.calls = []
        self.hanging, self.cancelled = threading.Event(), threading.Event()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.cancel()

    def examine(self):
        return ()

    def files_read(self):
        return []

    def verify(self, candidate, complete):
        self.calls.append(("complete" if complete else "cheap", candidate.source))
        words = candidate.source.split()
        if "hang" in words and not self.cancelled.is_set():
            self.hanging.set()
            self.cancelled.wait(60)
            return Verdict("reject", crashed=True)
        if "wrong" in words or ("subtle" in words and complete):
            return Verdict("reject", (Finding("wrong-values", "error", "off by one"),), "interpreter")
        if "unrunnable" in words:
            return Verdict("undecided", (Finding("needs-gpu", "warning", "cannot run here"),))
        return Verdict("accept", (), "interpreter", complete=complete, checks=("values",))

    def estimates(self, candidates):
        return [None] * len(candidates)

    def estimate_compile(self):
        return None

    def measure(self, candidate, start=None, final=False):
        self.calls.append(("final" if final else "measure", candidate.source))
        words = candidate.source.split()
        if final and "cheat" in words:
            return None, (Finding("timed-calls-wrong", "error", "a late call was wrong"),)
        time_ms = float(words[0]) * (1.1 if final else 1)
        baselines = {"eager": EAGER_MS} | ({"start": float(start.source.split()[0])} if start else {})
        steps = (Step("kernel", True, time_ms * 0.75), Step("aten.sort", False, time_ms * 0.25))
        notes = (EARLIER_BASELINES,) * ("outrun" in words and not final)
        joules = 1.0 if "frugal" in words else 2.0
        timed = Measurement(self.timing, time_ms, 0, baselines, floor_ms=FLOOR_MS, steps=steps, proxy_joules=joules)
        return replace(timed, peak_bytes=10**6 if "small" in words else 3 * 10**9), notes

    def cancel(self):
        self.cancelled.set()


class Coder:
    """`script` maps a parent's source, or None for the root, to its children."""

    def __init__(self, script):
        self.script = {parent: list(children) for parent, children in script.items()}
        self.briefs = []
        self.lock = threading.Lock()

    def write(self, brief):
        with self.lock:
            self.briefs.append(brief)
            waiting = self.script.get(brief.parent.candidate.source if brief.parent else None, [])
            waiting[:] = [source for source in waiting if all(n.candidate.source != source for n in brief.history)]
            return Candidate(waiting.pop(0), "scripted") if waiting else None


@pytest.fixture
def scripted():
    return SimpleNamespace(Judge=Judge, Coder=Coder)
