"""Serving `lightning.pytorch` and `pytorch_lightning`, whose classes are unrelated, from one source."""
