"""The loop over an epoch's training batches."""

import math
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from copy import copy
from functools import partial
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.loops.fetchers import _DataFetcher, _DataLoaderIterDataFetcher
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.exceptions import SIGTERMException
from typing_extensions import override

from stoke_lightning.trainer.loops.base import InRun
from stoke_lightning.trainer.patches import checked_subclass, setting, specialize
from stoke_lightning.trainer.ranks.lockstep import Next
from stoke_lightning.trainer.resume.restore import READY, VALIDATED, finish_hook
from stoke_lightning.utils.overrides import overriding


@checked_subclass
class HoldsSchedulers(_TrainingEpochLoop):
    """Step schedulers stand still after a skipped step. Our precisions need that under Lightning's strategies too."""

    step_was_skipped: Callable[[], bool]

    @override
    def _update_learning_rates(self, interval: str, update_plateau_schedulers: bool) -> None:
        # The answer may wait for the device, so it is asked only when a scheduler needs it.
        due = interval == "step" and any(config.interval == "step" for config in self.trainer.lr_scheduler_configs)
        if not (due and self.trainer.lightning_module.automatic_optimization and self.step_was_skipped()):
            super()._update_learning_rates(interval, update_plateau_schedulers)


def hold_schedulers(trainer: Trainer, skipped: Callable[[], bool], until: ExitStack) -> None:
    specialize(trainer.fit_loop.epoch_loop, HoldsSchedulers, until)
    until.enter_context(overriding(trainer.fit_loop.epoch_loop, step_was_skipped=skipped))


class _Batch(NamedTuple):
    data: Any
    number: int
    # For a `training_step` that takes `dataloader_iter`, and fetches its data itself.
    iterator: Any = None


