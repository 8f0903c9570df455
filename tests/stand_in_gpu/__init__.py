"""A CUDA build of torch sees a card that is host memory. Every process of the environment imports this at its start."""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder

from stand_in_gpu.card import FOLDER

os.environ["TRITON_LIBCUDA_PATH"] = str(FOLDER)
# A kernel that comes back from Inductor's pool of compilers has lost its Python function, which the card interprets.
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"


class _AfterImport:
    """Importing torch here would slow down every process, and hide what kernelpro imports when."""

    def __init__(self, name, *ours):
        self.name, self.ours = name, ours

    def find_spec(self, name, path, target=None):
        if name != self.name:
            return None
        spec = PathFinder.find_spec(name, path, target)
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            for own in self.ours:
                import_module(f"stand_in_gpu.{own}").install(module)

        spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path[:0] = [_AfterImport("torch", "aten", "graphs"), _AfterImport("triton.compiler.compiler", "kernels")]
