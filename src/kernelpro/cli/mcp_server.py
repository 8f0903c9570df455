"""The workbench's verbs as MCP tools, with progress and cancellation. Nothing here imports torch."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError, Future
from functools import partial
from importlib.resources import files
from itertools import count
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import anyio
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

from kernelpro.records import InputError

if TYPE_CHECKING:
    from kernelpro.api.run import Progress
    from kernelpro.api.workbench import Verb, Workbench

Call = Callable[[], str]

PROGRESS_S = 2.0
READ_ONLY = {"status", "show_node", "profile", "compare_nodes", "wait_for_search", "next_node", "search_knowledge"}
READ_ONLY |= {"search_cutlass", "read_cutlass_file", "check_smem_layout"}
USES_THE_SANDBOX = {"quick_test", "compile_draft", "show_compiled", "profile_draft", "sweep_draft"}
USES_THE_SANDBOX |= {"submit_candidate", "apply_moves"}


class WorkbenchServer(MCPServer):
    """It answers the handshake at once. Requests for tools wait until `offer` has been called."""

    def __init__(self, on_main_thread: Callable[[Call], str]) -> None:
        instructions = files("kernelpro.agents").joinpath("prompts/mcp.md").read_text()
        super().__init__("kernelpro", instructions=instructions, log_level="WARNING")
        self._on_main_thread, self._stage = on_main_thread, "working"
        self.is_wanted, self._is_ready = threading.Event(), threading.Event()

    def run(self, *arguments: Any, **options: Any) -> None:
        try:
            super().run(*arguments, **options)
        finally:
            self.is_wanted.set()

    def watch(self, progress: Progress) -> None:
        self._stage = progress.stage

    def offer(self, bench: Workbench) -> None:
        for verb in bench.verbs():
            hints = ToolAnnotations(read_only_hint=verb.__name__ in READ_ONLY, open_world_hint=False)
            self.add_tool(self._tool(verb, bench), annotations=hints, structured_output=False)
        self._is_ready.set()

    async def list_tools(self, *arguments: Any, **options: Any) -> Any:
        await self._ready()
        return await super().list_tools(*arguments, **options)

    async def call_tool(self, *arguments: Any, **options: Any) -> Any:
        await self._ready()
        return await super().call_tool(*arguments, **options)

    async def _ready(self) -> None:
        self.is_wanted.set()
        await anyio.to_thread.run_sync(self._is_ready.wait, abandon_on_cancel=True)

    def _tool(self, verb: Verb, bench: Workbench) -> Callable[..., Awaitable[str]]:
        def answer(arguments: dict[str, object]) -> str | Exception:
            call = partial(verb, **arguments)
            try:
                return self._on_main_thread(call) if verb == bench.open_problem else call()
            except (InputError, CancelledError) as error:
                return ToolError(str(error) or "the checks were stopped")
            except Exception as error:  # a task group would wrap it
                return error

        async def tool(context: Context, **arguments: object) -> str:
            self._stage = verb.__name__
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._report, context)
                try:
                    outcome = await anyio.to_thread.run_sync(answer, arguments, abandon_on_cancel=True)
                except anyio.get_cancelled_exc_class():
                    if verb.__name__ in USES_THE_SANDBOX:
                        bench.cancel()
                    raise
                tasks.cancel_scope.cancel()
            if isinstance(outcome, Exception):
                raise outcome
            return outcome.encode(errors="replace").decode()

        signature = inspect.signature(verb, eval_str=True)
        context = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=Context)
        parameters = [*signature.parameters.values(), context]
        tool.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        tool.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        tool.__name__, tool.__doc__ = verb.__name__, verb.__doc__
        return tool

    async def _report(self, context: Context) -> None:
        for number in count(1):
            await anyio.sleep(PROGRESS_S)
            await context.report_progress(number * PROGRESS_S, None, self._stage)


class MainThread:
    """Op files are loaded on the main thread, the only one on which an alarm can end one that hangs."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Call, Future[str]] | None] = SimpleQueue()

    def call(self, call: Call) -> str:
        result: Future[str] = Future()
        self._calls.put((call, result))
        return result.result()

    def beside(self, listen: Callable[[], None]) -> None:
        """Runs `listen` in another thread. `serve` returns when it has."""

        def run() -> None:
            try:
                listen()
            finally:
                self._calls.put(None)

        threading.Thread(target=run, daemon=True).start()

    def serve(self) -> None:
        while waiting := self._calls.get():
            call, result = waiting
            try:
                result.set_result(call())
            except Exception as error:
                result.set_exception(error)
