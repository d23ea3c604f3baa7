"""What our callbacks need of a Trainer's step and callbacks, and corrections to Lightning's own callbacks."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BaseFinetuning, LearningRateFinder, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from torch import Tensor
from torch.optim import Optimizer

from stoke_lightning.distributed.weighting import KEY, checked_weight, weighted_row
from stoke_lightning.trainer.internals import callbacks_of
from stoke_lightning.trainer.patches import Patch

_NOT_THE_USERS = ("stoke_lightning.", "lightning.pytorch.", "pytorch_lightning.")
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
        Patch.FINETUNING_FILTER.on_class(_not_in, until)
    if any(isinstance(callback, LearningRateFinder) for callback in callbacks):
        Patch.LR_FINDER_LOSS.on_class(_on_the_mean_loss, until)


def _not_in(_: object, optimizer: Optimizer, params: Iterable[Tensor]) -> list[Tensor]:
    """Lightning compares by value, which gathers each pair, and leaves out a parameter that equals another."""
    present = {param for group in optimizer.param_groups for param in group["params"]}
    return [param for param in params if param not in present]


def _on_the_mean_loss(
    original: Callable[..., None], finder: Any, trainer: Trainer, module: LightningModule, outputs: Any, *args: Any
) -> None:
    """The finder would follow the loss of rank 0 alone."""
    if outputs:
        loss = outputs["loss"].float()
        row = weighted_row(loss, checked_weight(outputs.get(KEY, 1), loss.device, torch.float32))
        total, weight = trainer.strategy.reduce(row, reduce_op="sum")
        outputs = {"loss": total / weight} if weight else {}
    original(finder, trainer, module, outputs, *args)


def has_step_hooks(optimizer: Optimizer) -> bool:
    """A wrapper may lack the place for them."""
    return hasattr(optimizer, "_optimizer_step_post_hooks")


def refuse_plain_steps(trainer: Trainer, asker: object, params: Iterable[Tensor], until: ExitStack) -> None:
    """A step that goes past Lightning's wrapper calls no hook, so a callback could not treat these parameters."""
    chosen, stepping = set(params), set()

    def step(original: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        stepping.add(optimizer)
        try:
            return original(optimizer, *args, **kwargs)
        finally:
            stepping.discard(optimizer)

    def check(optimizer: Optimizer, *_: Any) -> None:
        if optimizer not in stepping and any(p in chosen for group in optimizer.param_groups for p in group["params"]):
            raise RuntimeError(
                f"`{type(optimizer).__name__}.step()` was called directly, where {type(asker).__name__} cannot follow "
                "it. Step the optimizer that `self.optimizers()` returns."
            )

    Patch.OPTIMIZER_STEP.on(trainer.precision_plugin, step, until)
    for optimizer in filter(has_step_hooks, trainer.optimizers):
        until.enter_context(optimizer.register_step_pre_hook(check))


def skip_saves_on_exception(trainer: Trainer, reason: str) -> None:
    """For the exception that is being handled. An error from such a save would keep the run from its teardown."""

    def skip(*_: Any) -> None:
        warnings.warn(f"save_on_exception saves nothing. {reason}", stacklevel=2)

    for callback in trainer.checkpoint_callbacks:
        if getattr(callback, "save_on_exception", False):
            Patch.SAVE_ON_EXCEPTION.once(callback, skip)


def loss_scale_left(trainer: Trainer, stepping: Optimizer | None) -> Tensor | float:
    """The scale that Lightning's own fp16 plugin leaves on gradients: outside a step, and for a fused optimizer."""
    scale = stock_scale(trainer)
    left = stepping is None or getattr(stepping, "_step_supports_amp_scaling", False)
    return scale if left and scale is not None else 1.0


def stock_scale(trainer: Trainer) -> Tensor | None:
    precision = trainer.precision_plugin
    if not isinstance(precision, MixedPrecision) or precision.scaler is None:
        return None
    return precision.scaler.scale(torch.ones((), device=trainer.strategy.root_device))
