"""Run a candidate under NVIDIA's compute-sanitizer, where it is installed."""

from __future__ import annotations

import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from kernelpro.profilers.live import find_program
from kernelpro.records import Candidate, Finding
from kernelpro.sandbox.launcher import python_command
from kernelpro.sandbox.pool import Pool
from kernelpro.sandbox.probes import Probe
from kernelpro.sandbox.rules import finding
from kernelpro.sandbox.site import run_confined
from kernelpro.sandbox.subject import Subject

TIMEOUT_S = 180.0
FINISHED = "the sanitized call finished"
INVALID_ACCESS = re.compile(r"=+ (Invalid __\w+__ .*)\n=+\s+(at .*)")


def findings(pool: Pool, candidate: Candidate, probe: Probe) -> list[Finding]:
    if not (tool := find_program("compute-sanitizer")):
        return []
    facts, folder = pool.facts(), pool.folder_of(candidate.source)
    with tempfile.NamedTemporaryFile(dir=pool.folder) as request:
        pickle.dump((pool.setup, candidate.source, facts, probe), request)
        request.flush()
        # With PyTorch's caching allocator, a stray access lands in memory that the sanitizer takes to be valid.
        command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", str(tool), "--tool", "memcheck"]
        command += ["--report-api-errors", "no", *python_command(__name__, "call_once"), request.name]
        readable = [Path(request.name), tool.resolve().parents[1], *map(Path, facts.files)]
        try:
            with pool.gpu_turn(alone=False):
                done = run_confined(command, pool.setup.declared, folder, TIMEOUT_S, readable)
        except subprocess.TimeoutExpired:
            return [Finding("not-sanitized", "info", f"compute-sanitizer did not finish within {TIMEOUT_S:g} s.")]
    return findings_in(done.stdout + done.stderr)


def findings_in(report: str) -> list[Finding]:
    if invalid := INVALID_ACCESS.search(report):
        return [finding("out-of-bounds", f"compute-sanitizer reports: {invalid[1]} {invalid[2]}")]
    if FINISHED not in report or "ERROR SUMMARY: 0 errors" not in report:
        last = " ".join(report.strip().splitlines()[-3:])[:300]
        return [Finding("not-sanitized", "info", f"compute-sanitizer could not check it: {last}")]
    return [Finding("sanitized", "info", "compute-sanitizer found no invalid access.")]


def call_once() -> None:
    setup, source, facts, probe = pickle.loads(Path(sys.argv[1]).read_bytes())
    subject = Subject(setup, source, facts, False)
    subject.build(0)
    subject.exercise(probe, 1, 0)
    torch.cuda.synchronize()
    print(FINISHED)
