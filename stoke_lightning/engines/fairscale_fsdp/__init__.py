"""FairScale's FullyShardedDataParallel."""
