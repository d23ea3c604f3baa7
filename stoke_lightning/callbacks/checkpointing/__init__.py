"""Callbacks that save, load and prune checkpoints."""
