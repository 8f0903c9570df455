"""The tools that a coder may call while it writes. The docstrings are what a model reads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from kernelpro import tools
from kernelpro.agents.draft import Draft, Toolkit
from kernelpro.agents.profiler import advice
from kernelpro.agents.prompting import finding_line
from kernelpro.hardware import Target
from kernelpro.llm.messages import ModelTool
from kernelpro.records import InputError, Node

ElementType = Literal["fp8", "int8", "fp16", "bf16", "tf32", "fp32", "fp64"]


def coder_tools(toolkit: Toolkit, parent: Node | None, draft: Draft | None) -> tuple[ModelTool, ...]:
    task, functions = toolkit.task, draft.tools() if draft else []

    def search_knowledge(query: str) -> str:
        """Search the knowledge base of hardware constraints and code patterns, by API name or by bottleneck."""
        return toolkit.search_knowledge(query)

    if draft and task.settings.knowledge != "off":
        functions.append(search_knowledge)
    if task.settings.backend == "cute":
        functions += cutlass_tools(lambda: task.target)
    if task.settings.feedback == "on-request" and parent and parent.measurement:
        functions.append(_profiling_tool(parent, task.target))
    return tuple(map(ModelTool, functions))


def requested_findings(node: Node, target: Target, names: list[str] | None) -> str:
    if node.measurement is None:
        raise InputError(f"node {node.id} was not timed, so there is nothing to profile")
    if unknown := [name for name in names or () if name not in tools.catalogue()]:
        raise InputError(f"unknown tool {unknown[0]!r}; choose from {', '.join(tools.catalogue())}")
    return "\n".join(map(finding_line, advice(node, target, names))) or "These tools found nothing."


def _profiling_tool(node: Node, target: Target) -> Callable[..., str]:
    def run_profiling_tools(names: list[str]) -> str:
        return requested_findings(node, target, names)

    listed = "\n".join(f"{name}: {description}" for name, description in tools.catalogue().items())
    run_profiling_tools.__doc__ = f"Run the named profiling tools on the kernel that you were given.\n{listed}"
    return run_profiling_tools


def cutlass_tools(target: Callable[[], Target | None]) -> list[Callable[..., str]]:
    from kernelpro.tools import cutlass

    def search_cutlass(query: str, under: str = "") -> str:
        """Search the CUTLASS and CuTe headers and examples. `under` is a folder, such as include/cute or examples."""
        return cutlass.find_cutlass().search(query, under)

    def read_cutlass_file(path: str, first_line: int = 1, last_line: int | None = None) -> str:
        """Read a range of lines of a file that search_cutlass named."""
        return cutlass.find_cutlass().read(path, first_line, last_line)

    def check_smem_layout(
        rows: int, columns: int, dtype: ElementType, swizzle_bytes: int = 128, stages: int = 1, padding: int = 0
    ) -> str:
        """Check a shared-memory tile for size, bank conflicts and WGMMA's rules, before compiling anything."""
        findings = cutlass.check_smem_layout(rows, columns, dtype, swizzle_bytes, stages, padding, target())
        return "\n".join(map(finding_line, findings)) or "The layout is sound."

    return [search_cutlass, read_cutlass_file, check_smem_layout]
