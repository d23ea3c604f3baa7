"""Callbacks that train sparse, partly frozen or low-bit weights."""
