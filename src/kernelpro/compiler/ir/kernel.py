"""A fused kernel: the stores of one tile of rows and columns, for each point of a batch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from kernelpro.compiler.ir.chains import Attend, Chain
from kernelpro.compiler.ir.expr import (
    Alias,
    Checked,
    Dot,
    Expr,
    Guards,
    Index,
    Load,
    Put,
    Reduce,
    Scan,
    Tensor,
    open_guards,
    substitute,
)
from kernelpro.compiler.ir.groups import Groups
from kernelpro.compiler.ir.index import (
    Axis,
    Interned,
    Poly,
)
from kernelpro.compiler.ir.quantiles import Quantile
from kernelpro.compiler.ir.recurrences import ChunkedRecurrence, LaunchedRecurrence, Recurrence
from kernelpro.compiler.ir.traversal import walk


@dataclass(frozen=True, eq=False)
class TileAxis(Axis, metaclass=Interned):
    """Kernels with equal extents share these, so that merging two is joining their stores."""


@dataclass(frozen=True, eq=False)
class RowGroup(TileAxis):
    """Numbers the programs of a kernel in which each loops over a group of rows, and keeps sums down the columns."""


@dataclass(frozen=True)
class Store:
    tensor: Tensor
    index: Index
    value: Expr
    guards: Guards = ()

    @property
    def axes(self) -> frozenset[Axis]:
        """Those of its address."""
        return frozenset().union(*(place.axes for place in self.index))

    def substitute(self, values: Mapping[Axis, Poly]) -> Store:
        index, guards = (tuple(part.substitute(values) for part in parts) for parts in (self.index, self.guards))
        return Store(self.tensor, index, substitute(self.value, values), open_guards(guards))


@dataclass(frozen=True, eq=False, repr=False)  # networkx prints its nodes, and shared expressions print exponentially
class Kernel:
    row: Axis
    col: Axis | None
    stores: tuple[Store, ...]
    batch: tuple[Axis, ...] = ()
    phases: tuple[Axis, ...] = ()  # like batch axes, but their programs write interleaved, so they run side by side
    looped_phases: tuple[Axis, ...] = ()  # those that each program takes in turn instead
    row_tile: Axis | None = None  # for reductions down the rows: which tile this is. The schedule decides its extent.
    whole_rows: bool = False  # a tile must span all columns although nothing is reduced across them
    parts: tuple[Kernel, ...] = ()  # of a horizontal fusion: they divide the stores, and each has its own rows
    digits: Index = ()  # the sizes of the dimensions that its rows run over, outermost first
    groups: Groups | None = None
    recurrence: Recurrence | ChunkedRecurrence | LaunchedRecurrence | None = None

    @cached_property
    def exprs(self) -> list[Expr]:
        carried = self.recurrence.exprs if self.recurrence else ()
        return list(walk(*carried, *(store.value for store in self.stores)))

    @cached_property
    def loads(self) -> list[Load]:
        return [expr for expr in self.exprs if isinstance(expr, Load)]

    @cached_property
    def dots(self) -> list[Dot]:
        return [expr for expr in self.exprs if isinstance(expr, Dot)]

    @cached_property
    def across(self) -> list[Reduce | Scan | Quantile]:
        return [
            x for x in self.exprs if isinstance(x, Scan | Quantile) or (isinstance(x, Reduce) and x.how == "across")
        ]

    @property
    def sorts(self) -> bool:
        return any(isinstance(x, Scan) and x.kind == "sort" for x in self.across)

    @cached_property
    def along_k(self) -> list[Reduce]:
        return [expr for expr in self.exprs if isinstance(expr, Reduce) and expr.how == "along_k"]

    @cached_property
    def windows(self) -> list[Reduce]:
        return [expr for expr in self.exprs if isinstance(expr, Reduce) and expr.how == "window"]

    @cached_property
    def chains(self) -> list[Chain]:
        """They share one loop over the keys."""
        found = (x.with_field(0) if isinstance(x, Attend) else x for x in self.exprs if isinstance(x, Chain))
        return list(dict.fromkeys(found))

    @cached_property
    def row_group(self) -> Axis | None:
        return next((axis for store in self.stores for axis in store.axes if isinstance(axis, RowGroup)), None)

    @property
    def is_chunked_scan(self) -> bool:
        return isinstance(self.recurrence, ChunkedRecurrence)

    @property
    def launched_step(self) -> Axis | None:
        """The axis that the host loops over."""
        return self.recurrence.step if isinstance(self.recurrence, LaunchedRecurrence) else None

    @property
    def has_weights_on_chip(self) -> bool:
        """Whether its matmuls are of a state in registers, and take all of K at once."""
        return bool(self.dots) and isinstance(self.recurrence, Recurrence)

    @property
    def asserts(self) -> bool:
        return any(isinstance(expr, Checked) for expr in self.exprs)

    @property
    def scatters(self) -> bool:
        return isinstance(self.stores[0].value, Put)

    @property
    def rows(self) -> list[Axis]:
        return [part.row for part in self.parts or [self]]

    @property
    def loops_over_rows(self) -> bool:
        """Whether a program takes rows of every part in turn, and not one tile of one part."""
        return bool(self.parts and self.batch)

    @property
    def spans_columns(self) -> bool:
        """Whether one program covers all the columns of its rows."""
        return bool(self.across or self.whole_rows or self.row_group)

    @property
    def must_reside(self) -> bool:
        """Whether its reductions need whole rows in one tile, since they sit in a matmul's epilogue or in a window."""
        if self.whole_rows or self.row_group or self.sorts:
            return True
        return bool(self.across) and bool(
            self.dots or self.recurrence or any(x.axes - {self.row, self.col} for x in self.across)
        )

    @cached_property
    def inputs(self) -> list[Tensor]:
        return list(
            dict.fromkeys([*(load.tensor for load in self.loads), *([self.groups.ends] if self.groups else [])])
        )

    @property
    def outputs(self) -> list[Tensor]:
        return list(dict.fromkeys(store.tensor for store in self.stores))

    @property
    def offsets(self) -> list[Poly]:
        accesses: list[Load | Store] = [*self.loads, *self.stores]
        return [access.tensor.offset(access.index) for access in accesses]

    @property
    def points(self) -> int:
        return prod(axis.extent.hint for axis in (*self.batch, *self.phases))

    @cached_property
    def ops(self) -> str:
        """The main ones that it does."""
        if self.recurrence:
            if self.dots:
                return "recurrent_step" if self.launched_step else "recurrence"
            return "chunked_scan" if self.is_chunked_scan else "scan"
        labels = [x.label for x in self.exprs if isinstance(x, Alias) and x.label]
        labels += [tensor.label for tensor in self.outputs]
        said = [label for label in dict.fromkeys(labels) if label not in UNSAID] or labels[-1:]
        if len(said) > 4:
            said = [label for label in said if label not in PLAIN] or said
        return "_".join(said if len(said) <= 4 else [*said[:2], *said[-2:]])

    @cached_property
    def key(self) -> str:
        """The same for kernels with the same ops and sizes, which share a schedule: a repeated block is tuned once."""
        axes = (*self.batch, *self.phases, self.row, *filter(None, [self.col]), *(dot.inner for dot in self.dots))
        axes += (self.recurrence.step,) if self.recurrence else ()
        sizes = ["+".join(str(x.extent.hint) for x in (self.rows if axis is self.row else [axis])) for axis in axes]
        form = (
            " shared" if self.row_group else "" if not self.across else " resident" if self.must_reside else " across"
        )
        return f"{self.ops} {'x'.join(sizes)}{form}{' matmul' * bool(self.dots)}{' chain' * len(self.chains)}"

    def substitute(self, values: Mapping[Axis, Poly], row: Axis, col: Axis | None) -> Kernel:
        return replace(self, row=row, col=col, stores=tuple(store.substitute(values) for store in self.stores))


UNSAID = {
    "to",
    "to_copy",
    "type_as",
    "clone",
    "contiguous",
    "reshape",
    "flatten",
    "convert_element_type",
    "tensor",
    "pack",
}
PLAIN = {"add", "sub", "rsub", "mul", "div", "neg", "pow", "where", "eq", "ne", "lt", "le", "gt", "ge", "arange"}
