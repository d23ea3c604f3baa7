"""Collectives, agreement between ranks, and the watch for failures. Nothing here knows of modules."""
