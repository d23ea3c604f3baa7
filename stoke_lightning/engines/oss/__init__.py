"""FairScale's OSS and ShardedDataParallel."""
