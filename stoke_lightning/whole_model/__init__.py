"""Functions that show the user's code the whole model in the middle of a run."""
