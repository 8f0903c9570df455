"""Compile a Triton kernel for a chip that is not here, and estimate its time."""

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelpro import tools
from kernelpro.hardware import load_target
from kernelpro.profilers.estimate import kernel_cost
from kernelpro.profilers.estimate.call_cost import estimate
from kernelpro.profilers.estimate.dry_run import Recording, dry_run, record
from kernelpro.profilers.estimate.footprint import footprint, overflowing_lines
from kernelpro.profilers.readers import sass, ttir
from kernelpro.records import Measurement
from tests.profilers.dry_runs import GIB, H200, empty, scale, scaling, step_of, warnings

pytestmark = pytest.mark.usefixtures("fake_tensors")


@triton.jit
def normalise(x, y, cols, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * cols + tl.arange(0, BLOCK)
    total, source = 0.0, x + at
    for _ in range(0, cols, BLOCK):
        total += tl.sum(tl.load(source))
        source += BLOCK
    for start in range(0, cols, BLOCK):
        tl.store(y + at + start, tl.load(x + at + start) / total)


@triton.jit
def softmax(x, y, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at)
    value = tl.exp(value - tl.max(value))
    tl.store(y + at, value / tl.sum(value))


@triton.jit
def product(a, b, c, n, b_k, b_n, TILE: tl.constexpr, PRECISION: tl.constexpr, TMA: tl.constexpr = False):
    rows, cols = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, n, 32):
        ks = start + tl.arange(0, 32)
        left = a.load([tl.program_id(0) * TILE, start]) if TMA else tl.load(a + rows[:, None] * n + ks)
        total = tl.dot(left, tl.load(b + ks[:, None] * b_k + cols * b_n), total, input_precision=PRECISION)
    tl.store(c + rows[:, None] * n + cols, total)


