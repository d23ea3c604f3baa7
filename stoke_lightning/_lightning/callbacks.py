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

from stoke_lightning._lightning import callbacks_of, overriding_class
from stoke_lightning.core.weighting import KEY, checked_weight, weighted_row


def averages_weights(callback: Callback) -> bool:
    return isinstance(callback, (StochasticWeightAveraging, WeightAveraging))


def correct_callbacks(trainer: Trainer, until: ExitStack) -> None:
    callbacks = callbacks_of(trainer)
    if any(isinstance(callback, BaseFinetuning) for callback in callbacks):
        until.enter_context(overriding_class(BaseFinetuning, filter_on_optimizer=staticmethod(_not_in)))
    if any(isinstance(callback, LearningRateFinder) for callback in callbacks):
        hook = _on_the_mean_loss(_LRCallback.on_train_batch_end)
        until.enter_context(overriding_class(_LRCallback, on_train_batch_end=hook))


def _not_in(optimizer: Optimizer, params: Iterable[Tensor]) -> list[Tensor]:
    """Lightning compares by value, and so leaves out a parameter whose piece here is empty, or equals another."""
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
