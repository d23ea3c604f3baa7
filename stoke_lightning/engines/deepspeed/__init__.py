"""DeepSpeed lays out, reduces and gathers; the shared step updates its partitions."""
