"""The timeline readers and rules. Every timeline here is synthetic, written in the real tools' formats."""

import json
import sqlite3

import pytest

from kernelpro import tools
from kernelpro.api.profile import profile
from kernelpro.hardware import load_target
from kernelpro.profilers.estimate.call_cost import Timed
from kernelpro.profilers.estimate.cost import Cost
from kernelpro.profilers.observe import CALL, attributed
from kernelpro.profilers.readers.timeline import Timeline
from kernelpro.profilers.readers.torch_trace import read_trace
from kernelpro.records import Binary, Measurement

POINTWISE = "void at::native::vectorized_elementwise_kernel<4>(int)"


class Program:
    """One host thread and one stream, in microseconds."""

    def __init__(self):
        self.host = self.gpu = 1000.0
        self.events = []

    def event(self, category, name, start, duration, **args):
        self.events.append({"ph": "X", "cat": category, "name": name, "ts": start, "dur": duration, "args": args})

    def enqueue(self, call, category, name, duration, blocking=False, **args):
        start, link = max(self.gpu + 1, self.host + 6), len(self.events) + 1
        self.gpu = start + duration
        returns = self.gpu if blocking else self.host + 4
        self.event("cuda_runtime", call, self.host, returns - self.host, correlation=link)
        self.event(category, name, start, duration, correlation=link, **args)
        self.host = returns + 6

    def launch(self, name, duration, programs=4096):
        shape = {"grid": [programs, 1, 1], "block": [128, 1, 1], "registers per thread": 32, "shared memory": 0}
        self.enqueue("cudaLaunchKernel", "kernel", name, duration, **shape)

    def copy(self, direction, size):
        name = f"Memcpy {direction} (Pageable)"
        self.enqueue("cudaMemcpyAsync", "gpu_memcpy", name, 2 + size / 1e4, blocking=True, bytes=size)
        self.wait()

    def wait(self):
        end = max(self.host, self.gpu) + 2
        self.event("cuda_runtime", "cudaStreamSynchronize", self.host, end - self.host)
        self.host = end + 1

    def run(self, name, work, category="user_annotation"):
        start = self.host
        work(self)
        self.event(category, name, start, self.host - start - 0.5)

    def trace(self):
        card = {"computeMajor": 9, "computeMinor": 0, "numSms": 132}
        return json.dumps({"deviceProperties": [card], "traceEvents": self.events})


PHASES = {
    "launch-bound": lambda program: [program.launch("step", 1.5) for _ in range(200)],
    "host-sync": lambda program: [(program.launch("total", 3), program.copy("DtoH", 4)) for _ in range(30)],
    "host-copies": lambda program: (program.copy("HtoD", 1 << 26), program.launch("scale", 50)),
    "unfused-chain": lambda program: [program.launch(POINTWISE, 130) for _ in range(5)],
    "healthy": lambda program: [program.launch("nvjet_gemm", 200) for _ in range(20)],
}


def write_trace(program, path):
    path.write_text(program.trace())


def write_sqlite(program, path):
    """The tables and columns of `nsys export` that the reader uses."""
    strings = {name: number for number, name in enumerate({event["name"] for event in program.events})}
    tables = {
        "StringIds": [{"id": number, "value": name} for name, number in strings.items()],
        "TARGET_INFO_GPU": [{"computeMajor": 9, "computeMinor": 0, "smCount": 132}],
    }
    for event in program.events:
        args, name = event["args"], strings[event["name"]]
        row = {"start": event["ts"] * 1e3, "end": (event["ts"] + event["dur"]) * 1e3}
        row |= {"correlationId": args.get("correlation"), "globalPid": 5 << 24, "globalTid": (5 << 24) + 7}
        if event["cat"] == "kernel":
            row |= dict.fromkeys(("gridY", "gridZ", "blockY", "blockZ"), 1) | {"gridX": args["grid"][0], "blockX": 128}
            row |= dict.fromkeys(("staticSharedMemory", "dynamicSharedMemory", "localMemoryPerThread"), 0)
            table, row = "CUPTI_ACTIVITY_KIND_KERNEL", row | {"demangledName": name, "registersPerThread": 32}
        elif event["cat"] == "gpu_memcpy":
            kinds = {"copyKind": 1 if "HtoD" in event["name"] else 2, "srcKind": 0, "dstKind": 2}
            table, row = "CUPTI_ACTIVITY_KIND_MEMCPY", row | kinds | {"bytes": args["bytes"]}
        elif event["cat"] == "cuda_runtime":
            table, row = "CUPTI_ACTIVITY_KIND_RUNTIME", row | {"nameId": name}
        else:
            table, row = "NVTX_EVENTS", row | {"text": None, "textId": name, "domainId": 0}
        tables.setdefault(table, []).append(row)
    with sqlite3.connect(path) as database:
        for table, rows in tables.items():
            database.execute(f"CREATE TABLE {table} ({', '.join(rows[0])})")
            database.executemany(f"INSERT INTO {table} VALUES (:{', :'.join(rows[0])})", rows)
    database.close()


