"""The time of a call on a GPU, worked out with no GPU."""
