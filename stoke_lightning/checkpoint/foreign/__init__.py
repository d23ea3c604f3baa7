"""Checkpoints of Lightning's own sharded strategies, read as if they were ours."""
