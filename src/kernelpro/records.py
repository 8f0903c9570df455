"""The values that all parts pass around. They are stored as JSON, so a new field needs a default."""

from __future__ import annotations

from dataclasses import astuple, dataclass, field
from typing import Literal

Precision = Literal["match", "tf32", "half"]
Autocast = Literal["bf16", "fp16"]
Language = Literal["triton", "cuda", "cute"]
Severity = Literal["info", "warning", "error"]
Timing = Literal["measured", "estimated"]
Listing = Literal["sass", "ptx", "ttgir"]
Bound = Literal["memory", "compute", "latency", "mixed"]

CANDIDATE_FILE = "candidate.py"  # under which a worker imports a candidate, and by which its frames are told
MOVE_JOINER = "+"  # between the names of moves that are applied together
NO_FLOAT64 = "no-float64"  # the rule of a check that had to do without its float64 reference
PARTIAL_ESTIMATE, ROOFLINE_ONLY_ESTIMATE = "partial-estimate", "roofline-only"  # the rules of a time that is guessed


class InputError(Exception):
    """Something the user gave cannot be used. The message names the cause; the CLI exits with status 2."""


class MachineError(InputError):
    """This machine cannot do the work just now. It says nothing about the op or any candidate, and is never stored."""


def how_to_install(extra: str) -> str:
    """By path, since the name kernelpro on PyPI is not this project's."""
    return f"in your clone of kernelpro, run pip install '.[{extra}]'"


@dataclass(frozen=True)
class Terms:
    """What a candidate is allowed to do. Coders and the verifier are given the same terms."""

    precision: Precision = "match"
    frozen_weights: bool = False
    seed: int = 0


@dataclass(frozen=True)
class Finding:
    """What one rule saw: the number against its limit, and what to do about it."""

    rule: str
    severity: Severity
    message: str
    fix: str = ""
    kernel: str | None = None
    saving_ms: float | None = None


@dataclass(frozen=True)
class Candidate:
    """A Python file that defines `ModelNew`. If a model gave none, `source` is empty and `summary` says why."""

    source: str
    summary: str = ""
    coder: str = "user"
    backend: Language = "triton"
    plan: str | None = None  # the built-in coder's plan as JSON, from which it derives the next ones
    move: str | None = None  # the name of the move that made it from its parent
    exchange: int | None = None  # with the model that wrote it
    covers: str = ""  # the calls for which its kernels run, in words, where its coder knows them
    rationale: str = ""  # the plan that a model stated before it wrote

    @property
    def is_by_model(self) -> bool:
        return self.coder not in ("user", "compiler")


@dataclass(frozen=True)
class Verdict:
    verdict: Literal["accept", "reject", "undecided"]
    findings: tuple[Finding, ...] = ()
    verified_on: Literal["gpu", "interpreter"] | None = None
    crashed: bool = False  # rejected without giving an answer: it did not build, raised, hung or died
    complete: bool = True  # False if only the cheap checks ran
    checks: tuple[str, ...] = ()


@dataclass(frozen=True)
class Binary:
    """What the compiled code and the launch say about one kernel."""

    programs: int
    threads: int
    registers: int
    spill_bytes: int
    shared_bytes: int
    opcodes: dict[str, int] = field(default_factory=dict)  # SASS mnemonics with their suffixes, such as LDG.E.128
    sector_use: float | None = None  # the share of the bytes in the 32-byte sectors it touches that it asked for
    reread_bytes: int = 0  # fetched from DRAM a second time
    atomics_per_address: float = 0.0
    lines: dict[str, int] = field(
        default_factory=dict
    )  # source line of its main load, scattered, atomic, dot and so on


@dataclass(frozen=True)
class Step:
    """The work of one generated kernel or one PyTorch op, summed over its launches in one call."""

    name: str  # the kernel's function name, or the op's, such as aten.convolution
    generated: bool
    time_ms: float
    launches: int = 1
    bytes_moved: int = 0
    flops: int = 0  # of matmuls and convolutions
    bound: Bound = "memory"
    binary: Binary | None = None
    idle_ms: float = 0.0  # the part of time_ms in which the GPU waits for the host to launch it
    instructions: int = 0  # issued by warps
    operands: str = ""  # of most of its FLOPs: fp64, fp32, tf32, fp16, bf16, fp8 or int8
    syncs: int = 0  # times the host waits for its result
    handed_bytes: int = 0  # read from what an earlier step of the call wrote
    host_bytes: int = 0  # copied between the host and the GPU
    guessed_lines: tuple[int, ...] = ()  # of loops and branches that depend on values which the estimate lacks


