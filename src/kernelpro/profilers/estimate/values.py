"""The values of fake tensors. Each write is noted, and is carried out on the CPU only if its result is asked for."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from kernelpro.intercept.internals import FakeTensor, without_dispatch_modes
from kernelpro.intercept.torch_calls import Contents, Effort, storage_id, tensors_in
from kernelpro.intercept.triton_launches import map_tensors

# Work is counted, not timed, so that an estimate is the same on every machine. A unit takes about 5 ns.
MOST_WORK: dict[Effort, float] = {"little": 1 << 25, "much": 1 << 28, "assume": 1 << 28}
MOST_WORK_IN_ALL = 1 << 29
WORK_PER_CALL = 1 << 14
BYTES_PER_WORK = 2

Interpreter = Callable[[], AbstractContextManager[Any]]  # inside it, launches on CPU tensors are run


@dataclass(eq=False)
class Version:
    """What one storage holds between two writes."""

    nbytes: int
    dtype: torch.dtype
    find_write: Callable[[], Write | None] = lambda: None
    data: torch.Tensor | None = None  # its bytes, once they are worked out
    is_assumed: bool = False
    is_blank: bool = False  # allocated, and never written

    @cached_property
    def write(self) -> Write | None:
        return self.find_write()


@dataclass(frozen=True)
class View:
    """A tensor at one moment. It keeps no fake tensor alive."""

    version: Version
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def over(self, data: torch.Tensor) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype).set_(data.untyped_storage(), self.offset, self.shape, self.stride)


@dataclass(eq=False)
class Write:
    """A PyTorch op or a launch. `run` takes `arguments` with CPU tensors in place of the views."""

    run: Callable[[Any], Any]
    arguments: Any
    operands: list[Version]
    extra_work: Callable[[], float]
    seed: int
    changed: dict[Version, Version] = field(default_factory=dict)  # what it overwrites, and with what
    results: dict[int, View] = field(default_factory=dict)  # by position among the tensors that `run` returns

    @cached_property
    def work(self) -> float:
        versions = [*self.operands, *(view.version for view in self.results.values())]
        moved = sum(version.nbytes for version in versions) / BYTES_PER_WORK
        return WORK_PER_CALL + moved + (self.extra_work() if moved <= MOST_WORK_IN_ALL else 0)


class Values:
    """A float tensor that costs too much to work out may be assumed to be standard normal, as a router's scores are."""

    def __init__(self, interpreter: Interpreter | None = None) -> None:
        self.interpreter = interpreter
        self._versions: dict[int, Version] = {}
        self._adopted: set[int] = set()
        self._writes, self._spent = 0, 0.0

    def follows(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, FakeTensor) or storage_id(tensor) in self._versions

    def view(self, tensor: torch.Tensor) -> View:
        if tensor.layout != torch.strided:
            return View(Version(0, tensor.dtype), tensor.dtype, (), (), 0)
        version = self._versions.get(storage_id(tensor)) or _first_version(tensor)
        return View(version, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def allocate(self, tensor: torch.Tensor) -> None:
        self._renew(tensor, lambda: None).is_blank = True

    def forget(self, tensors: Sequence[torch.Tensor]) -> None:
        """Something that cannot be run here may have written to them."""
        for tensor in tensors:
            self._renew(tensor, lambda: None)

    def forget_all_written(self) -> None:
        self._versions = {key: version for key, version in self._versions.items() if key in self._adopted}

    def adopt(self, tensor: torch.Tensor, find_source: Callable[[], View | None]) -> None:
        """`tensor` holds what `find_source` gives, which is called only if the values are needed."""

        def find_write() -> Write | None:
            source = find_source()
            if source is None or (source.shape, source.dtype) != (own.shape, own.dtype):
                return None
            return Write(lambda given: given, source, [source.version], float, 0, results={0: own})

        self._renew(tensor, find_write)
        self._adopted.add(storage_id(tensor))
        own = self.view(tensor)

    def note(
        self,
        run: Callable[[Any], Any],
        arguments: Any,
        changed: Sequence[torch.Tensor],
        results: Sequence[torch.Tensor] = (),
        extra_work: Callable[[], float] = float,
    ) -> None:
        views: dict[int, Version] = {}

        def viewed(tensor: torch.Tensor) -> View:
            view = self.view(tensor)
            version = views.setdefault(storage_id(tensor), view.version)
            return View(version, view.dtype, view.shape, view.stride, view.offset)

        self._writes += 1
        write = Write(run, map_tensors(viewed, arguments), list(views.values()), extra_work, self._writes)
        for key, tensor in {storage_id(tensor): tensor for tensor in changed}.items():
            write.changed[views[key]] = self._renew(tensor, lambda: write)
        for position, tensor in enumerate(results):
            if storage_id(tensor) not in views and tensor.layout == torch.strided:
                self._renew(tensor, lambda: write)
                write.results[position] = self.view(tensor)

    def _renew(self, tensor: torch.Tensor, find_write: Callable[[], Write | None]) -> Version:
        nbytes = tensor.untyped_storage().nbytes() if tensor.layout == torch.strided else 0
        version = self._versions[storage_id(tensor)] = Version(nbytes, tensor.dtype, find_write)
        return version

    def contents(self, tensors: Sequence[torch.Tensor]) -> Contents:
        """What these tensors hold now, to be asked later."""
        versions = {key: self._versions[key] for key in map(storage_id, tensors) if key in self._versions}

        def read(tensor: torch.Tensor, effort: Effort) -> torch.Tensor | None:
            version = versions.get(storage_id(tensor))
            with on_real_tensors():
                data = self._data(version, effort) if version else None
                offset = int(tensor.storage_offset())
                view = version and View(version, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)
                return view.over(data) if view and data is not None else None

        return read

    def _data(self, version: Version, effort: Effort) -> torch.Tensor | None:
        writes = self._plan(version, effort, may_assume=False)
        if writes is None and effort == "assume":
            writes = self._plan(version, effort, may_assume=True)
        for write in writes or ():
            self._spent += write.work
            if not _carried_out(write):
                break
        return None if version.is_assumed and effort != "assume" else version.data

    def _plan(self, wanted: Version, effort: Effort, may_assume: bool) -> list[Write] | None:
        """The writes that lead to `wanted`, in order; None if one is unknown, or if they cost too much."""
        left = min(MOST_WORK[effort], MOST_WORK_IN_ALL - self._spent)
        ordered: list[Write] = []
        seen: set[Write] = set()
        pending: list[Version | Write] = [wanted]
        while pending:
            if isinstance(current := pending.pop(), Write):
                ordered.append(current)
                continue
            if current.data is not None:
                continue
            is_float = current.dtype.is_floating_point
            if may_assume and is_float and self._plan(current, "little", may_assume=False) is None:
                write: Write | None = _normal_draw(current)
            else:
                write = current.write
            if write is None:
                return None
            if write not in seen:
                seen.add(write)
                if (left := left - write.work) < 0:
                    return None
                pending += [write, *(x for x in write.operands if not (x.is_blank and x in write.changed))]
        return ordered


@contextmanager
def on_real_tensors() -> Iterator[None]:
    """Outside every mode of a dry run."""
    with without_dispatch_modes(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
        yield


def _first_version(tensor: torch.Tensor) -> Version:
    storage = tensor.untyped_storage()
    version = Version(storage.nbytes(), tensor.dtype)
    if storage.device.type == "cpu" and storage.nbytes() <= MOST_WORK["little"]:
        with on_real_tensors():
            version.data = torch.empty(0, dtype=torch.uint8).set_(storage).clone()
    return version


def _normal_draw(version: Version) -> Write:
    def draw(_: None) -> torch.Tensor:
        version.is_assumed = True
        return torch.randn(count)

    count = version.nbytes // version.dtype.itemsize
    return Write(draw, None, [], float, 0, results={0: View(version, version.dtype, (count,), (1,), 0)})


def _carried_out(write: Write) -> bool:
    data = {version: version.data for version in write.operands}
    for old in write.changed:
        data[old] = torch.zeros(old.nbytes, dtype=torch.uint8) if old.data is None else old.data.clone()
    made = {new: data[old] for old, new in write.changed.items()}
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(write.seed)
            arguments = map_tensors(lambda view: view.over(data[view.version]), write.arguments, View)
            results = tensors_in(write.run(arguments))
        for position, view in write.results.items():
            made[view.version] = _laid_out(results[position], view)
    except Exception:  # an op with no CPU kernel, a size that was guessed, or a kernel at fault
        write.work = math.inf
        return False
    for version, contents in made.items():
        if version.data is None:
            version.data = contents
            version.is_assumed |= any(operand.is_assumed for operand in write.operands)
    return True


def _laid_out(result: torch.Tensor, view: View) -> torch.Tensor:
    """The CPU's kernel may choose other strides than the GPU's."""
    if tuple(result.shape) != view.shape:
        raise ValueError(f"{result.shape} is not {view.shape}")
    data = torch.zeros(view.version.nbytes, dtype=torch.uint8)
    once = tuple(slice(None) if stride else slice(1) for stride in view.stride)
    view.over(data)[once].copy_(result[once])
    return data
