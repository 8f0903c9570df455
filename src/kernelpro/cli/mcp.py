from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from functools import partial, wraps
from queue import SimpleQueue
from typing import TYPE_CHECKING

from kernelpro.agents.settings import Settings
from kernelpro.cli import options
from kernelpro.records import InputError

if TYPE_CHECKING:
    from mcp.server import MCPServer

    from kernelpro.api.workbench import Verb, Workbench

Errand = Callable[[], str]

READ_ONLY = {"status", "show_node", "profile", "compare_nodes", "wait_for_search", "next_node", "search_knowledge"}
READ_ONLY |= {"search_cutlass", "read_cutlass_file", "check_smem_layout"}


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
    from kernelpro import sandbox

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sandbox.warm_up()
    from kernelpro.api.workbench import Workbench

    settings = Settings(
        target, backend, precision, frozen_weights, seed, objective, feedback=feedback, knowledge=knowledge
    )
    with closing(Workbench(settings, "MCP client", unconfined=unconfined)) as bench:
        _serve(bench)


def build_server(bench: Workbench, on_main_thread: Callable[[Errand], str]) -> MCPServer:
    from mcp.server import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError
    from mcp.types import ToolAnnotations

    from kernelpro.agents.prompting import render

    def served(verb: Verb) -> Verb:
        @wraps(verb)
        def tool(**arguments: object) -> str:
            errand = partial(verb, **arguments)
            try:
                text = on_main_thread(errand) if verb == bench.open_problem else errand()
            except InputError as error:
                raise ToolError(str(error)) from None
            return text.encode(errors="replace").decode()

        return tool

    server = MCPServer("kernelpro", instructions=render("mcp"), log_level="WARNING")
    for verb in bench.verbs():
        hints = ToolAnnotations(read_only_hint=verb.__name__ in READ_ONLY, open_world_hint=False)
        server.add_tool(served(verb), annotations=hints, structured_output=False)
    return server


def _serve(bench: Workbench) -> None:
    """Op files are loaded on the main thread, the only one on which an alarm can end one that hangs."""
    errands: SimpleQueue[tuple[Errand, Future[str]] | None] = SimpleQueue()

    def on_main_thread(errand: Errand) -> str:
        result: Future[str] = Future()
        errands.put((errand, result))
        return result.result()

    def listen() -> None:
        try:
            server.run()
        finally:
            errands.put(None)

    server = build_server(bench, on_main_thread)
    threading.Thread(target=listen, daemon=True).start()
    while waiting := errands.get():
        errand, result = waiting
        try:
            result.set_result(errand())
        except Exception as error:
            result.set_exception(error)
