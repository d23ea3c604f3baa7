"""Callbacks that change how a run trains, validates or stops."""
