"""The objects that live in the worker processes, and the pool that owns them."""
