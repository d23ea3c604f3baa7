"""The speed of the whole job. Between reports it neither waits for the device nor talks to other ranks."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import Tensor

from stoke_lightning.callbacks.base import StokeCallback
from stoke_lightning.callbacks.common import is_due, period_of, report
from stoke_lightning.trainer import internals
from stoke_lightning.trainer.patches import Patch
from stoke_lightning.trainer.ranks.groups import ranks_per_batch
from stoke_lightning.utils.overrides import overriding, within
from stoke_lightning.utils.settings import checked, flag, integer, number


def wait_for(device: torch.device) -> None:
    if device.type == "xla":  # which `torch.accelerator` does not know
        torch.get_device_module(device).synchronize()
    elif device.type != "cpu":
        torch.accelerator.synchronize(device)


class _Stopwatch:
    """Waits for the device at each reading, so that queued work falls into the stretch that queued it."""

    def __init__(self, device: torch.device, clock: Callable[[], float]) -> None:
        self._device, self._clock = device, clock
        self._seconds = 0.0
        self._since: float | None = None

    def _now(self) -> float:
        wait_for(self._device)
        return self._clock()

    def start(self) -> None:
        self._since = self._now()

    def read(self) -> float:
        return self._seconds + (0.0 if self._since is None else self._now() - self._since)

    @contextmanager
    def paused(self) -> Iterator[None]:
        running = self._since is not None
        self._seconds, self._since = self.read(), None
        try:
            yield
            if running:
                wait_for(self._device)  # not after an exception, when a collective may never finish
        finally:
            self._since = self._clock() if running else None


class TimesTraining(StokeCallback):
    """Counts this rank's samples and seconds of training, and has a subclass report those of all ranks."""

    # An attribute, so that a test can put in a clock of its own.
    _clock: Callable[[], float] = staticmethod(time.perf_counter)
    _is_training = False

    def __init__(
        self, every_n_steps: int | None, warmup_batches: int, batch_size_fn: Callable[[Any], Any] | None, prog_bar: bool
    ) -> None:
        if batch_size_fn is not None and not callable(batch_size_fn):
            raise ValueError(f"batch_size_fn={batch_size_fn!r} is not valid: pass a function that takes a batch.")
        self.every_n_steps = None if every_n_steps is None else integer("every_n_steps", every_n_steps, 1)
        self.warmup_batches = integer("warmup_batches", warmup_batches, 0)
        self.batch_size_fn = batch_size_fn
        self.prog_bar = flag("prog_bar", prog_bar)
        self._until_end = ExitStack()
        self._watch = _Stopwatch(torch.device("cpu"), self._clock)
        self._reset()

    def _reset(self) -> None:
        self._samples: float | Tensor = 0
        self._batches = 0
        self._unreported = False

    def _own_values(self) -> list[float]:
        """More of this rank's numbers, whose sums over the ranks go to `_metrics`."""
        return []

    def _metrics(self, samples: float, seconds: float, sums: list[float]) -> dict[str, float]:
        """What to log, given the totals since the warm-up."""
        raise NotImplementedError

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reset()
        self._watch = _Stopwatch(trainer.strategy.root_device, self._clock)
        self._until_end.enter_context(overriding(self, _is_training=True))
        Patch.SAVE.on(trainer, within(self._watch.paused), self._until_end)
        Patch.REMOVE_CHECKPOINT.on(trainer.strategy, within(self._watch.paused), self._until_end)
        if not self.warmup_batches:
            self._watch.start()

    def on_enter_validate(self, trainer: Trainer, pl_module: LightningModule, stack: ExitStack) -> None:
        if self._is_training:
            stack.enter_context(self._validating(trainer))

    @contextmanager
    def _validating(self, trainer: Trainer) -> Iterator[None]:
        with self._watch.paused():
            yield
            # A rank with less to validate would otherwise do its waiting in the next training batch.
            trainer.strategy.barrier("the end of a validation")

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._batches += 1
        if self._batches <= self.warmup_batches:
            if self._batches == self.warmup_batches:
                self._watch.start()
            return
        self._samples, self._unreported = self._samples + self._size(batch), True
        if is_due(trainer, period_of(trainer, self.every_n_steps)) and internals.ends_window(trainer):
            self._report(trainer, after_step=False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._until_end.close()
        if self._unreported:
            self._report(trainer, after_step=True)
        elif 0 < self._batches <= self.warmup_batches and trainer.is_global_zero:
            warnings.warn(
                f"{type(self).__name__} timed nothing: training ended within warmup_batches={self.warmup_batches}.",
                stacklevel=2,
            )

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._until_end.close()

    def _size(self, batch: Any) -> float | Tensor:
        if batch is None:
            return 0
        if self.batch_size_fn is not None:
            return self.batch_size_fn(batch)
        try:
            return extract_batch_size(batch)
        except MisconfigurationException:
            raise ValueError(
                f"{type(self).__name__} counts samples by the first tensor of a batch, and this "
                f"{type(batch).__name__} has none. Pass batch_size_fn, a function that takes a batch."
            ) from None

    def _report(self, trainer: Trainer, after_step: bool) -> None:
        self._unreported = False
        own = [self._watch.read(), float(self._samples) / ranks_per_batch(trainer), *self._own_values()]
        table = torch.zeros(trainer.world_size, len(own), dtype=torch.float64)
        table[trainer.global_rank] = torch.tensor(own, dtype=torch.float64)
        if trainer.world_size > 1:
            table = trainer.strategy.reduce(table.to(trainer.strategy.root_device), reduce_op="sum").cpu()
        # The job is as fast as its slowest rank.
        seconds, (_, samples, *sums) = float(table[:, 0].max()), table.sum(0).tolist()
        metrics = self._metrics(samples, seconds, sums) if seconds > 0 else {}
        if metrics:
            if self.prog_bar:
                trainer.progress_bar_metrics.update([next(iter(metrics.items()))])
            report(trainer, metrics, after_step=after_step)


@contextmanager
def untimed(trainer: Trainer) -> Iterator[None]:
    """Around a profiler's own work, which is no training."""
    with ExitStack() as stack:
        for callback in internals.callbacks_of(trainer):
            if isinstance(callback, TimesTraining):
                stack.enter_context(callback._watch.paused())
        yield


class RateProfiler(TimesTraining):
    """Logs the samples a second of all ranks together. Validation and checkpoints do not count as training time.

    Args:
        smoothing: The share of the old `rate` at each report. With 0 it is the rate since the last report.
        every_n_steps: By default the Trainer's `log_every_n_steps`. It also reports when training ends.
        warmup_batches: The first batches of a fit, which compile and allocate, count for nothing.
        batch_size_fn: Gives the samples in one rank's batch, as a number or a 0-d tensor. By default the length of
            its first tensor.
        prog_bar: Show the smoothed rate in the progress bar too.
    """

    worker_results = ("rate", "global_rate", "total_count", "elapsed_seconds")

    @checked
    def __init__(
        self,
        smoothing: float = 0.4,
        *,
        every_n_steps: int | None = None,
        warmup_batches: int = 2,
        batch_size_fn: Callable[[Any], Any] | None = None,
        prog_bar: bool = False,
    ) -> None:
        super().__init__(every_n_steps, warmup_batches, batch_size_fn, prog_bar)
        self.smoothing = number("smoothing", smoothing, "a number from 0 to below 1", lambda x: 0 <= x < 1)

    def _reset(self) -> None:
        super()._reset()
        # As of the latest report.
        self.rate: float | None = None
        self.global_rate: float | None = None
        self.total_count = self.elapsed_seconds = 0.0

    def _metrics(self, samples: float, seconds: float, sums: list[float]) -> dict[str, float]:
        if seconds <= self.elapsed_seconds:  # a coarse clock, so the next report takes these samples too
            return {}
        latest = (samples - self.total_count) / (seconds - self.elapsed_seconds)
        self.rate = latest if self.rate is None else self.smoothing * self.rate + (1 - self.smoothing) * latest
        self.global_rate, self.total_count, self.elapsed_seconds = samples / seconds, samples, seconds
        return {"rate/samples_per_sec": self.rate, "rate/avg_samples_per_sec": self.global_rate}

    @property
    def perf_metrics(self) -> dict[str, Any]:
        if self.rate is None:
            return {}
        return {"total_samples": self.total_count, "total_time": self.elapsed_seconds, "rate": self.rate}
