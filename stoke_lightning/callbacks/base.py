"""The hooks that Lightning's callbacks lack, and callbacks for every Trainer."""

import warnings
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from stoke_lightning.lightnings.classes import is_instance
from stoke_lightning.lightnings.exports import GLOBAL_CALLBACKS
from stoke_lightning.trainer.checkpoints import wait_for_saves
from stoke_lightning.trainer.hooks import HasExtraHooks

_AUTOMATIC_ONLY = ("on_after_zero_grad", "on_before_scheduler_step", "on_after_scheduler_step")


def register_global_callback(callback: Callback) -> RemovableHandle:
    """Add a callback to every Trainer that is made until `remove()` is called on the result, or its `with` ends."""
    if not is_instance(callback, Callback):
        raise TypeError(f"`register_global_callback` takes an instance of a Callback, and was given {callback!r}.")
    handle = RemovableHandle(GLOBAL_CALLBACKS)
    GLOBAL_CALLBACKS[handle.id] = callback
    return handle


class StokeCallback(HasExtraHooks):
    """A `Callback` with more hooks. They are called on every rank, under Lightning's own strategies too."""

    def on_enter_fit(self, trainer: Trainer, pl_module: LightningModule, stack: ExitStack) -> None:
        """Before `setup`. The stack is closed after `teardown`, or at an exception."""

    def on_enter_train(self, trainer: Trainer, pl_module: LightningModule, stack: ExitStack) -> None:
        """Before `on_train_start`. The stack is closed after `on_train_end`, or at an exception."""

    def on_enter_validate(self, trainer: Trainer, pl_module: LightningModule, stack: ExitStack) -> None:
        """Before each `on_validation_start`. The stack is closed after `on_validation_end`, or at an exception."""

    def on_before_forward(self, trainer: Trainer, pl_module: LightningModule, batch: Any) -> None:
        """Before each training, validation, test and prediction step of the module."""

    def on_after_forward(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any) -> None:
        """After each such step, with its outputs, which are not yet divided for accumulation or scaled."""

    def on_after_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer, skipped: Tensor
    ) -> None:
        """After each optimizer step, once every rank has the updated weights.

        `skipped` is a 0-d bool tensor, so `if skipped:` may wait for the device.
        """

    def on_after_zero_grad(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        """After Lightning has cleared the gradients."""

    def on_before_scheduler_step(self, trainer: Trainer, pl_module: LightningModule, scheduler: Any) -> None:
        """Before Lightning steps a scheduler."""

    def on_after_scheduler_step(self, trainer: Trainer, pl_module: LightningModule, scheduler: Any) -> None:
        """After Lightning has stepped a scheduler."""

    def postprocess_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Edit a checkpoint, also a weights-only one, after all other hooks and just before it is written."""

    def on_after_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, path: str) -> None:
        """After a checkpoint is completely written. Defining this hook makes asynchronous saves block."""

    def on_before_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, path: str) -> None:
        """Before the Trainer opens a checkpoint."""

    def preprocess_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Edit a checkpoint just after it was opened, before all other hooks."""

    # For this package's callbacks, whose order in the Trainer's list must not matter.

    def _edit_gradients(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        """Before anything looks at the gradients for a step or clips them. Maybe several times for one step."""

    def _before_clipping(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        """After `_edit_gradients`, when a module under manual optimization calls `clip_gradients`."""

    def _edit_update(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer, skipped: Tensor) -> None:
        """Before `on_after_optimizer_step`."""

    def _enter_evaluation(self, trainer: Trainer, pl_module: LightningModule, stack: ExitStack) -> None:
        """After the `on_*_start` hooks, and before the weights are gathered. Left before the `on_*_end` hooks."""

    def _enter_save(self, trainer: Trainer, pl_module: LightningModule, stack: ExitStack) -> None:
        """Around `Trainer.save_checkpoint`."""

    def _before_callbacks(self, trainer: Trainer, pl_module: LightningModule, hook: str) -> None:
        """Before one of Lightning's hooks within the loops is called on any callback."""

    def _after_callbacks(self, trainer: Trainer, pl_module: LightningModule, hook: str) -> None:
        """After that hook was called on all callbacks."""
        manual = hook == "on_train_start" and not pl_module.automatic_optimization
        if manual and (unused := [name for name in _AUTOMATIC_ONLY if self._has(name)]):
            warnings.warn(
                f"{type(self).__name__} has the hooks {unused}, which are not called under manual optimization: the "
                "module clears gradients and steps schedulers itself.",
                stacklevel=2,
            )

    def _after_save(self, trainer: Trainer, pl_module: LightningModule, path: str) -> None:
        if self._has("on_after_save_checkpoint"):
            wait_for_saves(trainer.strategy)
            self.on_after_save_checkpoint(trainer, pl_module, path)

    def _has(self, hook: str) -> bool:
        return getattr(getattr(self, hook), "__func__", None) is not getattr(StokeCallback, hook)
