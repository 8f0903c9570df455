"""Read what ncu, nsys, torch.profiler and the compilers write."""
