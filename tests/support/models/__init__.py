"""Models that several test modules train, with their plain loops."""
