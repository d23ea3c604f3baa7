"""torch-xla."""
