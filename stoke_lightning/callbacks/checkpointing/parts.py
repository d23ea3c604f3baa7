"""Saving and loading chosen parts of a checkpoint."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from stoke_lightning.callbacks.checkpointing.checkpoint import Checkpoint, FollowsCheckpoint
from stoke_lightning.checkpoint.parts import PARTS, only, parts_in
from stoke_lightning.lightnings.classes import EitherLightning
from stoke_lightning.trainer.checkpoints import edit_given_checkpoint, load_loosely
from stoke_lightning.trainer.patches import Patch
from stoke_lightning.utils.settings import checked, choice, integer, strings


def _parse(states: Any) -> list[str]:
    names = {choice("states", name, PARTS) for text in strings("states", states) for name in text.split(",")}
    if not names:
        raise ValueError(f"states={states!r} is not valid: pass some of {', '.join(PARTS)}.")
    if "data" in names and "progress" not in names:
        raise ValueError(
            f"states={states!r} has the loaders' position without the epoch that it is in. Add 'progress'."
        )
    return [name for name in PARTS if name in names]


class SaveCheckpointState(FollowsCheckpoint):
    """Beside every k-th save of `Checkpoint`, saves chosen parts in a checkpoint that is never pruned.

    Args:
        k: How many saves of `Checkpoint` there are for each one of this callback.
        states: The parts, such as "model" or ["model", "weight_ema"]. They also start the new checkpoint's name.
    """

    @checked
    def __init__(self, k: int = 1, states: str | Sequence[str] = "model") -> None:
        self.k = integer("k", k, 1)
        self.states = _parse(states)

    def _after_save(self, trainer: Trainer, saver: Checkpoint, path: str, count: int) -> None:
        if count % self.k:
            return
        strategy, (folder, name) = trainer.strategy, os.path.split(path)
        stem, extension = os.path.splitext(f"{'-'.join(self.states)}_of_{name}")
        copy, version = os.path.join(folder, stem + extension), 0
        while saver.file_exists(copy, trainer):
            version += 1
            copy = os.path.join(folder, f"{stem}-v{version}{extension}")

        def save_parts(save: Callable[..., None], checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
            save(only(checkpoint, self.states), *args, **kwargs)

        with ExitStack() as until:
            Patch.WRITE_CHECKPOINT.on(strategy, save_parts, until)
            trainer.save_checkpoint(copy, weights_only=False)


class LoadCheckpointStates(Callback, EitherLightning):
    """Loads only chosen parts of the `ckpt_path` that `fit` is given. The others start anew.

    A checkpoint that `Checkpoint` finds by itself is loaded whole, since it goes on with this run.

    Args:
        states: The parts, such as "model" or ["model", "optimizer"].
    """

    @checked
    def __init__(self, states: str | Sequence[str] = "model") -> None:
        self.states = _parse(states)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        def choose(checkpoint: dict[str, Any], path: object) -> dict[str, Any]:
            if missing := [name for name in self.states if name not in parts_in(checkpoint)]:
                raise ValueError(f"{path} has no {missing}. Its parts are {parts_in(checkpoint)}.")
            if "model" not in self.states:
                load_loosely(trainer)
            return {"state_dict": {}, "optimizer_states": [], "lr_schedulers": []} | only(checkpoint, self.states)

        if stage == "fit":  # evaluating loads the weights anyway
            edit_given_checkpoint(trainer, choose)
