"""The private hooks into PyTorch, Triton and CuPy: launch hooks, and a fake GPU."""
