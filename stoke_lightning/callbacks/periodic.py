"""The base of the callbacks that look at some steps, and do nothing on the others."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from stoke_lightning.callbacks.base import StokeCallback
from stoke_lightning.callbacks.common import engine_of, is_due, period_of, prepare_gradients, report
from stoke_lightning.callbacks.compression.weight_compression import uncompressed
from stoke_lightning.engines.base import Engine
from stoke_lightning.trainer import internals
from stoke_lightning.trainer.callbacks import loss_scale_left
from stoke_lightning.utils.overrides import overriding
from stoke_lightning.utils.settings import integer


class Periodic(StokeCallback):
    worker_results: tuple[str, ...] = ("values",)
    # It exists while training runs.
    _engine: Engine

    def __init__(self, every_n_steps: Any) -> None:
        self.every_n_steps = None if every_n_steps is None else integer("every_n_steps", every_n_steps, 1)
        # The latest report, by logged key.
        self.values: dict[str, float] = {}

    def on_enter_train(self, trainer: Trainer, pl_module: LightningModule, stack: ExitStack) -> None:
        stack.enter_context(overriding(self, _engine=engine_of(trainer, self)))

    def _period(self, trainer: Trainer) -> int:
        return period_of(trainer, self.every_n_steps)

    def _due(self, trainer: Trainer) -> bool:
        return is_due(trainer, self._period(trainer))

    def _ends_due_window(self, trainer: Trainer) -> bool:
        return self._due(trainer) and internals.ends_window(trainer)

    def _report(self, trainer: Trainer, values: Mapping[str, float]) -> None:
        self.values = dict(values)
        if values:
            report(trainer, values)


class SeesGradients(Periodic):
    def _see_gradients(self, trainer: Trainer, optimizer: Optimizer, scale: Tensor | float) -> None:
        """Gradients are reduced, and `scale` times too large. The first call of a step comes before clipping."""
        raise NotImplementedError

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._due(trainer):
            self._see_gradients(trainer, optimizer, loss_scale_left(trainer, optimizer))

    def _before_clipping(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._due(trainer):
            prepare_gradients(trainer, optimizer)
            with uncompressed(internals.callbacks_of(trainer)):  # the weights are seen too
                self._see_gradients(trainer, optimizer, loss_scale_left(trainer, None))
