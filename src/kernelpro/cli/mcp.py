from __future__ import annotations

import signal
from contextlib import closing

from kernelpro.agents.settings import Settings
from kernelpro.cli import options


def command(
    target: options.TargetName = None,
    backend: options.BackendName = "triton",
    precision: options.PrecisionName = "match",
    objective: options.ObjectiveName = "time",
    frozen_weights: options.FrozenWeights = False,
    feedback: options.FeedbackName = "tools",
    knowledge: options.KnowledgePath = None,
    seed: options.Seed = 0,
    unconfined: options.Unconfined = False,
) -> None:
    """Serve the verifier, the profiler and the search over stdio, so that a coding agent can be the coder."""
    from kernelpro.cli.mcp_server import MainThread, WorkbenchServer

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    settings = Settings(
        target, backend, precision, frozen_weights, seed, objective, feedback=feedback, knowledge=knowledge
    )
    main_thread = MainThread()
    server = WorkbenchServer(main_thread.call)
    main_thread.beside(server.run)
    server.is_wanted.wait()  # so that importing torch does not hold up the handshake
    from kernelpro import sandbox

    sandbox.warm_up()
    from kernelpro.api.workbench import Workbench

    with closing(Workbench(settings, "MCP client", watch=server.watch, unconfined=unconfined)) as bench:
        server.offer(bench)
        main_thread.serve()
