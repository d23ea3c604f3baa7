"""The loop over epochs."""

from contextlib import ExitStack

from lightning.pytorch.loops.fit_loop import RestartStage
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.exceptions import SIGTERMException
from typing_extensions import override

from stoke_lightning.trainer.hooks import HookedFitLoop
from stoke_lightning.trainer.internals import callbacks_of
from stoke_lightning.trainer.loops.base import InRun
from stoke_lightning.trainer.patches import checked_subclass, setting
from stoke_lightning.trainer.resume.monitors import MONITORS
from stoke_lightning.trainer.resume.restore import forgive_epoch_end, forgiving


@checked_subclass
class FitLoop(InRun, HookedFitLoop):
    """Its methods stand in the order in which a fit calls them."""

    @override
    def run(self) -> None:
        if (resume := self._position.resume) is not None:
            resume.set_counters()
        super().run()

    @override
    def setup_data(self) -> None:
        if not self._run.follows_position:  # `estimated_stepping_batches` in a `setup` hook
            super().setup_data()
        elif self._combined_loader is None or self._should_reload_train_dl:
            with self._position.building_loaders():
                super().setup_data()

    @override
    def _load_combined_loader_states(self) -> None:
        """Within `setup_data`: the loaders are made, and Lightning has yet to take their length or an iterator."""
        run = self._run
        run.lockstep.agree_on_length(self._combined_loader)
        if run.follows_position and self._position.resume is not None:
            self._combined_loader_states_to_load = []  # our cursors have them
        super()._load_combined_loader_states()
        if run.follows_position:
            self._position.attach_cursors()

    @override
    def on_run_start(self) -> None:
        super().on_run_start()
        self._run.lockstep.settle_stop("start")

    @override
    def on_advance_start(self) -> None:
        if (resume := self._position.start_epoch()) is None:
            super().on_advance_start()
        else:  # the users' `on_train_epoch_start` hooks have run in the saved job
            with setting(self, _restart_stage=RestartStage.RESTARTED_MID_EPOCH):
                super().on_advance_start()
            resume.reenter_epoch()
        self._run.lockstep.settle_stop("epoch")

    @override
    def on_advance_end(self) -> None:
        trainer, run, epoch, position = self.trainer, self._run, self.epoch_loop, self._position
        loggers, is_replayed = trainer._logger_connector, not position.ran_a_batch
        with position.ending_epoch(), ExitStack() as stack:
            if is_replayed:
                forgive_epoch_end(trainer, position.waiting, stack)
            run.logs.end_loader()
            loggers.epoch_end_reached()
            self.epoch_progress.increment_processed()

            # Callbacks that monitor a value come last, and see what every rank has logged.
            call._call_callback_hooks(trainer, "on_train_epoch_end", monitoring_callbacks=False)
            call._call_lightning_module_hook(trainer, "on_train_epoch_end")
            if any(isinstance(callback, MONITORS) for callback in callbacks_of(trainer)):
                run.logs.reduce_epoch()
            call._call_callback_hooks(trainer, "on_train_epoch_end", monitoring_callbacks=True)
            run.logs.end_loader()
            loggers.on_epoch_end()

            if epoch._num_ready_batches_reached() and not self.restarting:
                with forgiving(trainer, "The step of the plateau schedulers", active=is_replayed):
                    epoch.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            with setting(epoch, _batches_that_stepped=epoch._batches_that_stepped - 1):  # logged at the last step
                loggers.update_train_epoch_metrics()
            self.epoch_progress.increment_completed()

            if trainer.received_sigterm:
                raise SIGTERMException
            run.lockstep.agree("the start of the next epoch")

    @override
    def on_run_end(self) -> None:
        self._run.before_last_hooks()
        super().on_run_end()
