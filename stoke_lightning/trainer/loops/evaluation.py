"""Validation, test and prediction. Ranks may have different numbers of batches, and agree at each loader's end."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch.loops import _PredictionLoop
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.data_connector import _parse_num_batches
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.exceptions import SIGTERMException
from typing_extensions import override

from stoke_lightning.trainer.hooks import HookedEvaluationLoop
from stoke_lightning.trainer.loops.base import InRun
from stoke_lightning.trainer.patches import checked_subclass, setting
from stoke_lightning.trainer.ranks.gather import UnevenGather
from stoke_lightning.trainer.ranks.lockstep import PADDING_ADVICE, RankLockstep
from stoke_lightning.utils.overrides import overriding

# An agreement for each batch would make every rank wait for the slowest.
_BATCHES_BETWEEN_CHECKS = 8


@checked_subclass
class EvaluationLoop(InRun, HookedEvaluationLoop):
    @override
    def _on_evaluation_end(self, *args: Any, **kwargs: Any) -> None:
        if self._run.follows_position:  # `ModelCheckpoint` saves in these hooks
            self._position.end_validation()
        super()._on_evaluation_end(*args, **kwargs)


class _Uneven(InRun):
    """What evaluation and prediction share on several ranks."""

    _combined_loader: Any
    num_dataloaders: Any
    _stage: RunningStage
    # The attribute in which Lightning keeps the loaders' numbers of batches.
    _lengths: str
    # How many loaders all ranks have finished.
    _finished = 0

    @property
    def _lockstep(self) -> RankLockstep:
        assert isinstance(self._run.lockstep, RankLockstep)
        return self._run.lockstep

    @property
    def _gather(self) -> UnevenGather:
        assert self._run.uneven_gather is not None
        return self._run.uneven_gather

    @property
    def _loaders_in_turn(self) -> int:
        return self.num_dataloaders if self._combined_loader._mode == "sequential" else 1

    def run(self) -> Any:
        self._lockstep.agreement.agree_on("the start of an evaluation")
        self._finished = 0
        return super().run()  # type: ignore[misc]

    def setup_data(self) -> None:
        """All ranks take the lengths of the longest, so that one without batches does not skip the loop."""
        trainer, limit_name = self.trainer, f"limit_{self._stage.dataloader_prefix}_batches"
        limit, before = getattr(trainer, limit_name), getattr(self, self._lengths)
        with (
            setting(trainer.lightning_module, allow_zero_length_dataloader_with_multiple_devices=True),
            setting(trainer, **{limit_name: limit and 1.0}),
        ):
            super().setup_data()  # type: ignore[misc]
        if (lengths := getattr(self, self._lengths)) is not before:
            self._lockstep.agreement.agree_on("the making of the evaluation loaders")
            longest = map(max, zip(*self._lockstep.agreement.gather(lengths), strict=True))
            setattr(self, self._lengths, [_parse_num_batches(self._stage, length, limit) for length in longest])

    @contextmanager
    def _running_batch(self, index: int, loader: int) -> Iterator[None]:
        self._finish_loaders(up_to=loader)
        if index and index % _BATCHES_BETWEEN_CHECKS == 0:
            self._lockstep.check_signals()
        self._gather.batches += 1
        with overriding(self._gather, in_batch=True):
            yield

    def _finish_loaders(self, up_to: int) -> None:
        while self._finished < up_to:
            self._lockstep.agree("the end of an evaluation loader", advice=PADDING_ADVICE)
            self._gather.batches = 0
            self._after_loader(self._finished)
            self._finished += 1

    def _after_loader(self, loader: int) -> None:
        """All ranks have finished it."""


@checked_subclass
class UnevenEvaluationLoop(_Uneven, EvaluationLoop):
    _lengths = "_max_batches"

    @override
    def _evaluation_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        with self._running_batch(batch_idx, dataloader_idx):
            self._evaluate(batch, batch_idx, dataloader_idx, dataloader_iter)

    def _evaluate(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        """One validation or test batch."""
        trainer, logs, progress, loggers = (
            self.trainer,
            self._run.logs,
            self.batch_progress,
            self.trainer._logger_connector,
        )
        kind, is_numbered = "test" if trainer.testing else "validation", self._loaders_in_turn > 1
        if dataloader_iter is None:
            batch = self._to_device(batch, dataloader_idx)
        arguments = self._build_kwargs(batch, batch_idx, dataloader_idx if is_numbered else None)
        progress.increment_ready()
        logs.start_batch()
        loggers.on_batch_start(batch, arguments.get("dataloader_idx"))
        self._call_hooks(f"on_{kind}_batch_start", *arguments.values())

        progress.increment_started()
        if dataloader_iter is None:
            given = self._build_step_args_from_hook_kwargs(arguments, f"{kind}_step")
            output = call._call_strategy_hook(trainer, f"{kind}_step", *given)
        else:  # the step fetches its data itself
            output = call._call_strategy_hook(trainer, f"{kind}_step", dataloader_iter)
            fetcher: Any = self._data_fetcher
            dataloader_idx = fetcher._dataloader_idx
            arguments = self._build_kwargs(fetcher._batch, fetcher._batch_idx, dataloader_idx if is_numbered else None)
        progress.increment_processed()
        logs.end_step()

        self._call_hooks(f"on_{kind}_batch_end", output, *arguments.values())
        logs.end_batch()
        loggers.on_batch_end()
        progress.increment_completed()
        if not trainer.sanity_checking:
            self._has_run = True
            loggers.update_eval_step_metrics(self._seen_batches_per_dataloader[dataloader_idx])
            self._seen_batches_per_dataloader[dataloader_idx] += 1
        if trainer.received_sigterm and not progress.is_last_batch:
            raise SIGTERMException

    @override
    def _store_dataloader_outputs(self) -> None:
        """Lightning calls it when a batch of another loader arrives, which a rank may not get."""

    def _after_loader(self, loader: int) -> None:
        self._results.dataloader_idx = loader if self._loaders_in_turn > 1 else None
        self._run.logs.end_loader()
        super()._store_dataloader_outputs()

    @override
    def on_run_end(self) -> Any:
        self._finish_loaders(up_to=self._loaders_in_turn)
        if not self._run.fitting:
            self._run.before_last_hooks()
        self._run.logs.end_loader()
        return super().on_run_end()

    @override
    def _on_evaluation_epoch_end(self) -> None:
        self._call_hooks("on_test_epoch_end" if self.trainer.testing else "on_validation_epoch_end")
        self._run.logs.end_loader()
        self.trainer._logger_connector.on_epoch_end()


@checked_subclass
class UnevenPredictionLoop(_Uneven, _PredictionLoop):
    _stage, _lengths = RunningStage.PREDICTING, "max_batches"

    @override
    def _predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        with self._running_batch(batch_idx, dataloader_idx):
            super()._predict_step(batch, batch_idx, dataloader_idx, dataloader_iter)

    @override
    def on_run_end(self) -> Any:
        self._finish_loaders(up_to=self._loaders_in_turn)
        self._run.before_last_hooks()
        return super().on_run_end()
