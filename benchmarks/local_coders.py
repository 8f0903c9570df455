"""Is a local model good enough once it is quantised? One batch for each GGUF quantisation, then `kernelpro compare`.

    python benchmarks/local_coders.py MODEL-F16.gguf [--methods Q8_0 Q4_0] [--ops DIR] [--reply-tokens N]

It needs llama.cpp's `llama-quantize` and `llama-server` on the PATH, and the extra `quality`. The server listens on
loopback and decodes greedily. The same command resumes.
"""

import argparse
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

HOST = "127.0.0.1"
OP = """import torch


class Model(torch.nn.Module):
    def forward(self, {names}):
        return {formula}


def get_inputs():
    return [{inputs}]
"""
FORMULAS = {  # by the op's name: its arguments and its result
    "relu": ("x", "torch.relu(x)"),
    "add": ("x, y", "x + y"),
    "row_sum": ("x", "x.sum(dim=-1)"),
    "rms_norm": ("x", "x * torch.rsqrt(x.pow(2).mean(dim=-1, keepdim=True) + 1e-6)"),
}


def write_ops(folder):
    folder.mkdir(exist_ok=True)
    for name, (names, formula) in FORMULAS.items():
        inputs = ", ".join("torch.randn(64, 128)" for _ in names.split(","))
        (folder / f"{name}.py").write_text(OP.format(names=names, formula=formula, inputs=inputs))
    return folder


def is_ready(port):
    with suppress(OSError):
        connection = HTTPConnection(HOST, port, timeout=5)
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextmanager
def serving(model, name, threads, log):
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = ["llama-server", "--model", model, "--alias", name, "--host", HOST, "--port", port, "--no-webui"]
    command += ["--threads", threads, "--parallel", 1, "--ctx-size", 8192, "--temp", 0, "--flash-attn", "off"]
    with subprocess.Popen(map(str, command), stdout=log, stderr=log) as server:
        try:
            while not is_ready(port):
                if server.poll() is not None:
                    sys.exit(f"llama-server ended with status {server.returncode}: see {log.name}")
                time.sleep(0.5)
            yield f"http://{HOST}:{port}/v1"
        finally:
            server.terminate()


def kernelpro(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "OPENAI_API_KEY"} | {"no_proxy": HOST}
    if status := subprocess.call([sys.executable, "-m", "kernelpro", *map(str, arguments)], env=environment):
        sys.exit(status)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--methods", nargs="+", default=["Q8_0", "Q4_0"], help="the first is the yardstick")
    parser.add_argument(
        "--ops", type=Path, help="a KernelBench checkout or a folder of op files; default: four tiny ops"
    )
    parser.add_argument("--reply-tokens", type=int, default=384)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("runs/local-coders"))
    chosen = parser.parse_args()
    if missing := [program for program in ("llama-quantize", "llama-server") if not shutil.which(program)]:
        sys.exit(f"llama.cpp's {' and '.join(missing)} must be on the PATH")
    chosen.out.mkdir(parents=True, exist_ok=True)
    ops, name = chosen.ops or write_ops(chosen.out / "ops"), chosen.model.stem
    first_attempts = ["--budget", 1, "--workers", 1, "--model-only", "--critic-model", "rules", "--knowledge", "off"]
    with (chosen.out / "llama.log").open("a") as log:
        for method in chosen.methods:
            quantised = chosen.out / f"{method}.gguf"
            quantise = ["llama-quantize", chosen.model, quantised, method, str(chosen.threads)]
            if subprocess.call(quantise, stdout=log, stderr=log):
                sys.exit(f"llama-quantize could not make {method} of {chosen.model}: see {log.name}")
            with serving(quantised, name, chosen.threads, log) as url:
                model = ["--model", f"openai:{name}", "--base-url", url, "--reply-tokens", chosen.reply_tokens]
                kernelpro(
                    "bench", ops, *first_attempts, *model, "--method", f"GGUF {method}", "--out", chosen.out / method
                )
    kernelpro("compare", *(chosen.out / method for method in chosen.methods))


if __name__ == "__main__":
    main()
