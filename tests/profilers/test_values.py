"""Estimates, floors and peak memory of work that depends on the integers in its inputs."""

import textwrap
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from torch._subclasses.fake_tensor import FakeTensorMode
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelpro.hardware import load_target
from kernelpro.intercept.fake_gpu import fake_cuda_tensors
from kernelpro.problem import load_problem
from kernelpro.problem.step import Stepper
from kernelpro.profilers import roofline
from kernelpro.profilers.estimate import floor
from kernelpro.profilers.estimate.least_work import LeastWork
from kernelpro.profilers.estimate.values import Values, on_real_tensors
from kernelpro.records import Binary, Step, Terms
from kernelpro.sandbox import interpreter
from kernelpro.sandbox.verify.model_runner import Setup
from kernelpro.sandbox.workers.full_size import DryRunWorker
from kernelpro.tools.prediction import predict

H100 = load_target("h100")
EXAMPLES = Path(__file__).parents[2] / "examples"
WIDTH = 128
COUNTS = [0, 4096, 70, 1, 900, 0, 2048, 333]


@pytest.fixture
def given():
    """Makes fake tensors, with the values of a list or with none, and estimates a call on them."""
    values = Values(lambda: interpreter.install(in_batches=True))

    class Given:
        def empty(self, *shape, dtype=torch.bfloat16):
            return torch.empty(shape, dtype=dtype, device="cuda")

        def integers(self, numbers):
            with on_real_tensors():
                source = values.view(torch.tensor(numbers, dtype=torch.int32))
            values.adopt(fake := self.empty(*source.shape, dtype=torch.int32), lambda: source)
            return fake

        def estimate(self, call):
            _, steps, findings = predict(call, H100, "match", values)
            return steps[-1], [finding.rule for finding in findings]

    with fake_cuda_tensors(), FakeTensorMode(allow_non_fake_inputs=True):
        yield Given()


@triton.jit
def segment_gram(x, counts, out, GROUPS: tl.constexpr, BLOCK: tl.constexpr, FORM: tl.constexpr):
    group, groups, cols = tl.program_id(0), tl.arange(0, GROUPS), tl.arange(0, 128)
    if FORM == "sum":
        start = tl.sum(tl.where(groups < group, tl.load(counts + groups), 0))
        end = start + tl.load(counts + group)
    elif FORM == "scan":
        end = tl.sum(tl.where(groups == group, tl.cumsum(tl.load(counts + groups), 0), 0))
        start = end - tl.load(counts + group)
    elif FORM == "for":
        start, end = 0, 0
        for earlier in range(group + 1):
            start, end = end, end + tl.load(counts + earlier)
    elif FORM == "while":
        start, end, earlier = 0, 0, 0
        while earlier <= group:
            start, end, earlier = end, end + tl.load(counts + earlier), earlier + 1
    else:  # they are the ends
        start, end = tl.load(counts + group - 1, group > 0, 0), tl.load(counts + group)
    total = tl.zeros((128, 128), tl.float32)
    for first in range(start, end, BLOCK):
        rows = first + tl.arange(0, BLOCK)
        tile = tl.load(x + rows[:, None] * 128 + cols, (rows < end)[:, None], 0)
        total = tl.dot(tl.trans(tile), tile, total)
    tl.store(out + group * 128 * 128 + cols[:, None] * 128 + cols, total)


@triton.jit
def running_sum(counts, ends, GROUPS: tl.constexpr):
    tl.store(ends + tl.arange(0, GROUPS), tl.cumsum(tl.load(counts + tl.arange(0, GROUPS)), 0))


def gram(given, counts, block=64, form="sum"):
    x, out = given.empty(sum(COUNTS), WIDTH), given.empty(8, WIDTH, WIDTH, dtype=torch.float32)
    return lambda: segment_gram[(8,)](x, counts() if callable(counts) else counts, out, 8, block, form)


def padded_flops(block):
    return 2 * WIDTH * WIDTH * sum(triton.cdiv(count, block) * block for count in COUNTS)


