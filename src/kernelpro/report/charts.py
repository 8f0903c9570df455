"""The geometry of the report's drawings, in the pixels of their SVG view boxes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kernelpro.agents.ranking import accepted, outcome
from kernelpro.hardware import Target
from kernelpro.records import Node, Step

WIDTH, HEIGHT = 520, 250
LEFT, RIGHT, TOP, BOTTOM = 48, WIDTH - 20, 12, HEIGHT - 38
COLUMN, ROW = 92, 26  # of the tree
WARP_THREADS = 32


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    start: float
    end: float
    logarithmic: bool = False

    def at(self, value: float) -> float:
        scale = math.log10 if self.logarithmic else float
        share = (scale(min(max(value, self.low), self.high)) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[float]:
        if self.logarithmic:
            return [10.0**power for power in range(math.ceil(math.log10(self.low)), int(math.log10(self.high)) + 1)]
        decade = 10 ** math.floor(math.log10(self.high / 6))
        step = next(decade * factor for factor in (1, 2, 5, 10) if decade * factor >= self.high / 6)
        return [step * count for count in range(int(self.high / step) + 1)]


@dataclass(frozen=True)
class Marker:
    x: float
    y: float
    label: str
    style: str
    node: int | None = None  # that a click shows


@dataclass(frozen=True)
class Polyline:
    points: list[tuple[float, float]]
    label: str = ""


@dataclass(frozen=True)
class Plot:
    """Dots and lines are in the units of the axes."""

    x: Scale
    y: Scale
    dots: list[Marker]
    lines: list[Polyline]


def progress(nodes: Sequence[Node]) -> Plot | None:
    timed = sorted((node for node in accepted(nodes) if node.measurement), key=lambda node: node.elapsed_s)
    if not timed:
        return None
    end = max(1.0, *(node.elapsed_s for node in nodes))
    dots, steps, best = [], [], 0.0
    for node in timed:
        speedup = outcome(node).speedup
        dots.append(Marker(node.elapsed_s, speedup, f"#{node.id}: {speedup:.2f}x", "accept", node.id))
        if node.verdict.complete and speedup > best:
            steps += [(node.elapsed_s, best or speedup), (node.elapsed_s, speedup)]
            best = speedup
    rejected = [node for node in nodes if node.verdict.verdict == "reject"]
    dots += [Marker(node.elapsed_s, 0, f"#{node.id}: rejected", "reject", node.id) for node in rejected]
    y = Scale(0, max(1.0, *(dot.y for dot in dots)) * 1.15, BOTTOM, TOP)
    return Plot(Scale(0, end * 1.03, LEFT, RIGHT), y, dots, [Polyline([*steps, (end, best)])] if steps else [])


def roofline(steps: Sequence[Step], target: Target) -> Plot | None:
    """TFLOP/s over FLOPs per byte, with a roof for float32 arithmetic and for each operand type of the matmuls."""
    dots = [
        Marker(
            work / step.bytes_moved,
            work / step.time_ms / 1e9,
            f"{step.name}: {step.bound} bound",
            "accept" if step.generated else "library",
        )
        for step in steps
        if (work := step.flops or step.instructions * WARP_THREADS) and step.bytes_moved and step.time_ms
    ]
    if not dots:
        return None
    x, y = Scale(0.1, 1e4, LEFT, RIGHT, True), Scale(0.1, 3e3, BOTTOM, TOP, True)
    roofs = []
    for name in sorted({"fp32", *(step.operands for step in steps if step.flops)} & target.tflops.keys()):
        rate, slope = target.tflops[name], target.copy_tbps
        start = max(x.low, y.low / slope)
        roofs.append(Polyline([(start, start * slope), (rate / slope, rate), (x.high, rate)], name))
    return Plot(x, y, dots, roofs)


def tree_layout(nodes: Sequence[Node]) -> dict[int | None, tuple[float, float]]:
    """Depth runs to the right, and each leaf has a row. The root is under None."""
    places: dict[int | None, tuple[float, float]] = {None: (14, ROW / 2)}
    children: dict[int | None, list[Node]] = {}
    for node in nodes:
        children.setdefault(node.parent, []).append(node)
    row, waiting = 0, list(reversed(children.get(None, [])))
    while waiting:
        node = waiting.pop()
        places[node.id] = places[node.parent][0] + (COLUMN if node.parent else COLUMN / 3), (row + 0.5) * ROW
        waiting += reversed(children.get(node.id, []))
        row += node.id not in children
    return places
