"""torch's `fully_shard` (FSDP2)."""