@pytest.mark.parametrize(("form", "block"), [("sum", 16), ("sum", 64), ("scan", 64), ("for", 64), ("while", 64)])
def test_trip_counts_come_from_the_integer_inputs(given, form, block):
    step, rules = given.estimate(gram(given, given.integers(COUNTS), block, form))
    assert (step.flops, rules) == (padded_flops(block), [])
    assert step.bytes_moved == pytest.approx(sum(COUNTS) * WIDTH * 2 + 8 * WIDTH * WIDTH * 4, rel=0.03)


def test_integers_that_pytorch_or_an_earlier_kernel_computes_are_followed(given):
    counts = given.integers(COUNTS)

    def by_kernel():
        running_sum[(1,)](counts, ends := torch.empty_like(counts), 8)
        return ends

    for ends in (lambda: counts.cumsum(0), by_kernel):
        step, rules = given.estimate(gram(given, ends, form="ends"))
        assert (step.flops, rules) == (padded_flops(64), [])


def test_a_loop_that_is_guessed_says_so_and_gains_nothing_from_a_smaller_step(given):
    (small, rules), (large, _) = (
        given.estimate(gram(given, given.empty(8, dtype=torch.int32), block)) for block in (16, 64)
    )
    assert rules == ["partial-estimate"] and small.flops == large.flops > 0


def test_scores_that_cost_too_much_are_taken_as_random_and_said_to_be(given):
    scores = given.empty(sum(COUNTS), 8)

    def counts():
        return (scores.argmax(1)[:, None] == torch.arange(8, device="cuda")).sum(0)

    step, rules = given.estimate(gram(given, counts))
    assert rules == ["partial-estimate"]
    assert 1 <= step.flops / (2 * WIDTH * WIDTH * sum(COUNTS)) < 1.07


@triton.jit
def paged_sum(pool, table, lengths, out, PAGES: tl.constexpr, FORM: tl.constexpr):
    """Programs along the second axis read the same pages, as the heads of a group do."""
    row, cols, tokens = tl.program_id(0), tl.arange(0, 128), tl.arange(0, 64)
    length, total = tl.load(lengths + row), tl.zeros((64, 128), tl.float32)
    if FORM == "return":  # noqa: SIM102
        if length == 0:
            return
    for page in range(tl.cdiv(length, 64) if FORM == "end" else PAGES):
        at = pool + tl.load(table + row * PAGES + page).to(tl.int64) * 64 * 128 + tokens[:, None] * 128 + cols
        total += tl.load(at, (page * 64 + tokens < length)[:, None] | (FORM == "return"), 0)
    tl.store(out + row * 128 + cols, tl.sum(total, 0))


def paged(given, lengths, form="end", heads=1, pages=64):
    rows = len(lengths)
    table = given.integers(
        [[(row * pages + page) * 7 % (rows * pages) for page in range(pages)] for row in range(rows)]
    )
    pool, out, lengths = given.empty(rows * pages, 64, WIDTH), given.empty(rows, WIDTH), given.integers(lengths)
    return given.estimate(lambda: paged_sum[(rows, heads)](pool, table, lengths, out, pages, form))[0]


@pytest.mark.parametrize(("form", "heads"), [("end", 1), ("mask", 1), ("end", 2)])
def test_only_the_pages_up_to_each_length_are_read(given, form, heads):
    lengths = [row * 37 % 4096 for row in range(64)]
    step = paged(given, lengths, form, heads)
    assert step.bytes_moved == pytest.approx(sum(lengths) * WIDTH * 2, rel=0.1)
    assert step.time_ms > roofline.floor_ms(sum(lengths) * WIDTH * 2, (), H100)


def test_a_program_that_returns_early_does_no_more(given):
    step = paged(given, [4096, 0, 0, 0] * 64, "return")
    assert step.bytes_moved == pytest.approx(64 * 4096 * WIDTH * 2, rel=0.02)


def test_one_long_program_holds_up_the_launch(given):
    even, uneven = (paged(given, lengths, pages=512) for lengths in ([256] * 128, [32768] + [0] * 127))
    assert uneven.bytes_moved == pytest.approx(even.bytes_moved, rel=0.02)
    assert uneven.time_ms > 10 * even.time_ms


