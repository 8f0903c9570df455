"""What a batch worker is asked to do."""

from __future__ import annotations

import os
import sys
import traceback
from dataclasses import replace

from kernelpro.kernelbench.jobs import BatchEntry, BatchJob, Host, failure
from kernelpro.records import InputError


def solve(job: BatchJob, keys: dict[str, str]) -> BatchEntry:
    import torch

    from kernelpro.api.optimize import optimize_file
    from kernelpro.problem.blame import first_line

    os.environ.update(keys)
    torch.set_default_dtype(torch.float32)  # the last op file may have changed these
    torch.set_grad_enabled(True)
    try:
        result, _ = optimize_file(job.path, job.settings, job.limits, job.folder, models=job.models)
        result = replace(result, problem=job.op.name)  # two definitions in a batch may give themselves one name
        outages = [finding.message for finding in result.findings if finding.rule == result.ending == "provider-down"]
        return BatchEntry(job.op, job.limits.budget, result, outages[0] if outages else None)  # an error is tried again
    except InputError as error:
        return failure(job, str(error))
    except Exception as error:
        print(f"{job.path}:\n{traceback.format_exc()}", file=sys.stderr)
        return failure(job, f"kernelpro raised {first_line(error)}")


def describe(target: str | None) -> Host | InputError:
    import torch

    from kernelpro.api.machine import find_target, this_machine

    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpu_bytes = torch.cuda.get_device_properties().total_memory if gpus else 0
    try:
        return Host(this_machine(), find_target(target).name, gpus, gpu_bytes)
    except InputError as error:
        return error
