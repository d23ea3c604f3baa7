"""A batch that a loader gives as None counts as a `training_step` that returns None.

Lightning leaves out all of its work. At a window's start the last window's gradients then stay and are applied again,
and at its end the step is lost.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer

from stoke_lightning.utils.overrides import overriding, wrap


class EmptyBatches:
    def __init__(self, trainer: Trainer, until: ExitStack) -> None:
        self._trainer, self._epoch = trainer, trainer.fit_loop.epoch_loop
        self._automatic = self._epoch.automatic_optimization
        self._run = self._automatic.run
        # Whether the present batch is one, here or on another rank.
        self.is_empty = False
        wrap(until, trainer._logger_connector, on_batch_start=self._start_batch)
        wrap(until, self._automatic, run=self._step)
        wrap(until, self._epoch.manual_optimization, run=self._step)
        wrap(until, self._epoch.batch_progress, increment_processed=self._after_step)

    def _start_batch(self, original: Callable[..., None], batch: Any, *args: Any) -> None:
        self.is_empty = batch is None
        original(batch, *args)

    def _step(self, original: Callable[..., Any], *args: Any) -> Any:
        self.is_empty = False  # a step that takes `dataloader_iter` starts without a batch
        return original(*args)

    def _after_step(self, original: Callable[[], None]) -> None:
        if self.is_empty and self._trainer.lightning_module.automatic_optimization:
            window = self._trainer.accumulate_grad_batches
            result = self._automatic.output_result_cls.from_training_step_output(None, window)
            with overriding(self._automatic, _training_step=lambda _: result):
                self._run(self._trainer.optimizers[0], self._epoch.batch_idx, {})  # type: ignore[arg-type]
        original()
