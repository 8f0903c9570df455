"""First schedules for NVIDIA GPUs, and the moves from one plan to the next."""
