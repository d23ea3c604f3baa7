"""Putting Lightning's loops at a saved snapshot, as if they had run up to it."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ProgressBar
from lightning.pytorch.loops.progress import _ProcessedTracker

from stoke_lightning.checkpoint.random_state import collect_random_state, restore_random_state
from stoke_lightning.checkpoint.section import section_to_read
from stoke_lightning.trainer.internals import callbacks_of
from stoke_lightning.trainer.patches import Patch
from stoke_lightning.trainer.resume.feed import Feed

# What was done last. An epoch goes from the first phase, through the next three for each batch, to the last.
NEW_EPOCH, READY, TRAINED, VALIDATED, EPOCH_ENDED = "new_epoch", "ready", "trained", "validated", "epoch_ended"

Snapshot = dict[str, Any]


def counters_of(checkpoint: Mapping[str, Any]) -> list[Any]:
    """Lightning's own. The snapshots hold only while no hook has edited these."""
    loop = (checkpoint.get("loops") or {}).get("fit_loop", {})
    return [loop.get(key) for key in ("epoch_progress", "epoch_loop.batch_progress")]


class Resume:
    @classmethod
    def of(cls, trainer: Trainer) -> "Resume | None":
        checkpoint = trainer._checkpoint_connector._loaded_checkpoint
        saved = section_to_read(checkpoint).get("position")
        return cls(trainer, saved["marks"]) if saved and saved["counters"] == counters_of(checkpoint) else None

    def __init__(self, trainer: Trainer, snapshots: list[Snapshot]) -> None:
        self._trainer, self._fit, self._epoch = trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._device = trainer.strategy.root_device
        same_ranks = len(snapshots) == trainer.world_size
        self.snapshot, self._first = dict(snapshots[trainer.global_rank if same_ranks else 0]), snapshots[0]
        if not same_ranks or "random" not in self.snapshot:  # no rank goes on with a saved rank's stream
            self.snapshot["random"] = collect_random_state(self._device)

    @property
    def within_epoch(self) -> bool:
        return self.snapshot["phase"] not in (NEW_EPOCH, EPOCH_ENDED)

    def before_building_loaders(self) -> Mapping[str, Any] | None:
        """`train_dataloader` may draw a random split."""
        built = (self.snapshot["feed"] or {}).get("built")
        if built is not None:
            restore_random_state(built["random"], self._device)
        return built

    def set_counters(self) -> None:
        snapshot, fit = self.snapshot, self._fit
        for loop in (fit, self._epoch, self._epoch.val_loop):
            loop.on_iteration_done()  # which switches Lightning's own restart off
        self._set_epoch(snapshot["epoch"], begun=snapshot["phase"] != NEW_EPOCH)
        self._set_batches(snapshot["batches"])
        self._epoch._batches_that_stepped = snapshot["logged_steps"]
        self._trainer._logger_connector._callback_metrics.update(snapshot["metrics"])
        if snapshot["phase"] == EPOCH_ENDED:
            self._epoch.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            snapshot.update(phase=NEW_EPOCH, epoch=snapshot["epoch"] + 1, batches=0, last_batch=False)
            self._set_epoch(snapshot["epoch"], begun=False)

    def _set_epoch(self, done: int, begun: bool) -> None:
        counts = {"ready": done + begun, "started": done + begun, "processed": done, "completed": done}
        progress = self._fit.epoch_progress
        progress.current, progress.total = _ProcessedTracker(**counts), _ProcessedTracker(**counts)

    def _set_batches(self, done: int) -> None:
        progress = self._epoch.batch_progress
        progress.reset()
        progress.current.increment_by(done)
        progress.total.increment_by(self.snapshot["all_batches"])
        progress.is_last_batch = self.snapshot["last_batch"]

    def _feed_state(self, feed: Feed) -> Mapping[str, Any] | None:
        ratio = self._trainer.accumulate_grad_batches / self.snapshot["accumulate"]
        return feed.own_state(self.snapshot["feed"], self._first["feed"], ratio)

    def _keep_reload_schedule(self) -> None:
        if self.snapshot["feed"] is not None:
            self._fit._last_train_dl_reload_epoch = self.snapshot["feed"]["built"]["epoch"]

    def before_new_epoch(self, feed: Feed) -> None:
        self._keep_reload_schedule()
        state, epoch = self._feed_state(feed), self.snapshot["epoch"]
        if epoch == 0:  # the only one whose iterator Lightning opens before the hooks
            feed.resume(state, epoch, 0)
        else:
            feed.resume_after_epoch(state)
        restore_random_state(self.snapshot["random"], self._device)

    def reenter_epoch(self) -> None:
        """Of the `on_train_epoch_start` hooks, only those run again that set up this process."""
        self._keep_reload_schedule()
        for callback in callbacks_of(self._trainer):
            if isinstance(callback, (ProgressBar, GradientAccumulationScheduler)):
                callback.on_train_epoch_start(self._trainer, self._trainer.lightning_module)

    def reopen_loaders(self, feed: Feed) -> None:
        snapshot, fetcher = self.snapshot, self._fit._data_fetcher
        assert fetcher is not None
        if snapshot["last_batch"]:
            feed.resume_after_epoch(self._feed_state(feed))
            self._set_batches(snapshot["batches"])
        else:
            self._set_batches(feed.resume(self._feed_state(feed), snapshot["epoch"], snapshot["batches"]))
            self._epoch.batch_progress.is_last_batch = fetcher.length is not None and fetcher.done  # it may be shorter
        fetcher._start_profiler, fetcher._stop_profiler = self._epoch._on_before_fetch, self._epoch._on_after_fetch
        restore_random_state(snapshot["random"], self._device)


@contextmanager
def forgiving(trainer: Trainer, what: str, active: bool = True) -> Iterator[None]:
    """The end of an epoch often reads what its batches have collected, and they may all have run before the resume."""
    try:
        yield
    except Exception as error:
        if not active or isinstance(error, OSError):
            raise
        warnings.warn(
            f"{what} is left out for epoch {trainer.current_epoch}, whose batches all ran before the resume: it raised "
            f"{error!r}.",
            stacklevel=2,
        )


def forgive_epoch_end(trainer: Trainer, until: ExitStack) -> None:
    """Each `on_train_epoch_end` hook on its own, so that the others still run."""

    def call(owner: object, hook: Callable[..., None], *args: Any) -> None:
        with forgiving(trainer, f"{type(owner).__name__}.on_train_epoch_end"):
            hook(*args)

    Patch.MODULE_EPOCH_END.on(trainer.lightning_module, partial(call, trainer.lightning_module), until)
    for callback in callbacks_of(trainer):
        Patch.CALLBACK_EPOCH_END.on(callback, partial(call, callback), until)
