"""The callbacks that decide on stopping and saving. A resumed run must take each of their decisions exactly once."""

import logging
import sys
import traceback
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ModelCheckpoint

from stoke_lightning.trainer.internals import callbacks_of
from stoke_lightning.trainer.plain_calls import hook_called_by

BATCH_END, VALIDATION_END, EPOCH_END = "on_train_batch_end", "on_validation_end", "on_train_epoch_end"
MONITORS = (EarlyStopping, Checkpoint)

_log = logging.getLogger("lightning.pytorch.stoke")


def key_of(owner: Any) -> str:
    return getattr(owner, "state_key", "the module")


def stopping_state(trainer: Trainer) -> dict[str, Any]:
    """For each window: the validation that a resume runs again must not use up patience twice."""
    stoppers = [its for its in callbacks_of(trainer) if isinstance(its, EarlyStopping)]
    return {
        its.state_key: {**its.state_dict(), "stops": trainer.should_stop and bool(its.stopping_reason.value)}
        for its in stoppers
    }


def saving_state(trainer: Trainer) -> dict[str, Any]:
    """At a save: where each `ModelCheckpoint` stands, and whose turn has yet to come in the hook that is saving."""
    hook, running = _running_hook()
    module, callbacks = trainer.lightning_module, callbacks_of(trainer)
    steps = {
        its.state_key: (trainer.global_step, False)
        if its is running
        else (its._last_global_step_saved, its._defer_save_until_validation)
        for its in callbacks
        if isinstance(its, ModelCheckpoint)
    }
    monitors = [its for its in callbacks if isinstance(its, MONITORS)]
    order = (
        [*callbacks, module]
        if hook == VALIDATION_END
        else [*(c for c in callbacks if c not in monitors), module, *monitors]
    )
    later = order[order.index(running) + 1 :] if running in order else []
    waiting = [key_of(its) for its in later if _has_own(its, hook)]
    return {"saved_steps": steps, "hook": hook, "waiting": waiting}


def _has_own(owner: object, hook: str) -> bool:
    return getattr(getattr(owner, hook), "__func__", None) not in (
        getattr(Callback, hook),
        getattr(LightningModule, hook),
    )


def _running_hook() -> tuple[str, Any]:
    """Its name and its owner. Lightning keeps no record of which callback it is calling."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if (called := hook_called_by(frame)) and called[0] in (BATCH_END, VALIDATION_END, EPOCH_END):
            return called
    return "", None


def restore_monitors(trainer: Trainer, snapshot: Mapping[str, Any]) -> bool:
    """Returns whether `EarlyStopping` had ended the saved run."""
    stops = False
    for callback in callbacks_of(trainer):
        if isinstance(callback, ModelCheckpoint) and callback.state_key in snapshot.get("saved_steps", ()):
            saved = snapshot["saved_steps"][callback.state_key]
            callback._last_global_step_saved, callback._defer_save_until_validation = saved
        elif isinstance(callback, EarlyStopping) and (state := snapshot.get("stopping", {}).get(callback.state_key)):
            callback.load_state_dict(state)
            stops |= state["stops"]
    if stops and trainer.is_global_zero:
        _log.info("EarlyStopping had ended the saved run, so this one ends too. To train on, leave that callback out.")
    return stops