@checked_subclass
class EpochLoop(InRun, HoldsSchedulers):
    """Its methods stand in the order in which an epoch calls them."""

    @override
    def on_run_start(self, data_fetcher: _DataFetcher) -> None:
        position = self._position
        if position.resume is None:
            with position.opening_loaders():
                super().on_run_start(data_fetcher)
        elif (phase := position.reopen_loaders()) != READY:  # the saved batch lacks its validation or its schedulers
            finish_hook(self.trainer, position.waiting)
            self._skip_next_val = phase == VALIDATED
            self.on_advance_end(data_fetcher)

    @override
    def advance(self, data_fetcher: _DataFetcher) -> None:
        """One training batch."""
        run, progress, loggers = self._run, self.batch_progress, self.trainer._logger_connector
        self._position.before_batch()
        if self._validation_comes_first(data_fetcher):
            return

        # Fetch the batch, and call the `on_train_batch_start` hooks.
        counters = {name: copy(getattr(progress, name)) for name in ("total", "current", "is_last_batch")}
        try:
            batch = self._fetch(data_fetcher)
            own = self._start_batch(batch)
        except StopIteration:
            own = Next.STOP

        # The ranks agree on what to do. It is the one exchange on the hosts that a batch needs.
        assert run.engine is not None
        try:
            agreed = run.lockstep.agree_on_batch(own, run.engine)
        except SIGTERMException:
            vars(progress).update(counters)
            raise
        if agreed is Next.STOP:
            vars(progress).update(counters)
            if not run.lockstep.ran_out_early:
                raise StopIteration
            self._finish_early_epoch()
            run.lockstep.settle_stop("batch")
            return

        # Forward, backward and, at the end of an accumulation window, the optimizer's step.
        output = self._train(batch) if agreed is Next.TRAIN else None
        if agreed is Next.SKIP:
            self._train_on_nothing()
        self._end_step()
        self._step_schedulers()
        if agreed is Next.END_EPOCH:
            raise StopIteration

        # The `on_train_batch_end` hooks, and the loggers. Checkpoints come last, to hold what the module does there.
        if batch.iterator is not None:
            batch = self._latest_batch(data_fetcher)
            progress.is_last_batch = data_fetcher.done
        arguments = "on_train_batch_end", output, batch.data, batch.number
        call._call_callback_hooks(self.trainer, *arguments, monitoring_callbacks=False)
        call._call_lightning_module_hook(self.trainer, *arguments)
        run.batches.count_once()
        call._call_callback_hooks(self.trainer, *arguments, monitoring_callbacks=True)
        run.logs.end_batch()
        loggers.on_batch_end()
        progress.increment_completed()
        loggers.update_train_step_metrics()
        run.lockstep.settle_stop("batch")

    def _validation_comes_first(self, fetcher: _DataFetcher) -> bool:
        """Lightning's own way to restart, for a checkpoint that has no position of ours."""
        if self.restarting and self._should_check_val_fx(fetcher):
            if self.val_loop.restarted_mid_evaluation or self.restarted_on_last:
                self._skip_next_val |= not self.val_loop.restarted_mid_evaluation
                return True
            self.val_loop.increment_progress_to_evaluation_end()
        self.val_loop.restarting = False
        return False

    def _fetch(self, fetcher: _DataFetcher) -> _Batch:
        fetched = self._run.batches.fetch(partial(next, fetcher), self._run.loaders.deals_training_data)
        self.batch_progress.is_last_batch = fetcher.done
        if isinstance(fetcher, _DataLoaderIterDataFetcher):
            return self._latest_batch(fetcher)
        return _Batch(self._to_device(fetched[0], 0), self.batch_idx + 1)

    def _latest_batch(self, fetcher: Any) -> _Batch:
        return _Batch(fetcher._batch, fetcher._batch_idx, fetcher.iterator_wrapper)

    def _start_batch(self, batch: _Batch) -> Next:
        """What this rank alone would do with it."""
        self.batch_progress.increment_ready()
        self._run.logs.start_batch()
        self.trainer._logger_connector.on_batch_start(batch.data)
        if batch.data is None and batch.iterator is None:
            self._warning_cache.warn("train_dataloader yielded None, so that batch adds no gradient.")
            return Next.SKIP
        response = self._call_hooks("on_train_batch_start", batch.data, batch.number)
        call._call_strategy_hook(self.trainer, "on_train_batch_start", batch.data, batch.number)
        if response == -1:
            self.batch_progress.is_last_batch = True
            return Next.END_EPOCH
        return Next.TRAIN

    def _train(self, batch: _Batch) -> Any:
        trainer: Any = self.trainer
        self.batch_progress.increment_started()
        self._run.batches.before_step()
        if batch.iterator is None:
            arguments = self._build_kwargs(OrderedDict(), batch.data, batch.number)
        else:
            arguments = OrderedDict(dataloader_iter=batch.iterator)
        with trainer.profiler.profile("run_training_batch"), self._run.lockstep.stepping():
            if trainer.lightning_module.automatic_optimization:
                return self.automatic_optimization.run(trainer.optimizers[0], batch.number, arguments)
            return self.manual_optimization.run(arguments)

    def _train_on_nothing(self) -> None:
        """As if `training_step` had returned None.

        Lightning leaves out all work for such a batch. At a window's start the last window's gradients would then be
        applied again, and at its end the step would be lost.
        """
        if self.trainer.lightning_module.automatic_optimization:
            self.automatic_optimization.run(self.trainer.optimizers[0], self.batch_idx, OrderedDict())

    def _end_step(self) -> None:
        self.batch_progress.increment_processed()
        self._run.logs.end_step()
        self._run.batches.count_once()
        self._position.after_step()

    def _step_schedulers(self) -> None:
        """Plateau schedulers wait for the validation."""
        self.update_lr_schedulers("step", update_plateau_schedulers=False)
        if self._num_ready_batches_reached():
            self.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def _finish_early_epoch(self) -> None:
        """A rank ran out before its stated length, so the batch before this one was the last and did not know it."""
        progress = self.batch_progress
        window_is_open = self._should_accumulate() and self.trainer.lightning_module.automatic_optimization
        progress.is_last_batch = True
        if window_is_open:
            progress.increment_ready()
            progress.increment_started()
            self._train_on_nothing()
            self._end_step()
            progress.increment_completed()
            self.update_lr_schedulers("step", update_plateau_schedulers=False)
        self.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    @override
    def on_advance_end(self, data_fetcher: _DataFetcher) -> None:
        """The validation, if one is due, and the plateau schedulers."""
        lockstep = self._run.lockstep
        with setting(self.trainer, should_stop=False):
            is_due_anyway = self._should_check_val_fx(data_fetcher)
        with self._position.after_batch(is_due_anyway):
            super().on_advance_end(data_fetcher)
            lockstep.settle_stop("validation")

    @override
    def _should_check_val_fx(self, data_fetcher: _DataFetcher) -> bool:
        lockstep = self._run.lockstep
        if lockstep.ran_out_early:  # as at the end of a stream of unknown length
            instead = {"val_check_batch": math.inf}
        elif lockstep.validation_is_due is not None:  # each rank's clock would give another answer
            instead = {"_val_check_time_interval": -math.inf if lockstep.validation_is_due else math.inf}
        else:
            return super()._should_check_val_fx(data_fetcher)
        with setting(self.trainer, **instead):
            return super()._should_check_val_fx(data_fetcher)
