"""Cut the ATen graphs of a whole model into regions, and write each region as an op file."""
