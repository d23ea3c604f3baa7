"""Putting Lightning's loops at a saved mark, as if they had run up to it."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ProgressBar
from lightning.pytorch.loops.fit_loop import RestartStage
from lightning.pytorch.loops.progress import _ProcessedTracker

from stoke_lightning.checkpoint.random_state import collect_random_state, restore_random_state
from stoke_lightning.checkpoint.section import section_to_read
from stoke_lightning.trainer.feed import Feed
from stoke_lightning.trainer.internals import callbacks_of
from stoke_lightning.utils.overrides import overriding

# What was done last. An epoch goes from the first phase, through the next three for each batch, to the last.
NEW_EPOCH, READY, TRAINED, VALIDATED, EPOCH_ENDED = "new_epoch", "ready", "trained", "validated", "epoch_ended"

Mark = dict[str, Any]


def counters_of(checkpoint: Mapping[str, Any]) -> list[Any]:
    """Lightning's own. The marks hold only while no hook has edited these."""
    loop = (checkpoint.get("loops") or {}).get("fit_loop", {})
    return [loop.get(key) for key in ("epoch_progress", "epoch_loop.batch_progress")]


class Resume:
    @classmethod
    def of(cls, trainer: Trainer) -> "Resume | None":
        checkpoint = trainer._checkpoint_connector._loaded_checkpoint
        saved = section_to_read(checkpoint).get("position")
        return cls(trainer, saved["marks"]) if saved and saved["counters"] == counters_of(checkpoint) else None

    def __init__(self, trainer: Trainer, marks: list[Mark]) -> None:
        self._trainer, self._fit, self._epoch = trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._device = trainer.strategy.root_device
        same_ranks = len(marks) == trainer.world_size
        self.mark, self._first = dict(marks[trainer.global_rank if same_ranks else 0]), marks[0]
        if not same_ranks or "random" not in self.mark:  # no rank goes on with a saved rank's stream
            self.mark["random"] = collect_random_state(self._device)

    @property
    def within_epoch(self) -> bool:
        return self.mark["phase"] not in (NEW_EPOCH, EPOCH_ENDED)

    def before_building_loaders(self) -> Mapping[str, Any] | None:
        """`train_dataloader` may draw a random split."""
        built = (self.mark["feed"] or {}).get("built")
        if built is not None:
            restore_random_state(built["random"], self._device)
        return built

    def set_counters(self) -> None:
        mark, fit = self.mark, self._fit
        for loop in (fit, self._epoch, self._epoch.val_loop):
            loop.on_iteration_done()  # which switches Lightning's own restart off
        self._set_epoch(mark["epoch"], begun=mark["phase"] != NEW_EPOCH)
        self._set_batches(mark["batches"])
        self._epoch._batches_that_stepped = mark["logged_steps"]
        self._trainer._logger_connector._callback_metrics.update(mark["metrics"])
        if mark["phase"] == EPOCH_ENDED:
            self._epoch.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            mark.update(phase=NEW_EPOCH, epoch=mark["epoch"] + 1, batches=0, last_batch=False)
            self._set_epoch(mark["epoch"], begun=False)

    def _set_epoch(self, done: int, begun: bool) -> None:
        counts = {"ready": done + begun, "started": done + begun, "processed": done, "completed": done}
        progress = self._fit.epoch_progress
        progress.current, progress.total = _ProcessedTracker(**counts), _ProcessedTracker(**counts)

    def _set_batches(self, done: int) -> None:
        progress = self._epoch.batch_progress
        progress.reset()
        progress.current.increment_by(done)
        progress.total.increment_by(self.mark["all_batches"])
        progress.is_last_batch = self.mark["last_batch"]

    def _feed_state(self, feed: Feed) -> Mapping[str, Any] | None:
        ratio = self._trainer.accumulate_grad_batches / self.mark["accumulate"]
        return feed.own_state(self.mark["feed"], self._first["feed"], ratio)

    def _keep_reload_schedule(self) -> None:
        if self.mark["feed"] is not None:
            self._fit._last_train_dl_reload_epoch = self.mark["feed"]["built"]["epoch"]

    def before_new_epoch(self, feed: Feed) -> None:
        self._keep_reload_schedule()
        state, epoch = self._feed_state(feed), self.mark["epoch"]
        if epoch == 0:  # the only one whose iterator Lightning opens before the hooks
            feed.resume(state, epoch, 0)
        else:
            feed.resume_after_epoch(state)
        restore_random_state(self.mark["random"], self._device)

    def reenter_epoch(self, start_epoch: Callable[[], None]) -> None:
        """The users' `on_train_epoch_start` hooks have had their turn in the saved run."""
        with overriding(self._fit, _restart_stage=RestartStage.RESTARTED_MID_EPOCH):
            start_epoch()
        self._keep_reload_schedule()
        for callback in callbacks_of(self._trainer):
            if isinstance(callback, (ProgressBar, GradientAccumulationScheduler)):
                callback.on_train_epoch_start(self._trainer, self._trainer.lightning_module)

    def reopen_loaders(self, feed: Feed) -> None:
        mark, fetcher = self.mark, self._fit._data_fetcher
        assert fetcher is not None
        if mark["last_batch"]:
            feed.resume_after_epoch(self._feed_state(feed))
            self._set_batches(mark["batches"])
        else:
            self._set_batches(feed.resume(self._feed_state(feed), mark["epoch"], mark["batches"]))
            self._epoch.batch_progress.is_last_batch = fetcher.length is not None and fetcher.done  # it may be shorter
        fetcher._start_profiler, fetcher._stop_profiler = self._epoch._on_before_fetch, self._epoch._on_after_fetch
        restore_random_state(mark["random"], self._device)

    def finish_batch(self) -> None:
        """What follows a batch: the validation that is due, and schedulers that wait for it."""
        if self.mark["phase"] != READY:
            assert self._fit._data_fetcher is not None
            self._epoch._skip_next_val = self.mark["phase"] == VALIDATED
            self._epoch.on_advance_end(self._fit._data_fetcher)


def forgive_epoch_end(trainer: Trainer, until: ExitStack) -> None:
    """For an epoch whose batches all ran before the resume. Its end often reads what they would have collected."""

    def forgiving(name: str, hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        try:
            hook(*args, **kwargs)
        except OSError:
            raise
        except Exception as error:
            warnings.warn(
                f"{name} is left out for epoch {trainer.current_epoch}, whose batches all ran before the resume: it "
                f"raised {error!r}.",
                stacklevel=2,
            )

    hooks = [(owner, "on_train_epoch_end") for owner in (trainer.lightning_module, *callbacks_of(trainer))]
    for owner, name in [*hooks, (trainer.fit_loop.epoch_loop, "update_lr_schedulers")]:
        wrapped = partial(forgiving, f"{type(owner).__name__}.{name}", getattr(owner, name))
        until.enter_context(overriding(owner, **{name: wrapped}))