def recorded(names, write, folder):
    program = Program()
    for name in names:
        program.run(name, PHASES[name])
        program.wait()
    write(program, folder / "timeline #1?")
    return profile(saved=folder / "timeline #1?")


@pytest.mark.parametrize("write", [write_trace, write_sqlite])
@pytest.mark.parametrize("phase", PHASES)
def test_each_phase_alone_gets_its_own_finding_and_no_other(phase, write, tmp_path):
    assert [finding.rule for finding in recorded([phase], write, tmp_path).findings] == [phase][: phase != "healthy"]


@pytest.mark.parametrize("write", [write_trace, write_sqlite])
def test_short_phases_are_not_lost_in_a_long_trace(write, tmp_path):
    report = recorded(PHASES, write, tmp_path)
    messages = {finding.rule: finding.message for finding in report.findings}
    assert set(messages) == set(PHASES) - {"healthy"}
    assert all(message.startswith(f"In '{rule}'") for rule, message in messages.items())
    assert "30 device-to-host copies" in messages["host-sync"]
    assert report.findings[0].rule == "host-copies"
    assert (report.timeline["kernels"], report.timeline["copies"]) == (256, 31)
    assert (report.kernels[0].name, report.kernels[0].metrics["time_ms"]) == ("nvjet_gemm", pytest.approx(4))


def test_a_small_grid_shows_in_a_timeline(tmp_path):
    program = Program()
    program.launch("few", 500, programs=8)
    write_trace(program, tmp_path / "trace.json")
    assert [finding.rule for finding in profile(saved=tmp_path / "trace.json").kernels[0].findings] == ["small-grid"]


def test_measured_time_goes_to_the_op_or_kernel_that_caused_it():
    def convolve(program):
        program.run("aten::cudnn_convolution", lambda inner: inner.launch("sm90_xmma_fprop", 300), "cpu_op")
        program.run("aten::add_", lambda inner: inner.launch(POINTWISE, 100), "cpu_op")

    def call(program, stall):
        program.run("aten::conv2d", lambda outer: outer.run("aten::convolution", convolve, "cpu_op"), "cpu_op")
        program.host += stall
        program.launch("fused_tail", 250)
        program.run("aten::linear", lambda inner: inner.launch("splitKreduce", 20), "cpu_op")
        program.launch("replayed_by_a_graph", 40)
        program.launch(POINTWISE, 30)
        program.wait()

    program = Program()
    program.run(CALL, convolve)  # the rest of this call was dropped
    for stall in (5000, 0, 0):
        program.launch("the flush", 70)
        program.run(CALL, lambda inner, stall=stall: call(inner, stall))
    counted = [
        Timed("aten.convolution", False, Cost(1, 5, flops=7)),
        Timed("fused_tail", True, Cost(1, 1 << 30)),
        Timed("aten.add_", False, Cost(1, 1)),
    ]
    steps = attributed(read_trace(program.trace(), "trace"), counted, load_target("h200"))
    assert [(step.name, step.generated, step.launches, step.flops) for step in steps] == [
        ("aten.convolution", False, 1, 7),
        ("fused_tail", True, 1, 0),
        ("aten.linear", False, 1, 0),
        ("replayed_by_a_graph", True, 1, 0),
        ("at::native::vectorized_elementwise_kernel", False, 1, 0),
    ]
    assert [step.time_ms for step in steps] == pytest.approx([0.4, 0.25, 0.02, 0.04, 0.03], abs=0.002)
    assert steps[1].bound == "memory"


def test_with_no_trace_the_steps_keep_their_names_and_are_judged_by_their_code():
    spilling = Binary(4096, 128, 255, 700, 0, {"STL": 90, "LDG.E.128": 4})
    counted = [Timed("aten.mm", False, Cost(1, 5, flops=7)), Timed("tail", True, Cost(1, 1 << 30, binary=spilling))]
    steps = attributed(Timeline(()), counted, target := load_target("h200"))
    assert [(step.name, step.time_ms) for step in steps] == [("aten.mm", 0), ("tail", 0)]
    findings = tools.advise(Measurement("measured", 1, steps=steps), target)
    assert [finding.rule for finding in findings if finding.severity == "warning"] == ["register-spills"]
    assert not [finding for finding in findings if "roof" in finding.rule]
