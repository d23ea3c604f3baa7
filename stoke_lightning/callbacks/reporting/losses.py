"""The training loss, averaged over ranks. Between reports it stays on the device, with no collective."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from stoke_lightning.callbacks.common import Printer, SavesToSection, period_of, report, step_of
from stoke_lightning.checkpoint.section import section_to_read, section_to_write
from stoke_lightning.distributed.statistics import running_average
from stoke_lightning.distributed.weighting import KEY, checked_weight, weighted_row
from stoke_lightning.lightnings.classes import EitherLightning
from stoke_lightning.utils.settings import checked, choice, flag, integer, number, strings, text

_MOST_WAITING = 1024


class _LossReport(Callback, EitherLightning):
    """Tracks this rank's losses. A subclass's `_take` must be linear, so that the mean over ranks can come last.

    A weighted mean is not linear, so weighted losses are queued and reduced at the next report.
    """

    worker_results = ("values", "_local", "_batches")

    def __init__(
        self,
        names: str | Sequence[str],
        per: str,
        every_n: int | None,
        prefix: str,
        log_prefix: str,
        single_line: bool,
        ranks: int | Sequence[int] | str,
        prog_bar: bool,
    ) -> None:
        self.names = strings("names", names)
        if not self.names:
            raise ValueError(f"names={names!r} is not valid: pass keys of the dict that `training_step` returns.")
        self.per = choice("per", per, ("batch", "window"))
        self.every_n = None if every_n is None else integer("every_n", every_n, 1)
        self.prefix = text("prefix", prefix)
        self.log_prefix = text("log_prefix", log_prefix)
        self.single_line = flag("single_line", single_line)
        self.prog_bar = flag("prog_bar", prog_bar)
        # The latest report, by loss name.
        self.values: dict[str, float] = {}
        self._print = Printer(ranks)
        self._local: Tensor | None = None
        self._batches = self._windows = 0
        self._window: list[Tensor] = []
        self._weighted: list[Tensor] = []
        self._backward_losses: list[Tensor] = []
        self._step = 0
        self._unlogged = self._unprinted = self._has_weights = False

    def _take(self, losses: Tensor) -> Tensor:
        """The new local value, given the losses of a batch or window."""
        return losses

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._print.check(trainer)
        self._step = trainer.global_step
        self._window, self._weighted = [], []

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if pl_module.automatic_optimization:
            return
        loss = loss.detach().float()
        if step_of(trainer) is None and trainer.scaler is not None:  # Lightning's own fp16 plugin has scaled it
            loss = loss / trainer.scaler.scale(torch.ones_like(loss))
        self._backward_losses.append(loss.sum())

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        losses = self._read(trainer, outputs)
        stepped, self._step = trainer.global_step != self._step, trainer.global_step
        self._batches += 1
        # Several optimizers add several steps in one window.
        self._windows = self._step if pl_module.automatic_optimization else self._windows + stepped
        if losses is not None:
            self._has_weights = isinstance(outputs, Mapping) and KEY in outputs
            if self._has_weights:
                losses = weighted_row(losses, checked_weight(outputs[KEY], losses.device, losses.dtype))
            self._window.append(losses)
        if not self._window or (self.per == "window" and not stepped):
            return
        mean, self._window = self._window[0] if len(self._window) == 1 else torch.stack(self._window).mean(0), []
        if self._has_weights:
            self._weighted.append(mean)
        else:
            self._local = self._take(mean)
        if len(self._weighted) == _MOST_WAITING:
            self._take_weighted(trainer)
        self._unlogged = self._unprinted = True
        every_n = period_of(trainer, self.every_n)
        if every_n and (self._windows if self.per == "window" else self._batches) % every_n == 0:
            self._report(trainer, after_step=False)
            self._show(trainer)

    # Callbacks that monitor a value look at it after a validation or an epoch.

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report(trainer, after_step=False)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report(trainer, after_step=True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report(trainer, after_step=True)
        self._show(trainer)
        if self.values:  # keep the mean, since a parent process may pass rank 0's state to all ranks of another fit
            self._local = torch.tensor([self.values.get(name, torch.nan) for name in self.names], dtype=torch.float32)

    def _read(self, trainer: Trainer, outputs: Any) -> Tensor | None:
        found = dict(outputs) if isinstance(outputs, Mapping) else {}
        backward_losses, self._backward_losses = self._backward_losses, []
        if "loss" not in found and backward_losses and (found or self.names == ["loss"]):
            found["loss"] = sum(backward_losses)
        if not found:
            return None
        losses = []
        for name in self.names:
            if name not in found:
                raise KeyError(f"{type(self).__name__} reports {name!r}, and `training_step` returned {list(found)}.")
            value = found[name]
            loss = value.detach() if isinstance(value, Tensor) else torch.tensor(value)
            if loss.numel() != 1:
                raise ValueError(f"{type(self).__name__} needs one number for {name!r}, not shape {tuple(loss.shape)}.")
            loss = loss.reshape(()).to(trainer.strategy.root_device, torch.float32, non_blocking=True)
            divided = name == "loss" and trainer.lightning_module.automatic_optimization
            losses.append(loss * trainer.accumulate_grad_batches if divided else loss)
        return torch.stack(losses)

    def _take_weighted(self, trainer: Trainer) -> None:
        rows, self._weighted = self._weighted, []
        for row in trainer.strategy.reduce(torch.stack(rows), reduce_op="sum").cpu():
            if row[-1] > 0:
                self._local = self._take(row[:-1] / row[-1])

    def _synced(self, trainer: Trainer) -> dict[str, float]:
        if self._weighted:
            self._take_weighted(trainer)
        if self._local is None:
            return {}
        mean = trainer.strategy.reduce(self._local.to(trainer.strategy.root_device, copy=True), reduce_op="mean")
        return dict(zip(self.names, mean.tolist(), strict=True))

    def _report(self, trainer: Trainer, after_step: bool) -> None:
        if not self._unlogged:
            return
        self._unlogged = False
        self.values = self._synced(trainer)
        # Not `self.log`: Lightning would copy a progress-bar value from the device after every batch.
        metrics = {self.log_prefix + name: value for name, value in self.values.items()}
        if self.prog_bar:
            trainer.progress_bar_metrics.update(metrics)
        report(trainer, metrics, after_step=after_step)

    def _show(self, trainer: Trainer) -> None:
        if not self._unprinted or not self.values:
            return
        self._unprinted = False
        where = f"step {trainer.global_step}" if self.per == "window" else f"batch {self._batches}"
        parts = [
            f"{name} = {value:.4f}" if abs(value) >= 0.01 else f"{name} = {value:.3e}"
            for name, value in self.values.items()
        ]
        self._print(
            trainer,
            [f"{self.prefix} ({where}): {part}" for part in ([", ".join(parts)] if self.single_line else parts)],
        )


class SyncedLoss(_LossReport):
    """Prints and logs the loss, averaged over ranks, and free of the loss scale and the accumulation divisor.

    Args:
        names: Keys of the dict that `training_step` returns.
        per: "window" reports the mean of an accumulation window, "batch" a single batch.
        every_n: Report every n-th window or batch. By default the Trainer's `log_every_n_steps`.
        prefix: The start of each printed line.
        log_prefix: The start of each logged key.
        single_line: Print all names on one line.
        ranks: Where to print: a rank, a list of ranks (which may be empty) or "all".
        prog_bar: Show the values in the progress bar too.
    """

    @checked
    def __init__(
        self,
        *,
        names: str | Sequence[str] = "loss",
        per: str = "window",
        every_n: int | None = None,
        prefix: str = "Synced",
        log_prefix: str = "synced_",
        single_line: bool = True,
        ranks: int | Sequence[int] | str = 0,
        prog_bar: bool = False,
    ) -> None:
        super().__init__(names, per, every_n, prefix, log_prefix, single_line, ranks, prog_bar)


class EMALoss(_LossReport, SavesToSection):
    """Prints and logs a running average of the synced loss, which checkpoints keep.

    Args:
        weight: The share of each new value. The first value is taken as it is.
        names: Keys of the dict that `training_step` returns.
        per: "batch" averages single batches, "window" the means of accumulation windows.
        every_n: Report every n-th batch or window. By default the Trainer's `log_every_n_steps`.
        prefix: The start of each printed line.
        log_prefix: The start of each logged key. It also tells several of these callbacks apart in a checkpoint.
        single_line: Print all names on one line.
        ranks: Where to print: a rank, a list of ranks (which may be empty) or "all".
        prog_bar: Show the values in the progress bar too.
    """

    @checked
    def __init__(
        self,
        weight: float = 0.1,
        *,
        names: str | Sequence[str] = "loss",
        per: str = "batch",
        every_n: int | None = None,
        prefix: str = "EMA",
        log_prefix: str = "ema_",
        single_line: bool = True,
        ranks: int | Sequence[int] | str = 0,
        prog_bar: bool = True,
    ) -> None:
        super().__init__(names, per, every_n, prefix, log_prefix, single_line, ranks, prog_bar)
        self.weight = number("weight", weight, "a number above 0, up to 1", lambda x: 0 < x <= 1)

    def reset(self) -> None:
        """Start the average again from the next value. Every rank must call it."""
        self._local, self._weighted = None, []
        self.values = {}
        self._unlogged = self._unprinted = False

    @property
    def state_key(self) -> str:
        return f"EMALoss{[self.log_prefix + name for name in self.names]}"

    def _take(self, losses: Tensor) -> Tensor:
        if self._local is None:
            return losses
        return running_average(self._local.to(losses.device), losses, self.weight)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        saved = section_to_write(checkpoint).setdefault("ema_losses", {})
        for name, value in self._synced(trainer).items():
            saved[self.log_prefix + name] = {"average": value, "batches": self._batches}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        saved = section_to_read(checkpoint).get("ema_losses", {})
        entries = {name: saved[self.log_prefix + name] for name in self.names if self.log_prefix + name in saved}
        self.reset()
        if entries:
            self.values = {name: entry["average"] for name, entry in entries.items()}
            self._local = torch.tensor([self.values.get(name, torch.nan) for name in self.names], dtype=torch.float32)
            self._batches = max(entry["batches"] for entry in entries.values())