@triton.jit
def add_up(x, y, slots, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(y + at % slots, tl.load(x + at), sem="relaxed")


@triton.jit
def look_up(table, ids, y, limit, WIDTH: tl.constexpr):
    if tl.program_id(0) >= limit:
        return
    row, step = tl.load(ids + tl.program_id(0)), 0
    while step < row % 3:
        step += 1
    if row >= 0:
        tl.store(
            y + tl.program_id(0) * WIDTH + tl.arange(0, WIDTH),
            tl.load(table + row * WIDTH + tl.arange(0, WIDTH)) + step,
        )


def multiplying(tile=128, precision="tf32", along_k=True, tma=False, n=4096, **options):
    a, b, c = empty(n, n), empty(n, n), empty(n, n)
    strides, grid = (1, n) if along_k else (n, 1), (n // tile, n // tile)
    return lambda: product[grid](
        TensorDescriptor.from_tensor(a, [tile, 32]) if tma else a, b, c, n, *strides, tile, precision, tma, **options
    )


def test_a_plain_copy_sits_at_the_roof():
    step = step_of(scaling(1024))
    assert (step.name, step.generated, step.bound, step.bytes_moved) == ("scale", True, "memory", GIB)
    assert step.time_ms == pytest.approx(0.2556, rel=0.05)  # measured on an H200
    assert step.binary.opcodes["LDG.E.128"] == 2
    assert [finding.rule for finding in tools.advise(Measurement("estimated", 0, steps=(step,)), H200)] == [
        "at-memory-roof"
    ]


def test_only_the_bytes_touched_count():
    assert step_of(scaling(1024, n=1 << 20, size=1 << 30)).bytes_moved == 8 << 20
    x, ids, y = empty(1 << 20, 256), empty(4096, dtype=torch.int64), empty(4096, 256)
    assert step_of(lambda: look_up[(4096,)](x, ids, y, 4096, 256)).bytes_moved == pytest.approx(8 << 20, rel=0.02)


@pytest.mark.parametrize(
    ("launch", "rule"),
    [
        (lambda: scaling(1024, n=1 << 24, stride=32), "uncoalesced-access"),
        (lambda: scaling(128, n=1 << 28, dtype=torch.float16), "narrow-loads"),
        (lambda: scaling(128, n=1 << 28, dtype=torch.float16), "tiny-programs"),
        (lambda: scaling(1024, WIDE=True), "fp64-use"),
        (lambda: multiplying(64, "ieee"), "no-tensor-cores"),
        (lambda: multiplying(32), "no-wgmma"),
        (lambda: multiplying(along_k=False), "bank-conflicts"),
    ],
)
def test_faults_show_in_the_compiled_code(launch, rule):
    assert rule in warnings(step_of(launch()))


def test_a_finding_names_the_line():
    (finding,) = tools.advise(
        Measurement("estimated", 0, steps=dry_run(scaling(1024, WIDE=True), H200)), H200, ["fp64-use"]
    )
    assert finding.message.startswith(f"Line {scale.starting_line_number + 4}:")


def test_spills_cost_time():
    x = empty(4096, 32768)
    spilling, fitting = (step_of(lambda w=warps: softmax[(4096,)](x, x, 32768, num_warps=w)) for warps in (4, 16))
    assert spilling.binary.spill_bytes > 0 == fitting.binary.spill_bytes
    assert spilling.time_ms > 1.4 * fitting.time_ms  # measured: 0.52 against 0.26 ms
    assert warnings(spilling)[0] == "register-spills"


@triton.jit
def sine(x, BLOCK: tl.constexpr):
    at = x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(at, tl.sin(tl.load(at)))


def test_the_stack_that_sin_needs_is_no_spill():
    x = empty(1 << 27)
    step = step_of(lambda: sine[(1 << 18,)](x, 512))
    assert (step.binary.spill_bytes, warnings(step)) == (0, [])
    assert step.time_ms < 1.3 * step_of(scaling(512)).time_ms


def test_only_spills_inside_the_matmuls_loop_count_for_each_of_its_steps():
    lines = ["STL [R1], R4", "LDL R5, [R1]", "HGMMA.64x256x16 R24, gdesc[UR4], R24", "@P0 BRA 0x10", "LDL R4, [R1]"]
    lines += ["@P1 BRA 0x0", "LDL R4, [R1]", "EXIT", "BRA 0x20"]
    listing = "".join(f"    /*{16 * at:04x}*/    {line} ;\n" for at, line in enumerate(lines))
    assert sass.spills_in_main_loop(listing) == 1
    assert sass.spills_in_main_loop(listing.replace("HGMMA", "FFMA")) == 3


def test_a_wait_after_each_wgmma_costs_time(monkeypatch):
    wgmma, wait = "HGMMA.64x128x8.F32.TF32 R24, gdesc[UR4], R24 ;\n", "WARPGROUP.DEPBAR.LE gsb0, 0x0 ;\n"
    listings = (wgmma + wait) * 4, wgmma * 4 + wait, (wgmma + wait.replace("0x0", "0x7")) * 4 + wait
    assert list(map(sass.serialised_wgmma, listings)) == [4, 0, 0]
    usual, read = step_of(multiplying(n=1024)), sass.read_cubin
    monkeypatch.setattr(sass, "read_cubin", lambda cubin: replace(read(cubin), serialised_wgmma=8))
    assert step_of(multiplying(n=1024)).time_ms > 1.3 * usual.time_ms


def test_a_second_pass_hits_l2_only_if_rows_are_short():
    def normalising(rows):
        x, y = empty(rows, (1 << 27) // rows), empty(rows, (1 << 27) // rows)
        return step_of(lambda: normalise[(rows,)](x, y, x.shape[1], 1024))

    short, long, few = normalising(1 << 17), normalising(1024), normalising(8)
    assert (short.bytes_moved, long.bytes_moved) == (GIB, 1.5 * GIB)
    assert "redundant-traffic" in warnings(long)
    assert warnings(few)[0] == "small-grid"
    assert few.time_ms > 10 * long.time_ms
    assert "tail-wave" in warnings(normalising(140))


@triton.jit
def copy_twice(x, y, z, cols, BLOCK: tl.constexpr):
    at = tl.program_id(0) * cols + tl.arange(0, BLOCK)
    for start in range(0, cols, BLOCK):
        tl.store(y + at + start, tl.load(x + at + start))
    for start in range(0, cols, BLOCK):
        tl.store(z + at + start, tl.load(y + at + start))


def test_a_program_reads_its_own_short_row_back_from_l2():
    x, y, z = (empty(1 << 26) for _ in range(3))
    moved = [step_of(lambda n=n: copy_twice[((1 << 26) // n,)](x, y, z, n, 512)).bytes_moved for n in (1024, 1 << 18)]
    assert moved == [0.75 * GIB, GIB]


@triton.jit
def divide_by_sum(x, y, rows, cols, HELD: tl.constexpr, BLOCK: tl.constexpr):
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        first = tl.load(x + row * cols + tl.arange(0, HELD))
        total = tl.sum(first)
        for start in range(HELD, cols, BLOCK):
            total += tl.sum(tl.load(x + row * cols + start + tl.arange(0, BLOCK)))
        for start in range(HELD, cols, BLOCK):
            at = row * cols + start + tl.arange(0, BLOCK)
            tl.store(y + at, tl.load(x + at) / total)
        tl.store(y + row * cols + tl.arange(0, HELD), first / total)


@pytest.mark.parametrize(
    ("programs", "cols", "held", "passes"),
    [(132, 1 << 18, 1024, 2), (1024, 1 << 18, 1024, 2), (132, 1 << 13, 1024, 1), (1024, 1 << 18, 1 << 14, 1.94)],
)
def test_what_a_second_loop_reads_of_a_long_row_comes_from_dram_again(programs, cols, held, passes):
    x, y = empty(1 << 28), empty(1 << 28)
    step = step_of(lambda: divide_by_sum[(programs,)](x, y, (1 << 28) // cols, cols, held, 1024, num_warps=16))
    assert step.bytes_moved / GIB == pytest.approx(passes + 1, abs=0.02)


@triton.jit
def gather_rows(table, ids, y):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y + at, tl.load(table + tl.load(ids + at // 512) * 512 + at % 512))


def test_lanes_that_load_one_unknown_index_gather_one_row():
    table, ids = empty(1 << 16, 512), torch.rand(1 << 16, device="cuda").long()
    y = empty(1 << 16, 512)
    assert step_of(lambda: gather_rows[(1 << 15,)](table, ids, y)).binary.sector_use > 0.95


def test_products_are_ranked_as_they_were_measured():
    good = step_of(multiplying())
    assert (good.flops, good.operands, good.bound) == (2 * 4096**3, "tf32", "compute")
    assert not warnings(good)
    for slower in (multiplying(32), multiplying(64, "ieee"), multiplying(along_k=False)):
        assert step_of(slower).time_ms > 2 * good.time_ms
    a = empty(4096, 4096)
    assert good.time_ms > dry_run(lambda: a @ a, H200, "tf32")[0].time_ms  # cuBLAS is not beaten on paper


@pytest.mark.parametrize(("chip", "uses_tma"), [("h200", True), ("a100", False)])
def test_host_descriptors(chip, uses_tma):
    step = step_of(multiplying(64, tma=True, n=1024), load_target(chip))
    assert (step.flops, step.bytes_moved) == (2 * 1024**3, 12 << 20)
    assert any(opcode.startswith("UTMALDG") for opcode in step.binary.opcodes) == uses_tma


@triton.jit
def scaled_product(a, b, scales, c, n, per_row, stride, SCALES_LEFT: tl.constexpr):
    rows, ks = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None], tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for step in range(n // 64):
        left, right = tl.load(a + rows * n + step * 64 + ks), tl.load(b + ks * n + step * 64 + ks[:, None])
        factor = tl.load(scales + rows * per_row + step * stride)
        total = tl.dot(left * factor, right, total) if SCALES_LEFT else tl.dot(left, right * factor, total)
    tl.store(c + rows * 64 + ks, total)


def scaled_work(stride, scales_left):
    a, scales = empty(4096, 4096, dtype=torch.float16), empty(4096, 64 * stride, dtype=torch.float16)
    call = scaled_product[(64,)]
    (launch,) = record(lambda: call(a, a, scales, empty(4096, 64), 4096, 64 * stride, stride, scales_left), H200).work
    return footprint(launch)


def test_only_an_operand_that_goes_through_shared_memory_is_restaged():
    """wgmma takes its left operand from registers, and never its right one."""
    assert [scaled_work(16, scales_left).dots[0].restaged for scales_left in (True, False)] == [0, 64 * 64]


def test_scales_that_share_a_sector_are_waited_for_once():
    near, far = (scaled_work(stride, True).accesses[2].request for stride in (1, 16))
    assert (near.prefetched, near.misses, far.misses) == (False, pytest.approx(1 / 16, abs=0.03), 1)


def test_atomics_on_few_addresses_queue():
    x = empty(1 << 22)
    crowded, spread = (step_of(lambda slots=slots: add_up[(4096,)](x, x, slots, 1024)) for slots in (16, 1 << 22))
    assert warnings(crowded)[0] == "atomic-contention"
    assert "atomic-contention" not in warnings(spread)


@triton.jit
def add_tiles(y, steps, SEM: tl.constexpr):
    for step in range(steps):
        tl.atomic_add(y + (tl.program_id(0) + step) % 256 * 8192 + tl.arange(0, 8192), 1.0, sem=SEM)


def test_a_tile_of_atomics_in_a_loop_goes_at_the_rate_of_l2_and_waits_at_its_fences():
    y = empty(256 * 8192)
    relaxed, fenced = (step_of(lambda sem=sem: add_tiles[(132,)](y, 512, sem)) for sem in ("relaxed", "acq_rel"))
    assert relaxed.time_ms > 132 * 512 * 32768 / (94 * 32 * 1.71) / 1e6
    assert sass.count(fenced.binary.opcodes, "MEMBAR") >= 16
    assert fenced.time_ms > 2 * relaxed.time_ms


def test_what_the_card_would_refuse_is_refused():
    with pytest.raises(OutOfResources, match="shared memory"):
        record(multiplying(), replace(H200, shared_bytes=49152))


def test_an_autotuner_picks_by_the_estimate_and_forgets():
    tuned = triton.autotune([triton.Config({"BLOCK": 128}), triton.Config({"BLOCK": 1024})], key=["n"])(scale)
    x = empty(1 << 27)
    (launch,) = record(lambda: tuned[lambda meta: (len(x) // meta["BLOCK"],)](x, x, len(x), 1), H200).launches
    assert (launch.arguments["BLOCK"], launch.grid) == (1024, (1 << 17, 1, 1))
    assert not tuned.cache


def test_launches_are_specialised_as_on_a_gpu():
    x = empty(4097)
    aligned, shifted = (
        record(lambda v=view: scale[(4,)](v, v, 4096, 1, 1024), H200, False).launches[0] for view in (x, x[1:])
    )
    assert aligned.cubin is None
    assert aligned.ttir.count("tt.divisibility") == shifted.ttir.count("tt.divisibility") + 2
    assert len(aligned.values) == len(ttir.parse(aligned.ttir).arguments) == 3  # a stride of 1 became a constant


def test_ir_that_is_not_understood_still_gets_a_time():
    (launch,) = record(scaling(1024), H200).launches
    with pytest.warns(UserWarning, match="not understood"):
        (step,) = estimate(Recording((replace(launch, ttir="module {}"),)), H200)
    assert step.bytes_moved == GIB


def test_offsets_that_wrap_are_found():
    def lines(n):
        return overflowing_lines(record(scaling(1024, n=n, stride=4), H200, binaries=False).launches[0])

    assert lines(1 << 29) == ()
    assert lines((1 << 29) + 1024) == (scale.starting_line_number + 3,)


@triton.jit
def pick(x_ptr, index_ptr, out_ptr, COLS: tl.constexpr, WIDE: tl.constexpr):
    row = tl.program_id(0)
    col = tl.minimum(tl.maximum(tl.load(index_ptr + row).to(tl.int32), 0), COLS - 1)
    tl.store(out_ptr + row, tl.load(x_ptr + (row.to(tl.int64) if WIDE else row) * COLS + col))


@pytest.mark.parametrize("wide", [False, True])
def test_an_index_that_is_clamped_to_a_row_may_have_32_bits(wide):
    x, index = empty(1 << 15, 1 << 17), empty(1 << 15, dtype=torch.int64)
    (launch,) = record(lambda: pick[(1 << 15,)](x, index, x, 1 << 17, wide), H200, binaries=False).launches
    assert bool(overflowing_lines(launch)) != wide


def test_the_ir_has_types_regions_and_trip_counts():
    x = empty(16, 8192)
    launch = record(lambda: normalise[(16,)](x, x, 8192, 1024), H200, binaries=False).launches[0]
    loop = next(op for op in ttir.parse(launch.ttir).body if op.name == "scf.for")
    assert [value.type for value in loop.results] == [ttir.Type((), "f32"), ttir.Type((1024,), "f32", pointer=True)]
    assert [op.results[0].type for op in loop.walk() if op.name in ("tt.load", "tt.reduce")] == [
        ttir.Type((1024,), "f32"),
        ttir.Type((), "f32"),
    ]
    assert [(access.kind, access.executions, access.bytes) for access in footprint(launch).accesses] == [
        (kind, 8, 32768) for kind in ("load", "load", "store")
    ]


@triton.jit
def copy_tiles(x, y, width, BLOCK: tl.constexpr):
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(1) * width + columns
    tl.store(y + at, tl.load(x + at, columns < width), columns < width)


@pytest.mark.parametrize("rows", [4001, 5000, 6272, 25088])
def test_tiles_that_overhang_the_rows_save_no_bytes(rows):
    x, y = empty(rows, 768), empty(rows, 768)
    assert step_of(lambda: copy_tiles[2, rows](x, y, 768, BLOCK=512)).bytes_moved == 2 * x.nbytes


@triton.jit
def short_products(a, b, c, tiles, n, FLATTEN: tl.constexpr):
    at = tl.arange(0, 128)[:, None] * n + tl.arange(0, 64)[None, :]
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=FLATTEN):
        acc = tl.zeros((128, 128), tl.float32)
        for start in range(0, n, 64):
            acc = tl.dot(tl.load(a + tile * 128 * n + at + start), tl.load(b + at + start).T, acc)
        tl.store(c + tile * 128 + tl.arange(0, 128), tl.sum(acc, 1))


def test_a_persistent_kernel_fills_its_pipeline_for_each_tile_unless_its_loops_are_flattened():
    a, b, c = empty(1 << 20, 128, dtype=torch.half), empty(128, 128, dtype=torch.half), empty(1 << 20)

    def time_ms(flatten):
        return step_of(lambda: short_products[(132,)](a, b, c, 8192, 128, flatten, num_warps=8)).time_ms

    assert time_ms(False) > 1.2 * time_ms(True)


@triton.jit
def copy_by_branch(x, y, cols, BLOCK: tl.constexpr):
    for start in range(0, cols, BLOCK):
        at = tl.program_id(0) * cols + start + tl.arange(0, BLOCK)
        if start < cols // 2:
            tl.store(y + at, tl.load(x + at))
        else:
            tl.store(y + at, -tl.load(x + at))


def test_the_branches_of_a_loop_move_their_bytes_together():
    x, y = empty(8192, 16384), empty(8192, 16384)
    step = step_of(lambda: copy_by_branch[(8192,)](x, y, 16384, 2048))
    assert step.bytes_moved == pytest.approx(x.nbytes + y.nbytes, rel=0.02)


@triton.jit
def copy_boxes(source, y):
    box = source.load([tl.program_id(0), 0, 0, 0, 0]).reshape(256)
    tl.store(y + tl.program_id(0) * 256 + tl.arange(0, 256), box)


def test_a_box_fetches_only_what_lies_inside_the_tensor():
    x, y = empty(65536, 2, 2, 2, 24), empty(65536, 256)
    step = step_of(lambda: copy_boxes[(65536,)](TensorDescriptor.from_tensor(x, [1, 2, 2, 2, 32]), y))
    assert step.bytes_moved == pytest.approx(x.nbytes + y.nbytes, rel=0.02)


@triton.jit
def fill_rows(values, y, BLOCK: tl.constexpr):
    tl.store(y + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.load(values + tl.program_id(0)))


def test_a_narrow_load_does_not_make_the_stores_narrow():
    values, y = empty(65536), empty(65536, 4096)
    (launch,) = record(lambda: fill_rows[(65536,)](values, y, 4096), H200).launches
    code = sass.read_cubin(launch.cubin)
    assert (set(sass.load_widths(code.opcodes)), set(sass.store_widths(code.opcodes))) == ({4}, {16})
    lines = 4096 * 4 / 128
    assert kernel_cost._l1_clocks(footprint(launch), code, 4) < 1.1 * lines * kernel_cost.LINE_CLOCKS["store"]


@triton.jit
def product_of_boxes(a, b, c, n):
    total = tl.zeros((128, 128), tl.float32)
    for start in range(0, n, 32):
        total = tl.dot(a.load([tl.program_id(0) * 128, start]), b.load([tl.program_id(1) * 128, start]).T, total)
    c.store([tl.program_id(0) * 128, tl.program_id(1) * 128], total)


def test_with_one_stage_each_tma_load_is_waited_for():
    a, b, c = (TensorDescriptor.from_tensor(empty(1024, 1024), [128, width]) for width in (32, 32, 128))
    one, three = (step_of(lambda n=n: product_of_boxes[(8, 8)](a, b, c, 1024, num_stages=n)) for n in (1, 3))
    assert one.time_ms > 1.2 * three.time_ms


@triton.jit
def scaled_scores(a, b, scales, y, steps):
    rows, cols = tl.arange(0, 128)[:, None], tl.arange(0, 64)[None, :]
    left, acc = tl.load(a + rows * 64 + cols), tl.zeros((128, 64), tl.float32)
    for step in range(steps):
        right = tl.load(b + step * 4096 + tl.arange(0, 64)[:, None] * 64 + cols)
        scores = tl.dot(left, right) * tl.load(scales + step * 64 + cols)
        acc = tl.dot(scores.to(tl.bfloat16), right, acc)
    tl.store(y + rows * 64 + cols, acc)


@pytest.mark.parametrize("stages", [1, 3])
def test_a_load_in_a_dots_own_layout_is_prefetched_if_the_compiled_code_says_so(stages):
    a, b, scales, y = (empty(1 << 18, dtype=x) for x in (torch.bfloat16, torch.bfloat16, torch.float32, torch.float32))
    (launch,) = record(lambda: scaled_scores[(1,)](a, b, scales, y, 64, num_warps=8, num_stages=stages), H200).launches
    (load,) = (access for access in footprint(launch).accesses if access.tile.shape == (1, 64))
    copies = [line for line in launch.ttgir.splitlines() if "async_copy" in line and "1x64x!tt.ptr<f32>, #mma" in line]
    assert load.request.prefetched == bool(copies) == (stages > 1)
