"""Ask Huawei's memory planner, which runs on a CPU, whether Triton kernels fit an Ascend 910B.

Triton-Ascend installs as `triton`, so it needs an environment of its own (docs/results.md says how to make one).
`ask` runs this same file in that environment, with one job a line on standard input.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path

CHIP = "Ascend910B2"
TIMEOUT_S = 40
FLAGS = [
    f"--target={CHIP}",
    "--enable-auto-multi-buffer=True",
    "--enable-auto-bind-sub-block=True",
    "--enable-hfusion-compile=true",
    "--enable-hivm-compile=true",
    "--enable-triton-kernel-compile=true",
]


@dataclass(frozen=True)
class Job:
    source: str  # a module that imports nothing but triton
    kernel: str
    signature: dict[str, str]  # the run-time arguments' types, such as *fp16 or i32
    constants: dict[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Answer:
    verdict: str  # fits, single-buffered, overflows, refused (for another reason than memory) or timeout
    memory: str = ""  # ub, cbuf or cc
    required_bytes: int = 0
    reason: str = ""


def ask(environment, jobs):
    """The planner's answer to each job, as it arrives."""
    with tempfile.TemporaryFile("w+") as lines:
        lines.writelines(json.dumps(asdict(job)) + "\n" for job in jobs)
        lines.seek(0)
        command = [Path(environment) / "bin" / "python", __file__]
        with subprocess.Popen(command, stdin=lines, stdout=subprocess.PIPE, text=True) as planner:
            for line in planner.stdout:
                yield Answer(**json.loads(line))
    if planner.returncode:
        raise SystemExit(f"the planner in {environment} stopped with status {planner.returncode}")


def lower(job, folder):
    """The kernel in the vendor's input language, through the vendor's own Triton front end."""
    import runpy

    from triton._C.libtriton import ir
    from triton.backends.ascend import compiler as ascend
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    path = folder / f"{folder.name}.py"
    path.write_text(job.source)
    kernel = runpy.run_path(str(path), run_name=folder.name)[job.kernel]
    backend = ascend.AscendBackend(GPUTarget("npu", CHIP, 0))
    options, context = backend.parse_options({}), ir.context()
    ir.load_dialects(context)
    source = ASTSource(kernel, job.signature, job.constants)
    module = source.make_ir(options, backend.get_codegen_implementation(), {}, context)
    metadata = dict(vars(options))
    linalg = ascend.ttir_to_linalg(ascend.make_ttir(module, metadata, options), metadata, options, named_ops=True)
    return ascend._parse_linalg_metadata(linalg, metadata)[0]


def plan(job, folder):
    import ascendnpuir

    try:
        (folder / "kernel.mlir").write_text(lower(job, folder))
    except Exception as error:
        while error.__cause__:
            error = error.__cause__
        said = error.stderr.decode() if isinstance(error, subprocess.CalledProcessError) else repr(error)
        return Answer("refused", reason=said.strip()[:300])
    compiler = Path(ascendnpuir.__file__).parent / "bin" / "bishengir-compile"
    command = [compiler, "kernel.mlir", *FLAGS, "-o", "kernel"]
    try:
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return Answer("timeout")
    return read_answer(run.stdout + run.stderr)


def read_answer(said):
    # The last stage is not on PyPI, so failing there means that every stage before it passed.
    if "External hivmc run fails" in said:
        return Answer("single-buffered" if "overflow detected" in said else "fits")
    if overflows := re.findall(r"(\w+) overflow, requires (\d+) bits", said):
        memory, bits = overflows[-1]
        return Answer("overflows", memory, int(bits) // 8)
    return Answer("refused", reason=said.strip()[:300])


def main():
    for line in sys.stdin:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(asdict(plan(Job(**json.loads(line)), Path(folder)))), flush=True)


if __name__ == "__main__":
    main()
