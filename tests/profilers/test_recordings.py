"""Real Nsight Compute and cuobjdump output, replayed."""

import csv
import io
import lzma
import re
from dataclasses import replace

import pytest

from kernelpro.api.profile import profile
from kernelpro.hardware import load_target
from kernelpro.profilers.readers import counters
from kernelpro.profilers.readers.saved import read_saved
from kernelpro.records import Binary, InputError, Measurement, Step
from kernelpro.tools import advise, diagnosis

PLANTED = {
    "strided_copy": "uncoalesced-access",
    "narrow_loads": "narrow-loads",
    "bank_conflicts": "bank-conflicts",
    "register_spills": "register-spills",
    "low_occupancy": "low-occupancy",
    "small_grid": "small-grid",
    "tail_wave": "tail-wave",
    "divergence": "divergence",
    "atomic_contention": "atomic-contention",
    "barrier_stalls": "barrier-stalls",
    "accidental_fp64": "fp64-use",
    "no_tensor_cores": "no-tensor-cores",
}
HEALTHY = ("healthy_copy", "healthy_transpose")


@pytest.fixture(scope="module")
def recordings(fixtures):
    return fixtures / "recordings"


@pytest.fixture(scope="module")
def text_of(recordings):
    return lambda name: lzma.decompress((recordings / f"planted.{name}.xz").read_bytes()).decode()


