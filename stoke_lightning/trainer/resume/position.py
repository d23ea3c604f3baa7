"""Following where a fit is, so that a resumed one goes on as if it had never stopped.

Lightning guesses the position from its counters, starts the loaders again, and counts an epoch that `max_steps` ended
early as done. Here a *snapshot* names the phase, and holds the counters, the random state, the loaders' cursors and
what the epoch has collected.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from stoke_lightning.checkpoint.random_state import collect_random_state
from stoke_lightning.trainer.loaders import Loaders, default_seed
from stoke_lightning.trainer.ranks.groups import ranks_per_batch
from stoke_lightning.trainer.ranks.logs import Logs
from stoke_lightning.trainer.resume.collected import Collected
from stoke_lightning.trainer.resume.feed import Feed
from stoke_lightning.trainer.resume.monitors import saving_state, stopping_state
from stoke_lightning.trainer.resume.restore import (
    EPOCH_ENDED,
    NEW_EPOCH,
    READY,
    TRAINED,
    VALIDATED,
    Resume,
    Snapshot,
    Waiting,
    as_in_epoch,
)


class Position:
    """One fit. The loops tell it what they do. It keeps its last snapshot after `close`."""

    def __init__(self, trainer: Trainer, loaders: Loaders, logs: Logs) -> None:
        self._loaders, self._collected = loaders, Collected(trainer)
        self._trainer, self._fit, self._epoch = trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop
        # Until the loops have reached the saved position.
        self.resume = Resume.of(trainer, self._collected)
        self._feed: Feed | None = None
        self._fit._combined_loader = None  # `estimated_stepping_batches` in `setup` has built loaders with no cursors
        self._phase = NEW_EPOCH
        # Where a resume must go back to, while the present moment is no place to go on from.
        self._held: Snapshot | None = None
        self._stopping = False
        # False for an epoch whose batches all ran before the resume.
        self.ran_a_batch = False
        # Of the data order. A resumed job takes the saved one, also for loaders that it makes later.
        self._seed = default_seed()
        # While loaders are built: their epoch, random state and seed, and what ends with the building.
        self._built: Mapping[str, Any] = {}
        self._until_built = ExitStack()
        self._logs, self._until_closed = logs, ExitStack()
        # Who has yet to be called in the hook that the saved job was in.
        self.waiting: Waiting | None = None

    def snapshot(self) -> Snapshot | None:
        """This rank's position, or None before the loaders exist."""
        if self.resume is not None:
            return self.resume.snapshot
        snapshot = self._held
        is_held = snapshot is not None and snapshot["step"] == self._trainer.global_step
        if self._feed is None:
            return snapshot if is_held else None
        saving = saving_state(self._trainer)
        if snapshot is not None and is_held:
            saving["waiting"] = []
        else:
            snapshot = self._take(self._phase)
            if self._phase == EPOCH_ENDED and saving["waiting"]:  # a resume goes through the epoch's end again
                snapshot |= {"phase": READY, "last_batch": True}
        loop: Any = {VALIDATED: self._epoch.val_loop, EPOCH_ENDED: self._epoch}.get(snapshot["phase"])
        collected = self._collected.to_save(snapshot["collected"], [*loop._results.values()] if loop else [])
        snapshot = snapshot | saving | {"collected": collected}
        # Schedulers and callbacks that monitor a metric may have their turn before it is logged again.
        connector = self._trainer._logger_connector
        # After a failure, bringing them up to date could wait for ranks that are gone.
        metrics = connector._callback_metrics if self._trainer.interrupted else connector.callback_metrics
        return snapshot | {"metrics": {name: value.cpu() for name, value in metrics.items() if torch.is_tensor(value)}}

    def _take(self, phase: str) -> Snapshot:
        trainer, batches, epoch = self._trainer, self._epoch.batch_progress, self._epochs.processed
        validation = self._epoch.val_loop
        built = validation._last_val_dl_reload_epoch
        last_batch = phase != NEW_EPOCH and batches.is_last_batch
        return {
            "phase": phase,
            "epoch": epoch - (phase == EPOCH_ENDED),
            "step": trainer.global_step,
            "batches": 0 if phase == NEW_EPOCH else batches.current.ready,
            "all_batches": batches.total.ready,
            "last_batch": last_batch,
            "logged_steps": self._epoch._batches_that_stepped,
            "ranks_per_batch": ranks_per_batch(trainer),
            "accumulate": trainer.accumulate_grad_batches,
            "random": collect_random_state(trainer.strategy.root_device),
            "feed": self.feed.state(None if last_batch else epoch),
            "collected": self._collected.take(),
            "stopping": stopping_state(trainer),
            "validation": {
                "built": built if built >= 0 else None,
                "steps": dict(validation._seen_batches_per_dataloader),
            },
        }

    def close(self) -> None:
        self._until_closed.close()
        if self._feed is not None:
            try:
                self._held = self.snapshot()
            finally:
                self._feed.close()
                self._feed = None

    @property
    def feed(self) -> Feed:
        assert self._feed is not None
        return self._feed

    @property
    def _epochs(self) -> Any:
        return self._fit.epoch_progress.current

    def _window_is_open(self) -> bool:
        return self._trainer.lightning_module.automatic_optimization and self._epoch._should_accumulate()

    # What the loops call, in the order of a run

    @contextmanager
    def building_loaders(self) -> Iterator[None]:
        built = None if self.resume is None else self.resume.before_building_loaders()
        random = collect_random_state(self._trainer.strategy.root_device)
        self._built = built or {"epoch": self._trainer.current_epoch, "random": random, "seed": self._seed}
        self._seed = self._built.get("seed", self._seed)
        as_before = nullcontext() if built is None else as_in_epoch(self._trainer, built["epoch"])
        with as_before, self._loaders.building(self._seed), self._until_built:
            yield

    def attach_cursors(self) -> None:
        """Within `building_loaders`, before Lightning opens its first iterator."""
        if self._feed is not None:
            self._feed.close()
        self._feed = Feed(self._trainer, self._built, waiting=self.resume is not None)
        self._until_built.enter_context(self._feed.opening(self._epochs.processed))

    def start_epoch(self) -> Resume | None:
        """Returns the resume, if that goes on within this epoch."""
        self._collected.find_modules()
        if self.resume is not None:
            self.waiting = self.resume.restore_collected(self._logs, self._until_closed)
        self.ran_a_batch = self.resume is None or not self.resume.within_epoch
        if self.ran_a_batch:
            if self.resume is not None:
                self.resume.before_new_epoch(self.feed)
            self.resume, self._held = None, self._take(NEW_EPOCH)  # a resume calls the hooks again
        return self.resume

    @contextmanager
    def opening_loaders(self) -> Iterator[None]:
        with self.feed.opening(self._epochs.processed):
            yield
        self._phase, self._held = READY, None

    def reopen_loaders(self) -> str:
        """In place of `opening_loaders`, for a resume within an epoch. Returns the saved phase."""
        assert self.resume is not None
        self.resume.reopen_loaders(self.feed)
        self._phase, self.resume = self.resume.snapshot["phase"], None
        return self._phase

    def before_batch(self) -> None:
        if self._held is None or not self._window_is_open():
            self._held = self._take(READY)  # gradients are not saved, so a resume starts the window again
            if self._trainer.accumulate_grad_batches > 1:
                self._held["collected"]["statistics"] = self._collected.running_statistics()
        self.waiting = None
        self.feed.before_fetch()
        self._phase = TRAINED

    def after_step(self) -> None:
        self.ran_a_batch = True
        if not self._window_is_open():
            self._held = None

    @contextmanager
    def after_batch(self, validation_is_due: bool) -> Iterator[None]:
        """A stop brings a validation that was not due, and a resume goes on from before that."""
        self._stopping = self._trainer.should_stop and not validation_is_due
        before = self._take(TRAINED) if self._held is None and (validation_is_due or self._stopping) else None
        self._held = self._held or before
        try:
            yield
        except SIGTERMException:  # which comes last, unless it has interrupted a validation
            if not self._trainer.validating:
                self._batch_is_done(before)
            raise
        self._batch_is_done(before)

    def _batch_is_done(self, before: Snapshot | None) -> None:
        self._phase = READY
        if before is not None:
            done = before | {"phase": READY, "logged_steps": self._epoch._batches_that_stepped}
            self._held = done if self._stopping else None

    def end_validation(self) -> None:
        if self._held is not None and self._held["phase"] == TRAINED and not self._stopping:
            self._phase, self._held = VALIDATED, None

    @contextmanager
    def ending_epoch(self) -> Iterator[None]:
        trainer, progress = self._trainer, self._epochs
        stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        unfinished = stopped and not self._epoch._num_ready_batches_reached()
        self._phase, self._held = EPOCH_ENDED, (self._held or self._take(READY)) if unfinished else None
        try:
            yield
        finally:
            if progress.completed == progress.processed and self._feed is not None:  # a hook may have ended the run
                self._phase, self._held = NEW_EPOCH, self._held or self._take(NEW_EPOCH)
