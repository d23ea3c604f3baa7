"""Callbacks that measure speed."""
