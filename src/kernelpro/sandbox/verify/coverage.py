"""Whether the launches at full size write all that is used afterwards, and read all that the op does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy
import torch
from numpy.typing import NDArray

from kernelpro.intercept.torch_calls import LibraryCall, storage_id
from kernelpro.intercept.triton_launches import Launch
from kernelpro.profilers.estimate.call_cost import Recording
from kernelpro.profilers.estimate.cuda_cost import CudaWork
from kernelpro.profilers.estimate.touched import AccessSite, most_touched, sites_of, touched_exactly, touches_both_ends
from kernelpro.profilers.roofline import distinct_bytes

CHEAP_LANES = 1 << 25  # are always gone through one by one
MOST_LANES = 1 << 29  # are, if a sample of them suggests a gap


@dataclass(frozen=True)
class Gap:
    name: str  # of an output, an input or a buffer; empty for a temporary
    message: str
    # "found" names an element, "likely" comes from a sample, and "unknown" depends on data.
    certainty: Literal["found", "likely", "unknown"]
    has_old_values: bool  # zeros, or an input's own, which are a fault only if the op leaves none


UNKNOWN = Gap("", "which elements its launches write could not be worked out", "unknown", False)


def gaps(recording: Recording, results: Mapping[str, torch.Tensor], given: set[int]) -> Iterator[Gap]:
    """`results` are the outputs and the operands, by name. The storages in `given` had values before the call."""
    if in_cuda := [piece for piece in recording.work if isinstance(piece, CudaWork)]:
        yield from _cuda_gaps(recording, in_cuda, results, given)
        return
    stores: dict[int, list[AccessSite]] = defaultdict(list)
    filled, zeroed, checked = set[int](), set[int](), set[tuple[int, int]]()
    sites = {launch: sites_of(launch) for launch in recording.launches}
    is_opaque = any(not site.tensors and not site.is_load for found in sites.values() for site in found)
    if is_opaque or recording.host_reads or recording.findings:  # addresses from a table, or sizes from values
        yield UNKNOWN
        return
    for piece in recording.work:
        for tensor, load in _reads(piece, sites):
            key = storage_id(tensor)
            if stores[key] and key not in filled | zeroed | given and (key, len(stores[key])) not in checked:
                checked.add((key, len(stores[key])))
                yield from _gap("", tensor, stores[key], False, load)
        if isinstance(piece, LibraryCall):
            (zeroed if "zero" in piece.name else filled).update(map(storage_id, piece.outputs))
        for site in sites[piece] if isinstance(piece, Launch) else ():
            for key in {storage_id(tensor) for tensor in site.tensors.values() if not site.is_load}:
                stores[key].append(site)
    for name, tensor in results.items():
        key = storage_id(tensor)
        if key not in filled and (stores[key] or key not in zeroed | given) and tensor.numel():
            yield from _gap(name, tensor, stores[key], key in zeroed | given)


def _cuda_gaps(
    recording: Recording, launches: Sequence[CudaWork], results: Mapping[str, torch.Tensor], given: set[int]
) -> Iterator[Gap]:
    """A sample of blocks shows a bad address or too small a grid, but not that every element is written."""
    samples = [launch.sample for launch in launches if launch.sample]
    yield from (Gap("", sample.fault, "likely", False) for sample in samples if sample.fault)
    calls = [call for call in recording.work if isinstance(call, LibraryCall)]
    filled = given | {storage_id(tensor) for call in calls for tensor in call.outputs}
    for name, tensor in () if recording.launches or recording.findings else results.items():
        written = sum(sample.most_written.get(storage_id(tensor), 0) for sample in samples)
        if storage_id(tensor) not in filled and written < distinct_bytes(tensor):
            message = f"its launches seem to write at most {written / distinct_bytes(tensor):.1%} of {name}"
            yield Gap(name, message, "likely", False)
    yield Gap("", "only three blocks of each CUDA launch were run", "unknown", False)


def unread(recording: Recording, operands: Mapping[str, torch.Tensor]) -> Iterator[Gap]:
    """For an op that needs every element of its operands."""
    sites = [site for launch in recording.launches for site in sites_of(launch) if site.is_load]
    by_library = {storage_id(x) for call in recording.work if isinstance(call, LibraryCall) for x in call.inputs}
    is_known = not (recording.findings or recording.host_reads) and all(site.tensors for site in sites)
    is_known = is_known and not any(isinstance(piece, CudaWork) for piece in recording.work)
    for name, tensor in operands.items() if is_known else ():
        loads = [site for site in sites if storage_id(tensor) in map(storage_id, site.tensors.values())]
        if loads and storage_id(tensor) not in by_library and all(site.has_known_addresses for site in loads):
            found = (gap for gap in _gap(name, tensor, loads, False) if gap.certainty != "unknown")
            yield from (replace(gap, certainty="likely") for gap in found)


def _reads(piece: object, sites: Mapping[Launch, list[AccessSite]]) -> Iterator[tuple[torch.Tensor, AccessSite | None]]:
    if isinstance(piece, LibraryCall):
        overwrites = piece.name in ("aten.copy_", "aten.fill_", "aten.zero_") or piece.name.endswith("_like")
        yield from ((tensor, None) for tensor in piece.inputs[overwrites:] if not piece.name.startswith("aten.new_"))
    elif isinstance(piece, Launch):
        loads = [site for site in sites[piece] if site.is_load and site.has_known_addresses]
        own = {storage_id(tensor) for site in sites[piece] if not site.is_load for tensor in site.tensors.values()}
        yield from ((x, site) for site in loads for x in site.tensors.values() if storage_id(x) not in own)


def _gap(
    name: str, tensor: torch.Tensor, stores: Sequence[AccessSite], has_old_values: bool, load: AccessSite | None = None
) -> Iterator[Gap]:
    """Of a temporary that a kernel reads, only the elements that `load` takes need to be written."""
    what = name or f"a temporary of shape {list(tensor.shape)}"
    verb, done = ("read", "read") if stores and stores[0].is_load else ("write", "written")
    widths = {site.place.op.operands[0].type.element_bytes for site in (*stores, *filter(None, [load]))}
    if tensor.layout != torch.strided or not tensor.numel():
        return
    if widths - {tensor.element_size()} or not all(site.has_known_count for site in stores):
        yield Gap(name, f"how much of {what} is written depends on data", "unknown", has_old_values)
        return
    written = touched_exactly(stores, tensor, CHEAP_LANES)
    if written is None:
        share = most_touched(stores) * tensor.element_size() / distinct_bytes(tensor)
        is_known = all(site.has_known_addresses for site in stores)
        if share >= 1 - 1e-9 and (not is_known or load or touches_both_ends(stores, tensor)):
            return
        if (written := touched_exactly(stores, tensor, MOST_LANES)) is None:
            part = f"at most {share:.1%}" if share < 1 else "not both ends"
            yield Gap(name, f"its launches seem to {verb} {part} of {what}", "likely", has_old_values)
            return
    if load:
        tiles = load.tiles[load.sample()] if len(load.tiles) else load.tiles
        if not written.all() and any(not written[found].all() for found in load.elements(tiles, tensor)):
            yield Gap(name, f"{load.launch.name} reads elements of {what} that nothing wrote", "likely", False)
    elif not (elements := _as_viewed(written, tensor)).all():
        first = [int(index) for index in numpy.unravel_index(int(elements.argmin()), elements.shape)]
        message = f"{elements.size - int(elements.sum())} elements of {what} are never {done}, the first at {first}"
        yield Gap(name, message, "found" if name else "likely", has_old_values)


def _as_viewed(written: NDArray[numpy.bool_], tensor: torch.Tensor) -> NDArray[numpy.bool_]:
    start = int(tensor.storage_offset())
    return numpy.lib.stride_tricks.as_strided(written[start:], tuple(tensor.shape), tensor.stride(), writeable=False)
