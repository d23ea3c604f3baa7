"""Shard layouts, and the sharded tensor that acts as the whole one under any of them."""