@dataclass(frozen=True)
class Measurement:
    """One call at full size. Every time in it is of the one kind that `timing` names."""

    timing: Timing
    time_ms: float
    spread_ms: float = 0.0
    baselines_ms: dict[str, float] = field(default_factory=dict)  # "eager", and "compile" or "start" if run
    baseline_spreads_ms: dict[str, float] = field(default_factory=dict)
    floor_ms: float = 0.0
    steps: tuple[Step, ...] = ()
    peak_bytes: int | None = None  # beyond the inputs and the weights; measured or estimated, as the times are
    baseline_peak_bytes: dict[str, int] = field(default_factory=dict)
    gradient_bytes: int = 0  # of the inputs and the weights, which `peak_bytes` includes
    joules: float | None = None  # from the card's energy counter
    idle_watts: float | None = None  # what the card drew at rest, which `joules` includes
    proxy_joules: float | None = None  # modelled from traffic and instructions: for ranking only


@dataclass(frozen=True)
class Counters:
    """What the profilers measured of one call, under the names that docs/profiling.md lists."""

    kernels: dict[str, dict[str, float]] = field(default_factory=dict)  # by name, from ncu
    bounds: dict[str, Bound] = field(default_factory=dict)
    timeline: dict[str, float] = field(default_factory=dict)  # from nsys, summed over its "timed_calls"


@dataclass(frozen=True)
class CompileEstimate:
    """The estimated time of `torch.compile` on the op, at the run's precision."""

    time_ms: float | None = None
    reason: str = ""  # why there is none, in words that can follow "because"


@dataclass(frozen=True)
class Knowledge:
    """The knowledge base that a run or a batch began with."""

    path: str
    digest: str  # of its active entries
    entries: int
    learnt: tuple[str, ...] = ()  # the entries that the run added

    def __str__(self) -> str:
        return f"knowledge base {self.digest} ({self.entries} entries)"


@dataclass(frozen=True)
class Usage:
    """What requests to language models took."""

    requests: int = 0
    input_tokens: int = 0  # those read from the cache and written to it among them
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    dollars: float = 0.0
    unpriced: bool = False  # `dollars` leaves out a model whose price is not known
    estimated: bool = False  # some tokens were reckoned from the text, since the server did not count them

    def __add__(self, other: Usage) -> Usage:
        pairs = zip(astuple(self), astuple(other), strict=True)
        return Usage(*(a or b if isinstance(a, bool) else a + b for a, b in pairs))

    def __str__(self) -> str:
        tokens = f"{self.input_tokens:,} tokens in ({self.cache_read_tokens:,} cached) and {self.output_tokens:,} out"
        cost = f"{'at least ' * self.unpriced}${self.dollars:.4f}"
        cost = "price not known" if self.unpriced and not self.dollars else cost
        return f"{self.requests} request{'s' * (self.requests != 1)}, {'about ' * self.estimated}{tokens}, {cost}"


@dataclass(frozen=True)
class Node:
    """One candidate in the search tree, with all that was learnt about it."""

    id: int
    parent: int | None
    candidate: Candidate
    verdict: Verdict
    measurement: Measurement | None = None
    findings: tuple[Finding, ...] = ()  # the profiler's, most valuable first
    moves: tuple[str, ...] = ()  # what the critic would try next, by name
    elapsed_s: float = 0.0
    direction: str = ""  # what a model critic would try next, in words
    critic_exchange: int | None = None
    counters: Counters | None = None

    @property
    def has_guessed_time(self) -> bool:
        is_estimated = self.measurement is not None and self.measurement.timing == "estimated"
        return is_estimated and any(x.rule in (PARTIAL_ESTIMATE, ROOFLINE_ONLY_ESTIMATE) for x in self.verdict.findings)
