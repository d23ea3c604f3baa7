"""Following where a fit is, so that a resumed one goes on as if it had never stopped.

Lightning guesses the place from its counters, starts the loaders again, and counts an epoch that `max_steps` cut short
as done. Here the place is saved by name, in a *mark*.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from stoke_lightning.checkpoint.random_state import collect_random_state
from stoke_lightning.trainer.feed import Feed
from stoke_lightning.trainer.loaders import Loaders, default_seed
from stoke_lightning.trainer.resuming import (
    EPOCH_ENDED,
    NEW_EPOCH,
    READY,
    TRAINED,
    VALIDATED,
    Mark,
    Resume,
    forgive_epoch_end,
)
from stoke_lightning.utils.overrides import overriding, wrap


class Position:
    """One fit. It wraps methods of the loops until `until` is closed, and keeps its last mark after that."""

    def __init__(self, trainer: Trainer, loaders: Loaders, until: ExitStack) -> None:
        self._loaders = loaders
        self._trainer, self._fit, self._epoch = trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._resume = Resume.of(trainer)
        self._feed: Feed | None = None
        self._fit._combined_loader = None  # `estimated_stepping_batches` in `setup` has built loaders with no cursors
        self._phase = NEW_EPOCH
        # Where a resume must go back to, while the present moment is no place to go on from.
        self._held: Mark | None = None
        self._stopping = self._ran_a_batch = False
        # Of the data order. A resumed job takes the saved one, also for loaders that it makes later.
        self._seed = default_seed()
        fit, epoch = self._fit, self._epoch
        wrap(until, fit, run=self._run, setup_data=self._build_loaders)
        wrap(until, fit, on_advance_start=self._start_epoch, on_advance_end=self._end_epoch)
        wrap(until, epoch, on_run_start=self._open_loaders, advance=self._batch, on_advance_end=self._after_batch)
        wrap(until, epoch.batch_progress, increment_processed=self._before_batch_end_hooks)
        wrap(until, epoch.val_loop, _on_evaluation_end=self._end_validation)
        until.callback(self._close)

    def mark(self) -> Mark | None:
        """This rank's place, or None before the loaders exist."""
        if self._resume is not None:
            return self._resume.mark
        mark = self._held
        if mark is None or mark["step"] != self._trainer.global_step:
            if self._feed is None:
                return None
            mark = self._take(self._phase)
        if self._feed is None:
            return mark
        # Schedulers and callbacks that monitor a metric may have their turn before it is logged again.
        connector = self._trainer._logger_connector
        # After a failure, bringing them up to date could wait for ranks that are gone.
        metrics = connector._callback_metrics if self._trainer.interrupted else connector.callback_metrics
        return mark | {"metrics": {name: value.cpu() for name, value in metrics.items() if torch.is_tensor(value)}}

    def _take(self, phase: str) -> Mark:
        assert self._feed is not None
        trainer, batches, epoch = self._trainer, self._epoch.batch_progress, self._epochs.processed
        last_batch = phase != NEW_EPOCH and batches.is_last_batch
        return {
            "phase": phase,
            "epoch": epoch - (phase == EPOCH_ENDED),
            "step": trainer.global_step,
            "batches": 0 if phase == NEW_EPOCH else batches.current.ready,
            "all_batches": batches.total.ready,
            "last_batch": last_batch,
            "logged_steps": self._epoch._batches_that_stepped,
            "accumulate": trainer.accumulate_grad_batches,
            "random": collect_random_state(trainer.strategy.root_device),
            "feed": self._feed.state(None if last_batch else epoch),
        }

    def _close(self) -> None:
        if self._feed is not None:
            try:
                self._held = self.mark()
            finally:
                self._feed.close()
                self._feed = None

    @property
    def _epochs(self) -> Any:
        return self._fit.epoch_progress.current

    def _window_is_open(self) -> bool:
        return self._trainer.lightning_module.automatic_optimization and self._epoch._should_accumulate()

    # The wrappers, in the order of a run

    def _run(self, original: Callable[[], None]) -> None:
        if self._resume is not None:
            self._resume.set_counters()
        original()

    def _build_loaders(self, original: Callable[[], None]) -> None:
        fit, trainer, resume = self._fit, self._trainer, self._resume
        if fit._combined_loader is not None and not fit._should_reload_train_dl:
            return
        built = None if resume is None else resume.before_building_loaders()
        random = collect_random_state(trainer.strategy.root_device)
        built = built or {"epoch": trainer.current_epoch, "random": random, "seed": self._seed}
        self._seed = built.get("seed", self._seed)
        load_lightnings_states = fit._load_combined_loader_states

        def before_the_iterator() -> None:
            if resume is not None:
                fit._combined_loader_states_to_load = []
            load_lightnings_states()
            if self._feed is not None:
                self._feed.close()
            self._feed = Feed(trainer, built, waiting=resume is not None)
            stack.enter_context(self._feed.opening(self._epochs.processed))

        with ExitStack() as stack, overriding(fit, _load_combined_loader_states=before_the_iterator):
            stack.enter_context(self._loaders.building(self._seed))
            original()

    def _start_epoch(self, original: Callable[[], None]) -> None:
        assert self._feed is not None
        self._ran_a_batch = self._resume is None or not self._resume.within_epoch
        if self._resume is not None and self._resume.within_epoch:
            self._resume.reenter_epoch(original)
            return
        if self._resume is not None:
            self._resume.before_new_epoch(self._feed)
        self._resume, self._held = None, self._take(NEW_EPOCH)  # a resume calls the hooks again
        original()

    def _open_loaders(self, original: Callable[[Any], None], fetcher: Any) -> None:
        assert self._feed is not None
        resume = self._resume
        if resume is None:
            with self._feed.opening(self._epochs.processed):
                original(fetcher)
            self._phase, self._held = READY, None
            return
        resume.reopen_loaders(self._feed)
        self._resume, self._phase = None, resume.mark["phase"]
        resume.finish_batch()

    def _batch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        assert self._feed is not None
        if self._held is None or not self._window_is_open():
            self._held = self._take(READY)  # gradients are not saved, so a resume starts the window again
        self._feed.before_fetch()
        self._phase = TRAINED
        original(fetcher)

    def _before_batch_end_hooks(self, original: Callable[[], None]) -> None:
        original()
        self._ran_a_batch = True
        if not self._window_is_open():
            self._held = None

    def _after_batch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        # A stop brings a validation that the run would not have had, and a resume goes on from before it.
        with overriding(self._trainer, should_stop=False):
            due = self._epoch._should_check_val_fx(fetcher)
        self._stopping = self._trainer.should_stop and not due
        before = self._take(TRAINED) if self._held is None and (due or self._stopping) else None
        self._held = self._held or before
        try:
            original(fetcher)
        except SIGTERMException:  # which is its last line, unless it cut a validation short
            if not self._trainer.validating:
                self._batch_is_done(before)
            raise
        self._batch_is_done(before)

    def _batch_is_done(self, before: Mark | None) -> None:
        self._phase = READY
        if before is not None:
            done = before | {"phase": READY, "logged_steps": self._epoch._batches_that_stepped}
            self._held = done if self._stopping else None

    def _end_validation(self, original: Callable[[], None]) -> None:
        if self._held is not None and self._held["phase"] == TRAINED and not self._stopping:
            self._phase, self._held = VALIDATED, None
        original()

    def _end_epoch(self, original: Callable[[], None]) -> None:
        trainer, progress = self._trainer, self._epochs
        stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        unfinished = stopped and not self._epoch._num_ready_batches_reached()
        self._phase, self._held = EPOCH_ENDED, (self._held or self._take(READY)) if unfinished else None
        with ExitStack() as stack:
            if not self._ran_a_batch:
                forgive_epoch_end(trainer, stack)
            try:
                original()
            finally:
                if progress.completed == progress.processed:
                    self._phase, self._held = NEW_EPOCH, self._held or self._take(NEW_EPOCH)
