"""Collectives, agreement between ranks, the watch for failures, and statistics and loss weights over ranks."""
