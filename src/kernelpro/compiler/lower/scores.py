"""A chain's scores, with their definitions inlined down to the matmuls that they are made from."""

from __future__ import annotations

from kernelpro.compiler.ir.chains import Attend
from kernelpro.compiler.ir.expr import Apply, Dot, Expr, Index, Load, Reduce, Tensor, substitute
from kernelpro.compiler.ir.formula import Number
from kernelpro.compiler.ir.index import ONE, ZERO, Axis
from kernelpro.compiler.ir.program import sources
from kernelpro.compiler.ir.traversal import element, find, rewrite, tensors_read, uncast
from kernelpro.compiler.lower.context import Context, Unsupported, supported
from kernelpro.compiler.lower.views import seen_through


def without_copies(c: Context, expr: Expr, unpacks: bool = False) -> Expr:
    """Heads that were repeated by copying turn out to be one head, which a tile then reads once for all."""
    overwritten = {tensor.replaces for tensor in c.program.tensors}

    def is_copy(tensor: Tensor, source: Tensor) -> bool:
        is_same = unpacks if tensor in c.program.packed else tensor.dtype == source.dtype
        return is_same and source not in overwritten

    return rewrite(expr, lambda part: seen_through(part, is_copy) if isinstance(part, Load) else part)


def _loops_behind(c: Context, tensor: Tensor) -> frozenset[Tensor]:
    """The matmuls and reductions of which it is a pointwise function."""
    pending = [tensor]
    while pending:  # by recursion, a long chain of pointwise ops would overflow the stack
        if (last := pending[-1]) in c.loops_behind:
            pending.pop()
        elif last in c.program.contractions or last.body is None or last.body.has_loop:
            c.loops_behind[last] = frozenset([last] if last.body else [])
        elif unknown := [x for x in tensors_read(last.body) if x not in c.loops_behind]:
            pending += unknown
        else:
            c.loops_behind[last] = frozenset().union(*map(c.loops_behind.__getitem__, tensors_read(last.body)))
    return c.loops_behind[tensor]


