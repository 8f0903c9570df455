"""Tools for the call as a whole: what happens between kernels, and what is left to PyTorch."""

from __future__ import annotations

from functools import partial

from kernelpro.profilers.readers.evidence import Evidence
from kernelpro.tools.rule import Symptom, tool

timeline_tool = partial(tool, scope="timeline")


def _is_a_series(stretch: Evidence, kernels: float, fewest_recorded: int) -> bool:
    """The steps of one call belong together, so two are enough. In a recording they may be unrelated."""
    return kernels >= (2 if "calls" in stretch else fewest_recorded)


@timeline_tool(
    "launch-bound",
    needs=("starved_ms", "kernels", "time_ms"),
    fix="Launch fewer kernels by fusing or batching them, or replay them as a CUDA graph.",
)
def launch_bound(stretch: Evidence) -> Symptom | None:
    """The GPU finishes kernels faster than the host launches them."""
    share, kernels = stretch["starved_ms"] / stretch["time_ms"], stretch["kernels"]
    message = f"The GPU idles for {share:.0%} of the time (limit 20%) between {kernels:,.0f} launches."
    return Symptom(message, share) if share >= 0.2 and _is_a_series(stretch, kernels, 10) else None


@timeline_tool(
    "host-sync",
    needs=("syncs", "sync_idle_ms", "time_ms"),
    fix="Keep values on the GPU: replace .item(), .cpu(), boolean masks and branches on tensors with torch.where, and "
    "read results once, at the end.",
)
def host_sync(stretch: Evidence) -> Symptom | None:
    """The host stops to wait for the GPU, which then waits for the host."""
    syncs, idle_ms, wait_ms = stretch["syncs"], stretch["sync_idle_ms"], stretch.get("sync_wait_ms")
    if "calls" in stretch:
        message = f"The host waits for the GPU {syncs:.0f} times in one call (limit 0)."
        return Symptom(message, idle_ms / stretch["time_ms"], any_size=True) if syncs else None
    reads = stretch.get("read_backs")
    # Explicit waits alone are how programs are timed, so they count only if the GPU idles for it.
    if syncs < 3 or (idle_ms + wait_ms * (reads >= 3)) / stretch["time_ms"] < 0.1:
        return None
    places = f"{reads:,.0f} device-to-host copies" if reads == syncs else f"{syncs:,.0f} synchronisations"
    message = f"The host waits {wait_ms:,.1f} ms in {places}, and the GPU idles {idle_ms:,.1f} ms after them, "
    message += f"of {stretch['time_ms']:,.1f} ms (limit 10%)."
    return Symptom(message, idle_ms / stretch["time_ms"], any_size=True)


@timeline_tool(
    "host-copies",
    needs=("copy_ms", "copy_bytes", "time_ms"),
    fix="Keep the data on the GPU. What must cross should come from pinned memory, with non_blocking=True, on a stream "
    "of its own.",
)
def host_copies(stretch: Evidence) -> Symptom | None:
    """Copies between the host and the GPU take much of the time."""
    share, size = min(1, stretch["copy_ms"] / stretch["time_ms"]), stretch["copy_bytes"]
    if share < 0.1 or size < 1 << 18:
        return None
    pageable = f", {stretch['pageable_bytes'] / size:.0%} of it pageable," if stretch.get("pageable_bytes") else ""
    message = f"Copying {size / 1e6:,.1f} MB to and from the host{pageable} takes {share:.0%} of the time (limit 10%)."
    return Symptom(message, share)


@timeline_tool(
    "unfused-chain",
    needs=("chain_kernels", "chain_saving_ms", "time_ms"),
    fix="Fuse them into one kernel, so that the values in between never reach memory.",
)
def unfused_chain(stretch: Evidence) -> Symptom | None:
    """Kernels follow one another, each reading what the last one wrote."""
    share, length = stretch["chain_saving_ms"] / stretch["time_ms"], stretch["chain_kernels"]
    if share < 0.1 or not _is_a_series(stretch, length, 3):
        return None
    message = f"{length:,.0f} kernels hand their results on through memory, which takes {share:.0%} (limit 10%)."
    return Symptom(message, share)


@tool(
    "library-time",
    needs=("call_share",),
    fix="Generate it, fused with the ops around it, unless it is a large matmul that the library already does well.",
)
def library_time(kernel: Evidence) -> Symptom | None:
    """An op left to PyTorch holds much of the call's time."""
    if kernel.generated or kernel["call_share"] < 0.2:
        return None
    used = max(kernel.get("tensor") / 0.7, kernel.get("fp32") / 0.76 / 1.5, kernel.get("dram") / 0.86 / 2)
    return Symptom(
        f"It is left to PyTorch and takes {kernel['call_share']:.0%} of the call (limit 20%).", max(0, 1 - used) / 2
    )


TOOLS = (launch_bound, host_sync, host_copies, unfused_chain, library_time)
