"""Runs with our callbacks, and what plain PyTorch gives for them."""
