"""Trainers, fits and settings that several test modules use."""
