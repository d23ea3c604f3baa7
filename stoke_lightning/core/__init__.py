"""What every engine shares: the shard view, the optimizer step and norms. Nothing here imports Lightning."""
