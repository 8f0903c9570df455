"""Passes over the tensor IR, which decide what kernels there are and in what order they run."""
