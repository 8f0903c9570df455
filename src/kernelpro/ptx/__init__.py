"""Run a CUDA kernel's PTX on the CPU, with NumPy over many threads at once.

It has threads, barriers, shuffles and atomics, and checks each access for its bounds and for races. An instruction
that it lacks, such as those of the tensor cores and of TMA, raises `NeedsGpu` when a thread reaches it.
"""
