"""Saving where a fit is, and going on from there as if it had never stopped."""
