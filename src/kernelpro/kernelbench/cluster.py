"""The same jobs on the user's Ray cluster, one GPU a job. Nodes need kernelpro installed, and no shared disk."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from kernelpro.definitions.locating import is_definition
from kernelpro.definitions.stored import portable_files
from kernelpro.kernelbench.job_pool import JobPool
from kernelpro.kernelbench.jobs import BatchEntry, BatchJob, Host, failure
from kernelpro.kernelbench.worker import BatchWorker
from kernelpro.llm.choice import KEY_VARIABLES, provider_of
from kernelpro.records import InputError, how_to_install
from kernelpro.report.files import write_bytes, writing

RETRIES = 3  # of a job whose Ray worker or node was lost
CORES_PER_JOB = 1

Files = dict[str, bytes]

_workers: dict[str | None, BatchWorker] = {}  # in a Ray process, kept warm for its next job on the same GPU


@contextmanager
def cluster_pool(address: str, target: str | None, workers: int | None) -> Iterator[JobPool]:
    try:
        import ray
    except ImportError:
        raise InputError(f"--cluster needs Ray: {how_to_install('cluster')}") from None
    if address == "local":
        raise InputError("--cluster takes the address of a running Ray cluster; leave it out to use this machine")
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot reach the Ray cluster at {address}: {error}") from None
    try:
        resources = ray.cluster_resources()
        gpus, cores = int(resources.get("GPU", 0)), int(resources.get("CPU", 1))
        remote = ray.remote(num_gpus=min(gpus, 1), num_cpus=CORES_PER_JOB, max_retries=RETRIES, max_calls=0)
        try:
            host = ray.get(remote(_describe).remote(target))
        except ray.exceptions.RayError as error:
            raise InputError(f"the cluster cannot run kernelpro: {getattr(error, 'cause', error)}") from None
        yield JobPool(host.machine, host.target, [partial(_send, remote(_solve))] * (workers or gpus or cores), cores)
    finally:
        ray.shutdown()


def _send(task: Any, job: BatchJob) -> BatchEntry:
    import ray

    try:
        sources = portable_files(job.path) if is_definition(job.path) else _sources(job.path)
    except InputError as error:
        return failure(job, str(error))
    try:
        entry, outputs = ray.get(task.remote(job, sources, _read(job.folder), _keys(job)))
    except ray.exceptions.RayError as error:
        return failure(job, f"the cluster lost this job {RETRIES + 1} times or refused it: {type(error).__name__}")
    _write(job.folder, outputs)
    return entry


def _keys(job: BatchJob) -> dict[str, str]:
    """They go with each job, and not in Ray's `runtime_env`, which its dashboard shows."""
    names = [KEY_VARIABLES[provider_of(model)] for model in job.models.roles.values()] if job.models else []
    return {name: os.environ[name] for name in names if name in os.environ}


def _sources(op: Path) -> Files:
    """What the op could import from beside it: modules, and packages one folder down."""
    paths = [*op.parent.glob("*.py"), *op.parent.glob("*/*.py")]
    return {str(path.relative_to(op.parent)): path.read_bytes() for path in paths}


def _describe(target: str | None) -> Host:
    return _worker().describe(target)


def _solve(job: BatchJob, sources: Files, earlier: Files, keys: dict[str, str]) -> tuple[BatchEntry, Files]:
    with tempfile.TemporaryDirectory(prefix="kernelpro-") as scratch:
        job = replace(job, path=Path(scratch, "ops", job.path.name), folder=Path(scratch, "run"))
        _write(job.path.parent, sources)
        _write(job.folder, earlier)
        return _worker().solve(job, keys), _read(job.folder)


def _worker() -> BatchWorker:
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES")  # Ray sets it for each job
    if gpu not in _workers:
        while _workers:
            _workers.popitem()[1].close()
        _workers[gpu] = BatchWorker()
    return _workers[gpu]


def _read(folder: Path) -> Files:
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*") if path.is_file()}


def _write(folder: Path, files: Files) -> None:
    for name, content in files.items():
        with writing(folder):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_bytes(folder / name, content)
