"""Putting Lightning's loops at a saved snapshot, as if they had run up to it."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ProgressBar
from lightning.pytorch.loops.progress import _ProcessedTracker
from lightning.pytorch.trainer.states import RunningStage

from stoke_lightning.checkpoint.random_state import collect_random_state, restore_random_state
from stoke_lightning.checkpoint.section import section_to_read
from stoke_lightning.trainer.internals import callbacks_of
from stoke_lightning.trainer.patches import Patch, setting
from stoke_lightning.trainer.ranks.groups import data_place
from stoke_lightning.trainer.ranks.logs import Logs
from stoke_lightning.trainer.resume.collected import Collected
from stoke_lightning.trainer.resume.feed import Feed
from stoke_lightning.trainer.resume.monitors import EPOCH_END, MONITORS, VALIDATION_END, key_of, restore_monitors

# What was done last. An epoch goes from the first phase, through the next three for each batch, to the last.
NEW_EPOCH, READY, TRAINED, VALIDATED, EPOCH_ENDED = "new_epoch", "ready", "trained", "validated", "epoch_ended"

Snapshot = dict[str, Any]


def counters_of(checkpoint: Mapping[str, Any]) -> list[Any]:
    """Lightning's own. The snapshots hold only while no hook has edited these."""
    loop = (checkpoint.get("loops") or {}).get("fit_loop", {})
    return [loop.get(key) for key in ("epoch_progress", "epoch_loop.batch_progress")]


def as_in_epoch(trainer: Trainer, epoch: int) -> AbstractContextManager[None]:
    """For making a loader again, since its data may depend on `current_epoch`."""
    return setting(trainer.fit_loop.epoch_progress.current, processed=epoch, completed=epoch)


class Waiting(NamedTuple):
    """A hook in which a checkpoint was saved, and the keys of those whose turn came after that."""

    hook: str
    keys: list[str]


class Resume:
    @classmethod
    def of(cls, trainer: Trainer, collected: Collected) -> "Resume | None":
        checkpoint = trainer._checkpoint_connector._loaded_checkpoint
        saved = section_to_read(checkpoint).get("position")
        return (
            cls(trainer, saved["marks"], collected) if saved and saved["counters"] == counters_of(checkpoint) else None
        )

    def __init__(self, trainer: Trainer, snapshots: list[Snapshot], collected: Collected) -> None:
        self._trainer, self._fit, self._epoch = trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._device = trainer.strategy.root_device
        # The ranks that trained on one batch have the same position.
        leaders, (part, parts) = snapshots[:: snapshots[0].get("ranks_per_batch", 1)], data_place(trainer)
        same_ranks = len(leaders) == parts
        self.snapshot, self._first = dict(leaders[part if same_ranks else 0]), snapshots[0]
        if not same_ranks or "random" not in self.snapshot:  # no rank goes on with a saved rank's stream
            self.snapshot["random"] = collect_random_state(self._device)
        self._collected, self._stops = collected, False
        if "collected" in self.snapshot:  # older checkpoints of format 2 lack it
            self.snapshot["collected"] = collected.for_this_rank([its["collected"] for its in snapshots])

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
        self._stops = restore_monitors(self._trainer, snapshot)
        self._trainer.should_stop |= self._stops and not self.within_epoch
        if "validation" in snapshot and self._trainer.enable_validation:
            self._restore_validation(**snapshot["validation"])

    def _restore_validation(self, built: int | None, steps: Mapping[int, int]) -> None:
        loop = self._epoch.val_loop
        if built is not None and (loop._combined_loader is None or loop._last_val_dl_reload_epoch != built):
            loop._combined_loader = None
            with as_in_epoch(self._trainer, built), setting(self._trainer.state, stage=RunningStage.VALIDATING):
                loop.setup_data()
        loop._seen_batches_per_dataloader.update(steps)

    def restore_collected(self, logs: Logs, until: ExitStack) -> Waiting | None:
        snapshot = self.snapshot
        self._trainer.should_stop |= self._stops
        if "collected" in snapshot:
            self._collected.restore(snapshot["collected"], logs, snapshot["batches"] > 0, until)
        return Waiting(snapshot["hook"], snapshot["waiting"]) if snapshot.get("waiting") else None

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

    def before_new_epoch(self, feed: Feed) -> None:
        state, epoch = self._feed_state(feed), self.snapshot["epoch"]
        if epoch == 0:  # the only one whose iterator Lightning opens before the hooks
            feed.resume(state, epoch, 0)
        else:
            feed.resume_after_epoch(state)
        restore_random_state(self.snapshot["random"], self._device)

    def reenter_epoch(self) -> None:
        """Of the `on_train_epoch_start` hooks, only those run again that set up this process."""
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
    """A hook often reads what the module has kept of its batches, and they may all have run before the resume."""
    try:
        yield
    except Exception as error:
        if not active or isinstance(error, OSError):
            raise
        warnings.warn(
            f"{what} is left out for epoch {trainer.current_epoch}, since its batches ran before the resume: it raised "
            f"{error!r}.",
            stacklevel=2,
        )


def finish_hook(trainer: Trainer, waiting: Waiting | None) -> None:
    """The end of a batch or a validation. Other callbacks than monitors would need the rest of it, which is gone."""
    if waiting is None or waiting.hook == EPOCH_END:
        return
    module, validates = trainer.lightning_module, waiting.hook == VALIDATION_END
    arguments = () if validates else (None, None, trainer.fit_loop.batch_idx)
    with setting(trainer.state, stage=RunningStage.VALIDATING if validates else RunningStage.TRAINING):
        for callback in callbacks_of(trainer):
            if isinstance(callback, MONITORS) and key_of(callback) in waiting.keys:
                with forgiving(trainer, f"{type(callback).__name__}.{waiting.hook}"):
                    getattr(callback, waiting.hook)(trainer, module, *arguments)
        if validates and key_of(module) in waiting.keys:
            with forgiving(trainer, f"{type(module).__name__}.{waiting.hook}"):
                module.on_validation_end()


def forgive_epoch_end(trainer: Trainer, waiting: Waiting | None, until: ExitStack) -> None:
    """Each `on_train_epoch_end` hook on its own, so that the others still run. Those that had their turn do not."""

    def call(owner: object, hook: Callable[..., None], *args: Any) -> None:
        if waiting is None or waiting.hook != EPOCH_END or key_of(owner) in waiting.keys:
            with forgiving(trainer, f"{type(owner).__name__}.{EPOCH_END}"):
                hook(*args)

    Patch.MODULE_EPOCH_END.on(trainer.lightning_module, partial(call, trainer.lightning_module), until)
    for callback in callbacks_of(trainer):
        Patch.CALLBACK_EPOCH_END.on(callback, partial(call, callback), until)
