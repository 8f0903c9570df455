"""Start, confine and talk to worker processes."""
