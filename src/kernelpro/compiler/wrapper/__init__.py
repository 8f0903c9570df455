"""The Python around the kernels in a kernel file: launches, the guard, autograd and support code."""