class Scores:
    """Raises `Unsupported` unless `value` is made from matmuls."""

    def __init__(self, c: Context, value: Expr, key: Axis) -> None:
        self.c, self.key, self.reads_statistics = c, key, False
        matmuls = self._loops(value) & c.program.contractions.keys()
        supported(matmuls)
        # A smaller one is a bias, such as that of relative positions.
        self.size = max(x.numel.hint for x in matmuls)
        self.matmuls = {x for x in matmuls if x.numel.hint == self.size}
        supported(not self._reads_what_was_overwritten(value))
        self.value = rewrite(value, self._opened)

    def _reads_what_was_overwritten(self, value: Expr) -> bool:
        """Since the matmuls were first done, and so could not be done again now."""
        tensors = self.c.program.tensors
        overwritten = {later.replaces for later in tensors[min(map(tensors.index, self.matmuls)) :] if later.replaces}
        needed = set(tensors_read(value))
        for tensor in reversed(tensors) if overwritten else ():
            needed.update(sources(tensor) if tensor in needed and tensor.body is not None else ())
        return not overwritten.isdisjoint(needed)

    def _loops(self, value: Expr) -> frozenset[Tensor]:
        return frozenset().union(*(_loops_behind(self.c, x) for x in tensors_read(value)))

    def _opened(self, part: Expr) -> Expr:
        """Down to loads of the matmuls."""
        if not isinstance(part, Load) or part.tensor in self.matmuls or part.tensor.body is None:
            return part
        if self.matmuls.isdisjoint(_loops_behind(self.c, part.tensor)):
            return part
        return rewrite(element(part.tensor, part.tensor.body, part), self._opened)

    def may_be_chained(self) -> bool:
        """Not if a reduction needs the matmuls whole anyway. Those that attention has worked out are replaced first."""
        self.value = rewrite(self.value, self._from_attention)
        reductions = (x.body for x in self._loops(self.value) if isinstance(x.body, Reduce))
        return all(self.matmuls.isdisjoint(self._loops(body)) for body in reductions)

    def _from_attention(self, part: Expr) -> Expr:
        if not isinstance(part, Load) or not self.c.program.cotangents:
            return part
        load = seen_through(part, lambda tensor, source: tensor not in self.c.saved and tensor.dtype == source.dtype)
        if isinstance(load.tensor.body, Reduce) and load.tensor not in self.c.saved:
            self._save_weighted_sum(load.tensor, load.tensor.body)
        if load.tensor not in self.c.saved:
            return part
        self.reads_statistics = True
        return Load(self.c.saved[load.tensor], load.index, load.guards)

    def _save_weighted_sum(self, tensor: Tensor, total: Reduce) -> None:
        """The gradient of a softmax needs sum(weights * (grad @ values.T)), which is sum(grad * attended)."""
        c, product = self.c, total.body
        if total.kind != "sum" or len(total.over) != 1 or total.guards:
            return
        while isinstance(load := uncast(product), Load) and load.tensor.body and not load.tensor.body.has_loop:
            product = element(load.tensor, load.tensor.body, load)
        if not (isinstance(product, Apply) and product.name == "mul"):
            return
        if not all(isinstance(uncast(x), Load) for x in product.arguments):
            return
        ends = {*c.program.softmaxes, *c.program.contractions}
        grad, weights = (
            seen_through(find(Load, x)[-1], lambda own, _: own not in ends and own.dtype.is_floating_point)
            for x in product.arguments
        )
        softmax = c.program.softmaxes.get(weights.tensor)
        if grad.tensor not in self.matmuls or not softmax or not (result := c.attention.get(softmax.peak)):
            return
        assert result.body
        (key,), (attend,) = total.over, find(Attend, result.body)
        dot = uncast(c.program.contractions[grad.tensor](grad.index, key))
        # The result's index for this row: its axes are those of the softmax's rows, and one of channels.
        places = {place.atom: given for place, given in zip(attend.place, weights.index, strict=True) if place.axes}
        channels = [axis for axis in result.axes if axis not in places and axis.extent is not ONE]
        if not isinstance(dot, Dot) or weights.index[softmax.dim] is not key.poly or len(channels) != 1:
            return
        rows, values = sorted(dot.operands(), key=lambda side: key in side.axes)
        places |= {channels[0]: dot.inner.poly, attend.over: key.poly}
        ours, theirs = (uncast(without_copies(c, x, unpacks=True)) for x in (substitute(attend.value, places), values))
        if ours is not theirs:
            return
        over = Axis("r", dot.inner.extent)
        term = substitute(
            (Number(rows) * result[(places.get(x, ZERO) for x in result.axes)]).expr, {dot.inner: over.poly}
        )

        def row_sum(index: Index) -> Expr:
            body = substitute(term, dict(zip(tensor.axes, index, strict=True)))
            return Reduce("sum", 0, (over,), body, (), "across", total.size)

        c.saved[tensor] = c.define(tensor.shape, row_sum, tensor.dtype, "delta")
        c.program.stored.add(c.saved[tensor])

    def inlined(self) -> Expr:
        """With the matmuls themselves, however they would have been done on their own."""

        def matmul(part: Expr) -> Expr:
            if not isinstance(part, Load) or part.tensor not in self.matmuls:
                return part
            supported(not part.guards)
            return rewrite(self.c.program.contractions[part.tensor](part.index, self.key), self._oriented)

        return rewrite(self.value, matmul)

    def _oriented(self, part: Expr) -> Expr:
        if not isinstance(part, Dot):
            return part
        rows, keys = sorted((without_copies(self.c, x) for x in part.operands()), key=lambda x: self.key in x.axes)
        if self.key not in keys.axes - rows.axes:
            raise Unsupported
        return part.rebuild((rows, keys), part.indices())
