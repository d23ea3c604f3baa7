"""Precision plugins. The public classes are exported by `stoke_lightning`."""
