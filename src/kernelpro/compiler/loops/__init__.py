"""The loop IR, between a scheduled kernel and its text."""
