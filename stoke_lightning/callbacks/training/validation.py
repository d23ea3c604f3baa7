"""Validation that a callback does in its own way."""

from abc import ABC, abstractmethod
from contextlib import ExitStack

import torch
from lightning.pytorch import LightningModule, Trainer

from stoke_lightning.callbacks.base import StokeCallback
from stoke_lightning.callbacks.training.flags import ScopedTrainFlags, ScopedValidateFlags
from stoke_lightning.callbacks.training.weight_ema import WeightEMA
from stoke_lightning.strategies.base import StokeStrategy
from stoke_lightning.trainer.internals import (
    batch_index,
    callbacks_of,
    logging_as,
    logging_as_validation,
    validation_interval,
)

# These change how the module runs, so their hooks are also called for a validation that Lightning does not run.
_FOLLOW_VALIDATION = (WeightEMA, ScopedTrainFlags, ScopedValidateFlags)


class ValidationCallback(StokeCallback, ABC):
    """Runs `run_validation` at the end of each validation, less the sanity check.

    If the module has no validation of its own, it runs when one would be due: by `check_val_every_n_epoch`, or by a
    `val_check_interval` in batches.
    """

    @abstractmethod
    def run_validation(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Your validation, run on every rank as `validation_step` is. Ranks may call the module differently."""

    def _before_callbacks(self, trainer: Trainer, pl_module: LightningModule, hook: str) -> None:
        if hook == "on_validation_epoch_end" and not trainer.sanity_checking:
            self._run(trainer, hook)
        elif hook == "on_train_start":
            if (
                self._stands_alone(trainer)
                and (interval := validation_interval(trainer)) != 1
                and not isinstance(interval, int)
            ):
                raise ValueError(
                    f"{type(self).__name__} is the only validation of this run, and needs `val_check_interval` as a "
                    "number of batches."
                )
        elif hook == "on_train_epoch_end" and not isinstance(validation_interval(trainer), int):
            self._run_alone(trainer, hook)

    def _after_callbacks(self, trainer: Trainer, pl_module: LightningModule, hook: str) -> None:
        super()._after_callbacks(trainer, pl_module, hook)
        if hook == "on_train_batch_end" and isinstance(interval := validation_interval(trainer), int):
            index = batch_index(trainer, in_epoch=trainer.check_val_every_n_epoch is not None)
            if (index + 1) % interval == 0:
                self._run_alone(trainer, hook)

    def _stands_alone(self, trainer: Trainer) -> bool:
        return not trainer.enable_validation and trainer.limit_val_batches != 0

    def _run_alone(self, trainer: Trainer, hook: str) -> None:
        if not self._stands_alone(trainer) or (trainer.current_epoch + 1) % (trainer.check_val_every_n_epoch or 1):
            return
        module, callbacks = trainer.lightning_module, callbacks_of(trainer)
        with torch.no_grad(), ExitStack() as stack:
            for callback in (callback for callback in callbacks if isinstance(callback, StokeCallback)):
                callback.on_enter_validate(trainer, module, stack)
            for inner in module.modules():
                stack.callback(setattr, inner, "training", inner.training)
            module.eval()
            for scope in (callback for callback in callbacks if isinstance(callback, _FOLLOW_VALIDATION)):
                stack.callback(scope.on_validation_end, trainer, module)
                scope.on_validation_start(trainer, module)
            for callback in (callback for callback in callbacks if isinstance(callback, StokeCallback)):
                callback._enter_evaluation(trainer, module, stack)
            stack.callback(trainer.strategy.on_validation_end)
            trainer.strategy.on_validation_start()
            self._run(trainer, hook)

    def _run(self, trainer: Trainer, hook: str) -> None:
        with ExitStack() as stack:
            mid_epoch = hook == "on_train_batch_end"
            stack.enter_context(logging_as_validation(trainer) if mid_epoch else logging_as(trainer, hook))
            if isinstance(trainer.strategy, StokeStrategy):
                stack.enter_context(trainer.strategy.evaluation_step())
            stack.enter_context(trainer.precision_plugin.val_step_context())
            self.run_validation(trainer, trainer.lightning_module)
