"""Keeping the training loops of all ranks at the same batch, with one rank agreement for each."""

import math
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from copy import copy
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.exceptions import SIGTERMException

from stoke_lightning.distributed.agreement import Agreement
from stoke_lightning.trainer.empty_batches import EmptyBatches
from stoke_lightning.trainer.stops import Stops
from stoke_lightning.utils.overrides import overriding, wrap


def skipped_batch_error(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what}, and the other ranks would wait for its gradients. Pass allow_skipped_batches=True to the strategy's "
        "class, so that all ranks drop such a batch, or return loss_weight=0 for it."
    )


class Lockstep:
    def __init__(
        self,
        trainer: Trainer,
        agreement: Agreement,
        stops: Stops,
        empty: EmptyBatches,
        allow_skips: bool,
        until: ExitStack,
    ) -> None:
        self._empty = empty
        self._trainer: Any = trainer
        self._agreement, self._stops, self._allow_skips = agreement, stops, allow_skips
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._progress = self._epoch.batch_progress
        # Whether forward, backward or the optimizer's step is running.
        self.in_step = False
        self._met = self._validation_due = self._cut_short = self._warned = False
        self._counters: dict[str, Any] = {}
        wrap(
            until,
            self._fit,
            _load_combined_loader_states=self._agree_on_length,
            on_run_start=partial(self._then_settle, "start"),
            on_advance_start=partial(self._then_settle, "epoch"),
            on_advance_end=self._end_epoch,
        )
        wrap(
            until,
            self._epoch,
            advance=self._batch,
            on_advance_end=partial(self._then_settle, "validation"),
            _should_check_val_fx=self._is_validation_due,
        )
        wrap(until, self._progress, increment_processed=self._after_step)
        wrap(until, self._epoch.manual_optimization, run=self._step)
        wrap(until, self._epoch.automatic_optimization, run=self._step)
        until.enter_context(overriding(self._epoch.automatic_optimization, _training_step=self._training_step))

    def _then_settle(self, place: str, original: Callable[..., None], *args: Any) -> None:
        original(*args)
        self._stops.settle(place)

    def _end_epoch(self, original: Callable[[], None]) -> None:
        original()
        self._stops.agree("the start of the next epoch")

    def _agree_on_length(self, original: Callable[[], None]) -> None:
        """Before Lightning derives the epoch's length, and with it schedules and the time of validation."""
        loader: Any = self._fit._combined_loader
        self._agreement.agree_on("the making of the training loaders")
        limits = self._agreement.gather(loader.limits)
        if any(its != limits[0] for its in limits):
            self._warn_uneven()
            loader.limits = [min(column) for column in zip(*limits, strict=True)]
        original()

    def _warn_uneven(self) -> None:
        if self._agreement.rank == 0 and not self._warned:
            warnings.warn("Ranks have different numbers of batches. An epoch ends with the shortest.", stacklevel=2)
        self._warned = True

    # The rank agreement of a batch comes just before its step, or where a rank learns that it has none.

    def _batch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        self._counters = {name: copy(getattr(self._progress, name)) for name in ("total", "current", "is_last_batch")}
        self._met = self._cut_short = False
        try:
            original(fetcher)
        except StopIteration:
            if not self._met:
                self._agree(exhausted=True)
            if not self._cut_short:
                raise
            self._close_epoch()
        self._stops.settle("batch")

    def _close_epoch(self) -> None:
        """A rank ran out before its stated length, so the batch before this one was the last and did not know it."""
        progress = self._progress
        window_is_open = self._epoch._should_accumulate() and self._trainer.lightning_module.automatic_optimization
        progress.is_last_batch = True
        if window_is_open:
            progress.increment_ready()
            progress.increment_started()
            self._empty.is_empty = True
            progress.increment_processed()
            progress.increment_completed()
            self._epoch.update_lr_schedulers("step", update_plateau_schedulers=False)
        self._epoch.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def _step(self, original: Callable[..., Any], *args: Any) -> Any:
        if not self._agree():
            return None
        self.in_step = True
        try:
            return original(*args)
        finally:
            self.in_step = False

    def _after_step(self, original: Callable[[], None]) -> None:
        if not self._met:  # the loader gave None, or `on_train_batch_start` returned -1
            self._agree(missing=self._empty.is_empty, ended=not self._empty.is_empty)
        original()

    def _agree(self, *, exhausted: bool = False, missing: bool = False, ended: bool = False) -> bool:
        """Whether the step is run."""
        self._met, progress, trainer = True, self._progress, self._trainer
        last, interval = progress.is_last_batch, trainer._val_check_time_interval
        due = interval is not None and time.monotonic() - trainer._last_val_time >= interval
        flags = exhausted, not exhausted, missing, not missing, ended, last, not last, due
        try:
            agreed = self._stops.agree("a training batch", *flags)
        except SIGTERMException:
            vars(progress).update(self._counters)
            raise
        any_exhausted, any_left, any_missing, any_present, any_ended, any_last, any_more, self._validation_due = agreed
        if ((any_exhausted and any_left) or (any_last and any_more)) and not any_ended:
            self._warn_uneven()
        if any_exhausted:
            vars(progress).update(self._counters)
            self._cut_short = any_left and progress.current.ready > 0
            if exhausted:
                return False
            raise StopIteration
        progress.is_last_batch, self._empty.is_empty = any_last, any_missing and not any_ended
        if any_ended and not ended:  # as Lightning does on the ranks that returned -1
            progress.increment_processed()
            for unit in ("step", "epoch"):
                self._epoch.update_lr_schedulers(unit, update_plateau_schedulers=False)
            raise StopIteration
        if any_missing and any_present and not any_ended and not self._allow_skips:
            raise skipped_batch_error("A rank's loader gave None for a batch")
        return not any_missing

    def _is_validation_due(self, original: Callable[[Any], bool], fetcher: Any) -> bool:
        if self._cut_short:  # as at the end of a stream of unknown length
            with overriding(self._trainer, val_check_batch=math.inf):
                return original(fetcher)
        if self._trainer._val_check_time_interval is None:
            return original(fetcher)
        with overriding(self._trainer, _val_check_time_interval=-math.inf if self._validation_due else math.inf):
            return original(fetcher)

    def _training_step(self, kwargs: dict[str, Any]) -> Any:
        """Lightning's own refuses None on several ranks. The strategy returns it only if all ranks do."""
        trainer = self._trainer
        output = call._call_strategy_hook(trainer, "training_step", *kwargs.values())
        trainer.strategy.post_training_step()
        result = self._epoch.automatic_optimization.output_result_cls
        return result.from_training_step_output(output, trainer.accumulate_grad_batches)