@triton.jit
def described_product(a, b, c, K: tl.constexpr):
    row, col, total = tl.program_id(0) * 128, tl.program_id(1) * 256, tl.zeros((128, 256), tl.float32)
    for start in range(0, K, 64):
        total = tl.dot(a.load([row, start]), b.load([col, start]).T, total)
    c.store([row, col], total.to(tl.bfloat16))


def test_fp8_runs_at_its_own_rate_and_nothing_beats_the_tensor_cores(given):
    def product(dtype):
        a, b, c = given.empty(4096, 16384, dtype=dtype), given.empty(4096, 16384, dtype=dtype), given.empty(4096, 4096)
        blocks = zip((a, b, c), ([128, 64], [256, 64], [128, 256]), strict=True)
        described = [TensorDescriptor.from_tensor(*pair) for pair in blocks]
        return given.estimate(lambda: described_product[(32, 16)](*described, 16384, num_warps=8))[0]

    wide, narrow = product(torch.bfloat16), product(torch.float8_e4m3fn)
    assert (wide.operands, narrow.operands) == ("bf16", "fp8") and narrow.time_ms < 0.7 * wide.time_ms
    assert narrow.bytes_moved >= 2 * 4096 * 16384 + 2 * 4096 * 4096
    assert all(step.time_ms >= roofline.floor_ms(0, [step], H100) for step in (wide, narrow))


def dry_run_of(path, backward=False, **sizes):
    problem = load_problem(path, {name: str(size) for name, size in sizes.items()}, backward)
    return problem, DryRunWorker(Setup((problem,), problem, "cpu", H100, Terms(), Path.cwd())).reference("match")


def written(folder, body, inputs):
    text = f"import torch\n\ndef op({', '.join('abc'[: len(inputs)])}):\n{textwrap.indent(body, '    ')}\n\n"
    (path := folder / "op.py").write_text(f"{text}def get_inputs():\n    return [{', '.join(inputs)}]\n")
    return path


def flops_of(dry):
    return sum(step.flops for step in dry.least.steps)


@pytest.mark.parametrize(
    ("name", "backward", "flops", "operands"),
    [
        ("moe_weight_gradient", False, 2 * 57768 * 2880 * 5760, "bf16"),
        ("llm/moe_expert_loop", False, 2 * 8192 * 4 * 3 * 2048 * 1408, "bf16"),
        ("llm/moe_grouped_mm", False, 2 * 4096 * 2048 * (4 * 3 * 768 + 64), "bf16"),
        ("llm/fp8_linear", False, 2 * 4096 * 4096 * 14336, "fp8"),
        ("llm/linear_cross_entropy", True, 3 * 2 * 8192 * 4096 * 128256, "bf16"),
        ("llm/causal_attention", True, 6 * 4 * 32 * 2048 * 2048 * 128, "bf16"),
    ],
)
def test_the_floor_has_the_flops_of_the_op(name, backward, flops, operands):
    _, dry = dry_run_of(EXAMPLES / f"{name}.py", backward)
    assert [(step.flops, step.operands) for step in dry.least.steps] == [(pytest.approx(flops), operands)]
    assert not dry.findings


def test_the_floor_reads_keys_only_up_to_each_length_and_each_page_once():
    problem, dry = dry_run_of(EXAMPLES / "llm/gqa_decode.py", BATCH=8, LENGTH=32, DIM=8)
    q, *_, lengths = problem.inputs()
    assert dry.least.bytes_moved == pytest.approx(int(lengths.sum()) * 2 * 8 * 8 * 2 + 2 * q.nbytes, rel=0.01)
    problem, dry = dry_run_of(EXAMPLES / "llm/paged_decode.py", POOL=64, PAGES_EACH=64, KV_HEADS=1, DIM=8, HEADS=1)
    assert dry.least.bytes_moved == pytest.approx(sum(x.nbytes for x in problem.inputs()), rel=0.2)


