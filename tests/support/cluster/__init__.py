"""Real servers for tests/cluster, from what `make test-cluster` has installed."""
