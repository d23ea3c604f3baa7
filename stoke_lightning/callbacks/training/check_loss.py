"""Stopping a run whose loss has gone bad."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from stoke_lightning.callbacks.common import agreed_ranks
from stoke_lightning.callbacks.periodic import Periodic
from stoke_lightning.distributed.weighting import KEY, checked_weight
from stoke_lightning.trainer import internals
from stoke_lightning.trainer.callbacks import skip_saves_on_exception
from stoke_lightning.utils.overrides import overriding
from stoke_lightning.utils.settings import checked

_LAST_CHANCES = ("on_validation_start", "on_train_epoch_end", "on_train_end")
_MOST_NAMED = 8


class CheckLoss(Periodic):
    """Raises a `ValueError` on every rank when some rank's training loss is NaN, infinite or not a scalar.

    Every loss is checked: at the latest before the next checkpoint, validation or end of an epoch.

    Args:
        every_n_steps: Steps between checks. By default 1 on CPU ranks, and elsewhere, where a check waits for the
            device, the Trainer's `log_every_n_steps`.
    """

    # While training runs, the losses since the last check: global step, epoch, batch and value.
    _unchecked: list[tuple[int, int, int, Tensor]]
    _due_for_check = False
    # The error, if a step was taken on a bad loss before it was found.
    _failure: str | None = None

    @checked
    def __init__(self, every_n_steps: int | None = None) -> None:
        super().__init__(every_n_steps)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._failure = None

    def on_enter_train(self, trainer: Trainer, pl_module: LightningModule, stack: ExitStack) -> None:
        super().on_enter_train(trainer, pl_module, stack)
        stack.enter_context(overriding(self, _unchecked=[], _due_for_check=False))
        stack.callback(self._check_alone, trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._failure:
            skip_saves_on_exception(trainer, f"The weights were trained on a bad loss. {self._failure}")

    def _period(self, trainer: Trainer) -> int:
        on_host = self.every_n_steps is None and trainer.strategy.root_device.type == "cpu"
        return 1 if on_host else super()._period(trainer) or 1

    def on_after_forward(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any) -> None:
        if not trainer.training or not pl_module.automatic_optimization:
            return
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor) and isinstance(outputs, Mapping) and KEY in outputs and loss.numel() == 1:
            # A mean over nothing is NaN, and adds nothing to the step.
            loss = torch.where(checked_weight(outputs[KEY], loss.device, torch.float32) > 0, loss.detach(), 0)
        self._note(trainer, loss, checks_now=self._due(trainer))
        if self._due(trainer):
            self._check(trainer)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if not pl_module.automatic_optimization:
            self._note(trainer, loss, checks_now=False)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if not pl_module.automatic_optimization and self._due(trainer):
            self._check(trainer)

    def _before_callbacks(self, trainer: Trainer, pl_module: LightningModule, hook: str) -> None:
        if hook in _LAST_CHANCES and self._due_for_check:
            self._check(trainer)

    def _enter_save(self, trainer: Trainer, pl_module: LightningModule, stack: ExitStack) -> None:
        if self._failure:
            raise ValueError(f"No checkpoint is saved of weights that were trained on a bad loss. {self._failure}")
        if self._due_for_check:
            agreed_ranks(trainer, "`save_checkpoint`")
            self._check(trainer)

    def _note(self, trainer: Trainer, loss: Any, checks_now: bool) -> None:
        self._due_for_check = True
        if not isinstance(loss, Tensor):
            return
        entry = trainer.global_step, trainer.current_epoch, internals.batch_index(trainer), loss.detach()
        if loss.numel() != 1 and not checks_now:  # backward is about to fail on this rank
            raise ValueError(_describe(trainer.global_rank, *entry))
        self._unchecked.append(entry)

    def _first_bad(self) -> tuple[int, int, int, Tensor] | None:
        entries, self._unchecked, self._due_for_check = self._unchecked, [], False
        flags = [(loss.isfinite().all() & (loss.numel() == 1)).to(self._engine.ranks.device) for *_, loss in entries]
        good = torch.stack(flags).tolist() if flags else []
        return None if all(good) else entries[good.index(False)]

    def _check_alone(self, trainer: Trainer) -> None:
        """Check without a collective, after an exception or SIGTERM. A bad step shows in every rank's weights."""
        if not any(step < trainer.global_step for step, *_ in self._unchecked):
            return
        with suppress(RuntimeError):  # the device may be what has failed
            if not all(shard.held.isfinite().all() for shard in self._engine.view if shard.trains):
                first = self._first_bad()
                self._failure = _describe(trainer.global_rank, *first) if first else "They are no longer finite."

    def _check(self, trainer: Trainer) -> None:
        first, ranks = self._first_bad(), self._engine.ranks
        if not ranks.any([first is not None])[0]:
            return
        own = first and (first[:3], _describe(ranks.rank, *first))
        found = [report for report in ranks.all_gather_object(own) if report]
        # A bad step spreads to the other ranks, whose later losses say nothing of the cause.
        earliest = min(place for place, _ in found)
        message = " ".join([text for place, text in found if place == earliest][:_MOST_NAMED])
        if earliest[0] < trainer.global_step:
            self._failure = message
        raise ValueError(message)


def _describe(rank: int, step: int, epoch: int, batch: int, loss: Tensor) -> str:
    if loss.numel() != 1:
        what = f"not a scalar (its shape is {tuple(loss.shape)})"
    else:
        what = "NaN" if loss.isnan() else f"infinite ({float(loss)})"
    return f"The loss is {what} on rank {rank} at step {step} (epoch {epoch}, batch {batch})."
