"""Run a candidate under NVIDIA's compute-sanitizer, where it is installed."""

from __future__ import annotations

import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from kernelpro.profilers.collect import find_program
from kernelpro.records import Candidate, Finding
from kernelpro.sandbox.checklist import finding
from kernelpro.sandbox.process.capabilities import run_confined
from kernelpro.sandbox.process.spawn import python_command
from kernelpro.sandbox.verify.probes import Probe
from kernelpro.sandbox.workers.candidate import CandidateWorker
from kernelpro.sandbox.workers.pool import WorkerPool

TIMEOUT_S = 180.0
CALLS = 2  # the second may take a path that the first has cached
FINISHED = "the sanitized call finished"
INVALID_ACCESS = re.compile(r"=+ (Invalid __\w+__ .*)\n=+\s+(at .*)")


def findings(pool: WorkerPool, candidate: Candidate, kernels: Sequence[str], probe: Probe) -> list[Finding]:
    if not (tool := find_program("compute-sanitizer")):
        return []
    facts, folder = pool.facts(), pool.folder_of(candidate.source)
    with tempfile.NamedTemporaryFile(dir=pool.folder) as request:
        pickle.dump((pool.setup, candidate.source, facts, probe), request)
        request.flush()
        # With PyTorch's caching allocator, a stray access lands in memory that the sanitizer takes to be valid.
        command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", str(tool), "--tool", "memcheck"]
        command += ["--report-api-errors", "no", "--destroy-on-device-error", "kernel"]
        command += [*python_command(__name__, "call_at_each_size"), request.name]
        readable = [Path(request.name), tool.resolve().parents[1], *map(Path, facts.files)]
        try:
            with pool.gpu_turn(alone=False):
                done = run_confined(command, pool.setup.declared, folder, TIMEOUT_S, readable)
        except subprocess.TimeoutExpired:
            return [Finding("not-sanitized", "info", f"compute-sanitizer did not finish within {TIMEOUT_S:g} s.")]
    return findings_in(done.stdout + done.stderr, kernels)


def findings_in(report: str, kernels: Sequence[str]) -> list[Finding]:
    """PyTorch's own kernels have had invalid accesses too, which are not the candidate's doing."""
    accesses = INVALID_ACCESS.findall(report)
    for what, where in accesses:
        if not set(kernels).isdisjoint(re.findall(r"\w+", where.partition("+0x")[0].partition("(")[0])):
            return [finding("out-of-bounds", f"compute-sanitizer reports: {what} {where}")]
    if accesses:
        message = f"compute-sanitizer reports a fault outside its kernels: {' '.join(accesses[0])[:300]}"
        return [Finding("not-sanitized", "warning", message)]
    if FINISHED not in report or "ERROR SUMMARY: 0 errors" not in report:
        last = " ".join(report.strip().splitlines()[-3:])[:300]
        return [Finding("not-sanitized", "info", f"compute-sanitizer could not check it: {last}")]
    return [Finding("sanitized", "info", "compute-sanitizer found no invalid access.")]


def call_at_each_size() -> None:
    """Without the caching allocator no graph can be captured, so a capture runs its work and a replay does nothing."""
    setup, source, facts, probe = pickle.loads(Path(sys.argv[1]).read_bytes())
    for method in ("capture_begin", "capture_end", "replay"):
        setattr(torch.cuda.CUDAGraph, method, lambda *args, **kwargs: None)
    worker, errors = CandidateWorker(setup, source, facts, False), []
    sizes = [size for size in range(len(setup.sizes)) if size != setup.full] or [setup.full]
    for size in sizes:
        try:
            worker.build(size)
            worker.exercise(probe, CALLS)
        except Exception as error:  # a candidate may refuse some sizes
            errors.append(error)
        torch.cuda.synchronize()
    if len(errors) == len(sizes):
        raise errors[0]
    print(FINISHED)