@pytest.mark.parametrize(
    "masked",
    [
        "scores.masked_fill(~kept, -torch.inf)",
        "torch.where(kept, scores, -1e9)",
        "scores + torch.zeros(512, 512, device=a.device).masked_fill(~kept, -torch.inf)",
    ],
)
def test_causal_attention_that_is_written_out_needs_half_of_its_flops(tmp_path, masked):
    body = "kept, scores = torch.ones(512, 512, dtype=torch.bool, device=a.device).tril(), a @ b.mT / 8\n"
    path = written(tmp_path, f"{body}return ({masked}).softmax(-1) @ c", ["torch.randn(4, 512, 64)"] * 3)
    for backward, matmuls in ((False, 2), (True, 6)):
        assert flops_of(dry_run_of(path, backward)[1]) == pytest.approx(matmuls * 4 * 512 * 512 * 64, rel=0.01)


def test_the_floor_of_a_gather_and_of_a_product_that_was_only_widened(tmp_path):
    inputs = ["torch.randn(1 << 20, 64)", "torch.arange(1000) % 10"]
    assert dry_run_of(written(tmp_path, "return a[b].sum(0)", inputs))[1].least.bytes_moved == 11 * 256 + 8000
    inputs = ["torch.randn(512, 512).to(torch.float8_e4m3fn)"] * 2
    (step,) = dry_run_of(written(tmp_path, "return (a.float() * 2) @ b.float()", inputs))[1].least.steps
    assert step.operands == "fp8"


def test_the_floor_is_the_ops_unless_a_candidate_does_clearly_less():
    least = LeastWork(1 << 20, (Step("", False, 0, flops=690 * 10**9, operands="bf16"),))

    def floor_ms(flops, time_ms):
        steps = [Step("kernel", True, time_ms, bytes_moved=1 << 20, flops=int(flops * 690e9), operands="bf16")]
        return floor.floor_ms(least, 1 << 20, steps, time_ms, H100, "match")

    assert [floor_ms(2, 3), floor_ms(0, 3), floor_ms(0.5, 3)] == pytest.approx([1, 1, 0.5])
    assert floor_ms(0, 0.1) < 0.1


def test_work_that_could_not_be_counted_is_the_ops():
    least = LeastWork(1 << 20, (Step("", False, 0, flops=690 * 10**9, operands="bf16"),))
    guessed = Step("triton", True, 0.2, bytes_moved=1 << 20, flops=69 * 10**9, operands="bf16", guessed_lines=(3,))
    unread = Step("cuda", True, 0.01, bytes_moved=1 << 20, binary=Binary(132, 384, 168, 0, 0, {"HGMMA.64x256x16": 4}))
    (guessed,), (unread,) = (floor.with_uncounted_work([step], least, H100, "match") for step in (guessed, unread))
    assert guessed.time_ms == pytest.approx(2) and unread.time_ms >= 1 and unread.bound == "compute"


@pytest.mark.parametrize(
    ("name", "backward", "sizes"),
    [
        ("linear_cross_entropy", True, {"TOKENS": 256, "HIDDEN": 64, "VOCAB": 2048}),
        ("gqa_decode", False, {"BATCH": 4, "LENGTH": 256}),
        ("selective_scan", False, {"STEPS": 16}),
    ],
)
def test_peak_memory_is_what_the_cpus_allocator_sees(tmp_path, name, backward, sizes):
    """In fp32, since the CPU's bf16 matmuls take buffers of their own."""
    (path := tmp_path / "op.py").write_text((EXAMPLES / f"llm/{name}.py").read_text().replace("bfloat16", "float32"))
    problem, dry = dry_run_of(path, backward, **sizes)
    step, inputs = Stepper(problem).of(problem.model()), problem.inputs()
    with torch.no_grad():
        step(*inputs)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            step(*inputs)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).cumsum(0)
    assert dry.peak_bytes == pytest.approx(int(held.max()), rel=0.02)
    assert dry.gradient_bytes == backward * (256 + 2048) * 64 * 4
