"""Build the stand-in card into the environment of the Python that runs this. README.md says how to use it."""

import os
import re
import shutil
import subprocess
import sysconfig
from importlib.util import find_spec
from pathlib import Path

SOURCES = Path(__file__).parent
SITE = Path(sysconfig.get_path("purelib"))
PACKAGE = SITE / "stand_in_gpu"
ACTIVATION = 'import os; os.environ.get("CUDA_STAND_IN") and __import__("stand_in_gpu")\n'


def folder_of(package):
    return Path(find_spec(package).submodule_search_locations[0])


def defined_in(binary, *options):
    listing = subprocess.check_output(["nm", "--defined-only", *options, binary], text=True)
    return set(re.findall(r" [TW] (\w+)", listing))


def build(source, library, wanted, includes, *options):
    """Each of the `wanted` functions that `source` lacks succeeds and does nothing."""
    compiled, stubs = PACKAGE / f"{source}.o", PACKAGE / f"{source}.stubs.c"
    compiler = [os.environ.get("CC", "cc"), "-O1", "-fPIC"]
    subprocess.run([*compiler, *(f"-I{x}" for x in includes), "-c", SOURCES / source, "-o", compiled], check=True)
    stubs.write_text("".join(f"int {name}() {{ return 0; }}\n" for name in sorted(wanted - defined_in(compiled))))
    linking = ["-shared", f"-Wl,-soname,{library}", "-Wl,-Bsymbolic-functions", "-o", PACKAGE / library]
    subprocess.run([*compiler, *linking, compiled, stubs, *options], check=True)


def main():
    cuda = folder_of("nvidia") / "cu13"
    includes = [cuda / "include", folder_of("triton") / "backends/nvidia/include"]  # the wheel lacks crt/
    shutil.rmtree(PACKAGE, ignore_errors=True)
    shutil.copytree(SOURCES, PACKAGE, ignore=shutil.ignore_patterns("install.py", "__pycache__"))

    driver = set(re.findall(r"CUDAAPI (cu\w+)", (cuda / "include/cuda.h").read_text()))
    build("driver.c", "libcuda.so.1", driver | {f"{name}_v2" for name in driver}, includes)
    versions = PACKAGE / "versions.map"
    versions.write_text("libcudart.so.13 { global: *; };\n")
    runtime = defined_in(cuda / "lib/libcudart.so.13", "--dynamic")
    build(
        "runtime.c", "libcudart.so.13", runtime, includes, PACKAGE / "libcuda.so.1", f"-Wl,--version-script={versions}"
    )
    nvml = set(re.findall(r'"(nvml[A-Z]\w+)"', Path(find_spec("pynvml").origin).read_text()))
    build("nvml.c", "libnvidia-ml.so.1", nvml | {"nvmlInit"}, [])
    (SITE / "stand_in_gpu.pth").write_text(ACTIVATION)


if __name__ == "__main__":
    main()
