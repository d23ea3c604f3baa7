"""What is done to the user's module within one process: casts, names, hooks and storage."""
