"""Callbacks that log or print what a run does."""
