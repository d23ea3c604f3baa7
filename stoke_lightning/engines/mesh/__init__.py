"""Tensor and context parallelism: the ranks of a group share the work within each block of a training step.

A block takes and returns whole tensors, so all code between blocks, and every call outside a training step, runs as
in one process. The blocks are the units of `engines/units`, which keep and reduce the weights.
"""