@pytest.fixture
def saved(tmp_path):
    def save(content, name="saved.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def by_name(path):
    return {kernel.name: kernel for kernel in profile(saved=path).kernels}


def warnings(kernel):
    return [finding.rule for finding in kernel.findings if finding.severity != "info"]


def rewritten(text, change=str, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([map(change, row) for row in csv.reader(io.StringIO(text))])
    return out.getvalue()


@pytest.mark.parametrize("page", ["raw", "raw-base-units", "details"])
def test_each_planted_bottleneck_comes_first_and_healthy_kernels_get_no_warning(recordings, page):
    kernels = by_name(recordings / f"planted.{page}.csv.xz")
    assert {name: warnings(kernels[name])[0] for name in PLANTED} == PLANTED
    assert [warnings(kernels[name]) for name in HEALTHY] == [[], []]
    assert [finding.rule for finding in kernels["healthy_copy"].findings] == ["at-memory-roof"]
    assert "warp-stalls" in warnings(kernels["small_grid"])
    classes = [kernels[name].bound for name in ("healthy_copy", "divergence", "small_grid", "barrier_stalls")]
    assert classes == ["memory", "compute", "latency", "mixed"]


def test_every_form_gives_the_same_figures(recordings):
    for name in ("raw.csv", "raw-base-units.csv", "details.csv", "first-two.ncu-rep"):
        metrics = by_name(recordings / f"planted.{name}.xz")["strided_copy"].metrics
        expected = {"time_ms": 0.4552, "dram_bytes": 5.22e8, "sector_use": 0.222, "programs": 262144, "arch": 90}
        assert {metric: metrics[metric] for metric in expected} == pytest.approx(expected, rel=0.02), name


def test_a_report_names_the_source_line(recordings):
    finding = by_name(recordings / "planted.first-two.ncu-rep.xz")["strided_copy"].findings[0]
    line = int(re.match(r"Line (\d+)", finding.message)[1])
    assert "INDEX % side * side" in (recordings / "planted.cu").read_text().splitlines()[line - 1]


def test_the_counters_that_a_live_run_collects_are_enough(recordings):
    for kernel in read_saved(recordings / "planted.raw.csv.xz").kernels:
        wanted = [metric for tool in diagnosis.tools_for(kernel.bound) for metric in tool.metrics]
        asked = counters.counters_for([*counters.CLASSIFYING, *wanted])
        collected = counters.Counters(kernel.name, {name: kernel[name] for name in asked if name in kernel})
        assert len(asked) < 80
        assert diagnosis.diagnose(counters.evidence_of([collected])[0]).findings == diagnosis.diagnose(kernel).findings


def test_the_class_picks_the_tools(recordings):
    kernel = next(k for k in read_saved(recordings / "planted.raw.csv.xz").kernels if k.name == "strided_copy")
    as_compute = diagnosis.diagnose(replace(kernel, bound="compute"))
    assert "uncoalesced-access" not in [finding.rule for finding in as_compute.findings]


def with_thousands(cell):
    return f"{float(cell):,.6f}" if re.fullmatch(r"\d{4,}(\.\d+)?", cell) else cell


def with_decimal_comma(cell):
    return with_thousands(cell).translate(str.maketrans(",.", ".,")) if re.fullmatch(r"\d[\d.]*", cell) else cell


@pytest.mark.parametrize("page", ["raw", "details"])
@pytest.mark.parametrize(
    "untidy",
    [
        lambda text: '==PROF== Connected to process 7\nloss, "0.5\n3 steps\n' + text + "==PROF== Disconnected\ndone\n",
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: rewritten(text, with_thousands, quoting=csv.QUOTE_ALL),
        lambda text: rewritten(text, with_decimal_comma, delimiter=";"),
    ],
    ids=["log-lines", "bom-crlf", "thousands", "semicolons"],
)
def test_csv_as_people_save_it_reads_like_a_clean_one(text_of, saved, page, untidy):
    lines = text_of(f"{page}.csv").splitlines(keepends=True)
    clean = "".join(lines[: 2 if page == "raw" else 1] + [line for line in lines if "strided_copy" in line])
    assert profile(saved=saved(untidy(clean), "untidy.csv")) == profile(saved=saved(clean))


def test_the_layout_of_the_gui_export(text_of, saved):
    names, units, *launches = list(csv.reader(io.StringIO(text_of("raw.csv"))))[:4]
    labels = [
        f"{name} [{unit}]" if unit else name.replace("Kernel", "Function")
        for name, unit in zip(names, units, strict=True)
    ]
    cells = [
        [f"{cell} {{8}}" if "_" in name else cell for name, cell in zip(names, row, strict=True)] for row in launches
    ]
    out = io.StringIO()
    csv.writer(out).writerows(zip(labels, *cells, strict=True))
    kernels = by_name(saved("\ufeff" + out.getvalue()))
    assert warnings(kernels["strided_copy"])[0] == "uncoalesced-access"
    assert kernels["healthy_copy"].metrics["time_ms"] == pytest.approx(0.1244, rel=0.01)
    with pytest.raises(InputError, match="truncated"):
        profile(saved=saved(out.getvalue()[:9001].rstrip()))


def test_a_missing_metric_skips_its_tool_and_says_so(text_of, saved):
    rows = list(csv.reader(io.StringIO(text_of("raw.csv"))))
    for row in rows[2:]:
        row[rows[0].index("smsp__thread_inst_executed_per_inst_executed.ratio")] = "n/a"
    out = io.StringIO()
    csv.writer(out).writerows(rows)
    report = profile(saved=saved(out.getvalue()))
    kernel = next(kernel for kernel in report.kernels if kernel.name == "divergence")
    assert not kernel.findings
    assert kernel.skipped["divergence"] == "needs active_threads"
    assert "divergence (needs active_threads)" in report.notes[-1]


def test_compiled_code_alone_shows_four_of_the_bottlenecks(recordings, text_of, saved):
    resources = (recordings / "planted.resources.txt").read_text()
    kernels = by_name(saved(resources + text_of("sass"), "both.txt"))
    visible = ("narrow_loads", "register_spills", "accidental_fp64", "no_tensor_cores")
    assert {name: warnings(kernel) for name, kernel in kernels.items() if kernel.findings} == {
        name: [PLANTED[name]] for name in visible
    }
    assert kernels["healthy_copy"].metrics["load_bytes"] == 16
    assert kernels["no_tensor_cores"].metrics["registers"] == 32


@pytest.mark.parametrize("name", ["planted.resources.txt", "planted.ptxas.txt"])
def test_a_resource_report_shows_spills(recordings, name):
    kernels = by_name(recordings / name)
    assert len(kernels) == 15
    assert [name for name, kernel in kernels.items() if kernel.findings] == ["register_spills"]


@pytest.mark.parametrize("name", ["raw.csv", "details.csv", "sass", "first-two.ncu-rep"])
def test_a_truncated_file_is_called_so(recordings, saved, name):
    packed = (recordings / f"planted.{name}.xz").read_bytes()
    whole = lzma.decompress(packed)
    for content in (whole[: len(whole) * 2 // 3], packed[: len(packed) // 2]):
        with pytest.raises(InputError, match="truncated"):
            profile(saved=saved(content, name))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"name,age\nAda,36\n", "not profiler output"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary"),
        (b'{"a": 1}', "no traceEvents"),
        (b'{"traceEvents": [{"ph"', "truncated"),
        (b'{"traceEvents": []}', "no CUDA kernels"),
        (b"SQLite format 3\0" + bytes(40), "truncated or damaged"),
        (b"\x7fELF" + bytes(60), "no GPU code"),
        (b"NVR\0\2\0\0\0\x08\x07", "no kernel"),
        (b'"ID","Process ID","Kernel Name","sm__throughput.avg"\n', "no metrics"),
        (b"==ERROR== ERR_NVGPUCTRPERM - The user does not have permission\n", "denied"),
        (b"[723] planted@127.0.0.1\n  Metric Name  Metric Unit\n", "--csv"),
    ],
)
def test_a_foreign_file_gets_its_cause(saved, content, cause):
    with pytest.raises(InputError, match=cause):
        profile(saved=saved(content))


def test_a_missing_file_and_a_folder(tmp_path):
    for path, cause in ((tmp_path / "absent.csv", "No such file"), (tmp_path, "Is a directory")):
        with pytest.raises(InputError, match=cause):
            profile(saved=path)


def estimated_advice(time_ms, opcodes, **step):
    binary = Binary(4096, 256, 200, 0, 200_000, opcodes)
    measurement = Measurement("estimated", time_ms, steps=(Step("kernel", True, time_ms, binary=binary, **step),))
    return {finding.rule: finding for finding in advise(measurement, load_target("h100"))}


def test_a_matmul_at_the_roof_is_told_only_to_stop():
    work = {"bytes_moved": 10**8, "flops": 137 * 10**9, "operands": "fp16", "bound": "compute"}
    assert list(estimated_advice(0.21, {"HGMMA.64x256x16": 4}, **work)) == ["at-compute-roof"]
    assert "low-occupancy" not in estimated_advice(0.5, {"HGMMA.64x256x16": 4}, **work)


def test_a_decoding_matmul_is_told_which_instructions_bind_and_not_to_use_more_rows():
    work = {"bytes_moved": 3 * 10**7, "flops": 19 * 10**8, "operands": "fp16", "bound": "compute"}
    found = estimated_advice(0.05, {"HMMA.16816": 8, "LOP3.LUT": 60, "I2F": 30}, instructions=4 * 10**7, **work)
    assert "no-wgmma" not in found and "61% integer and bit operations" in found["instruction-bound"].message
