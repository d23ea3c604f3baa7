"""Corrections to Lightning's own callbacks, for the length of a run."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BaseFinetuning, LearningRateFinder, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.tuner.lr_finder import _LRCallback
from torch import Tensor
from torch.optim import Optimizer

from stoke_lightning.distributed.weighting import KEY, checked_weight, weighted_row
from stoke_lightning.trainer.internals import callbacks_of
from stoke_lightning.utils.overrides import overriding_class

_NOT_THE_USERS = ("stoke_lightning.", "lightning.pytorch.")
_WITHIN_THE_STEP = (
    *("on_after_forward", "on_before_zero_grad", "optimizer_zero_grad", "on_after_zero_grad"),
    *("on_before_backward", "backward", "on_after_backward", "on_before_optimizer_step"),
    *("configure_gradient_clipping", "optimizer_step", "on_after_optimizer_step"),
)


def averages_weights(callback: Callback) -> bool:
    return isinstance(callback, (StochasticWeightAveraging, WeightAveraging))


def has_users_hook(trainer: Trainer, *names: str) -> bool:
    """Whether the module or a callback has such a hook that is neither ours nor Lightning's."""
    hooks = [
        getattr(owner, name, None) for owner in (trainer.lightning_module, *callbacks_of(trainer)) for name in names
    ]
    return any(not str(getattr(hook, "__module__", "")).startswith(_NOT_THE_USERS) for hook in hooks if hook)


def has_hooks_within_the_step(trainer: Trainer) -> bool:
    """Whether any code of the user's runs between the end of `training_step` and the update."""
    return has_users_hook(trainer, *_WITHIN_THE_STEP)


def has_hooks_on_gradients(trainer: Trainer) -> bool:
    """Whether the user has a hook that runs for each batch, and so can keep a step's gradients."""
    return has_users_hook(trainer, *_WITHIN_THE_STEP, "on_train_batch_start", "on_train_batch_end")


def correct_callbacks(trainer: Trainer, until: ExitStack) -> None:
    callbacks = callbacks_of(trainer)
    if any(isinstance(callback, BaseFinetuning) for callback in callbacks):
        until.enter_context(overriding_class(BaseFinetuning, filter_on_optimizer=staticmethod(_not_in)))
    if any(isinstance(callback, LearningRateFinder) for callback in callbacks):
        hook = _on_the_mean_loss(_LRCallback.on_train_batch_end)
        until.enter_context(overriding_class(_LRCallback, on_train_batch_end=hook))


def _not_in(optimizer: Optimizer, params: Iterable[Tensor]) -> list[Tensor]:
    """Lightning compares by value, which gathers each pair, and leaves out a parameter that equals another."""
    present = {param for group in optimizer.param_groups for param in group["params"]}
    return [param for param in params if param not in present]


def _on_the_mean_loss(original: Callable[..., None]) -> Callable[..., None]:
    """The finder would follow the loss of rank 0 alone."""

    def hook(self: Any, trainer: Trainer, module: LightningModule, outputs: Any, *args: Any) -> None:
        if outputs:
            loss = outputs["loss"].float()
            row = weighted_row(loss, checked_weight(outputs.get(KEY, 1), loss.device, torch.float32))
            total, weight = trainer.strategy.reduce(row, reduce_op="sum")
            outputs = {"loss": total / weight} if weight else {}
        original(self, trainer, module, outputs, *args)

    return hook
