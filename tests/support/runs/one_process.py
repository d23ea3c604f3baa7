"""Trainers for the strategies that use two devices from one process."""

import stoke_lightning as stoke
from tests.support.oracle import Recipe
from tests.support.training import make_trainer

BOTH = ["stoke_dp", "stoke_pipe"]
SHORT = Recipe(batches=3, epochs=1)


def on_two(strategy, precision=None, recipe=SHORT, settings=None, **arguments):
    """The pipeline takes two chunks, of which it runs one again."""
    cls, defaults = (stoke.StokeDPStrategy, {}) if strategy == "stoke_dp" else (stoke.StokePipeStrategy, {"chunks": 2})
    arguments = {"devices": 2, "num_sanity_val_steps": 0, **arguments}
    return make_trainer(cls(**defaults | (settings or {})), precision, recipe, **arguments)
