"""The timer, and the baselines that it times."""
