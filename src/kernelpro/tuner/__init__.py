"""Find and change the block sizes, warps and stages of anyone's Triton file. Its code is read, and never run."""
