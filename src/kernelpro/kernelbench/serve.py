"""The inside of a batch worker. Its argument is the descriptor of its channel."""

from __future__ import annotations

import os
import select
import sys
import threading
import traceback
from multiprocessing.connection import Connection

from kernelpro import sandbox
from kernelpro.kernelbench.jobs import BatchEntry, BatchJob, Host, failure
from kernelpro.records import InputError


def solve(job: BatchJob) -> BatchEntry:
    import torch

    from kernelpro.api.optimize import optimize_file
    from kernelpro.problem.blame import first_line

    torch.set_default_dtype(torch.float32)  # the last op file may have changed these
    torch.set_grad_enabled(True)
    try:
        result, _ = optimize_file(job.path, job.settings, job.limits, job.folder, models=job.models)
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


def exit_when_orphaned(descriptor: int) -> None:
    watcher = select.poll()
    watcher.register(descriptor, select.POLLHUP)
    watcher.poll()
    os._exit(1)


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    threading.Thread(target=exit_when_orphaned, args=(descriptor,), daemon=True).start()
    sandbox.warm_up()
    channel = Connection(descriptor)
    while True:
        try:
            request = channel.recv()
        except EOFError:
            return
        channel.send(solve(request) if isinstance(request, BatchJob) else describe(request))


if __name__ == "__main__":
    main(int(sys.argv[1]))
