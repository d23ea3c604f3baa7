"""Evaluation loops in which ranks have different numbers of batches, or none. They meet at the end of each loader."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.connectors.data_connector import _parse_num_batches
from lightning.pytorch.trainer.states import RunningStage

from stoke_lightning.distributed.agreement import LAST_TURN, Agreement, RequestKind
from stoke_lightning.trainer.stops import Stops
from stoke_lightning.utils.overrides import overriding, wrap

# A rank agreement for each batch would make every rank wait for the slowest.
_BATCHES_BETWEEN_CHECKS = 8
PADDING_ADVICE = (
    " Evaluation counts each sample once, so ranks may differ in their numbers of batches and rows. To repeat samples "
    "until they are equal, pass pad_evaluation=True to the strategy's class."
)


def allow_uneven_evaluation(trainer: Trainer, agreement: Agreement, stops: Stops, until: ExitStack) -> None:
    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        _UnevenLoop(trainer, loop, agreement, stops, until)


class _UnevenLoop:
    def __init__(self, trainer: Trainer, loop: Any, agreement: Agreement, stops: Stops, until: ExitStack) -> None:
        self._trainer, self._loop, self._agreement, self._stops = trainer, loop, agreement, stops
        self._predicts = loop is trainer.predict_loop
        self._closed = 0
        step = {"_predict_step" if self._predicts else "_evaluation_step": self._step}
        wrap(until, loop, run=self._run, setup_data=self._build_loaders, on_run_end=self._end, **step)
        if not self._predicts:  # Lightning calls it when a batch of another loader arrives, which a rank may not get
            self._store_outputs = loop._store_dataloader_outputs
            until.enter_context(overriding(loop, _store_dataloader_outputs=lambda: None))

    def _run(self, original: Callable[[], Any]) -> Any:
        self._agreement.agree_on("the start of an evaluation")
        self._closed = 0
        return original()

    def _build_loaders(self, original: Callable[[], None]) -> None:
        """All ranks take the numbers of the longest, so that one without batches does not skip the loop."""
        loop, trainer = self._loop, self._trainer
        name, stage = ("max_batches", RunningStage.PREDICTING) if self._predicts else ("_max_batches", loop._stage)
        before, setting = getattr(loop, name), f"limit_{stage.dataloader_prefix}_batches"
        limit = getattr(trainer, setting)
        with (
            overriding(trainer.lightning_module, allow_zero_length_dataloader_with_multiple_devices=True),
            overriding(trainer, **{setting: limit and 1.0}),
        ):
            original()
        if (lengths := getattr(loop, name)) is not before:
            self._agreement.agree_on("the making of the evaluation loaders")
            longest = map(max, zip(*self._agreement.gather(lengths), strict=True))
            setattr(loop, name, [_parse_num_batches(stage, length, limit) for length in longest])

    def _step(self, original: Callable[..., None], batch: Any, index: int, loader: int, iterator: Any) -> None:
        self._close_up_to(loader)
        if index and index % _BATCHES_BETWEEN_CHECKS == 0:
            self._agreement.request(RequestKind.SIGNALS, LAST_TURN)
        original(batch, index, loader, iterator)

    def _end(self, original: Callable[[], Any]) -> Any:
        self._close_up_to(self._count)
        return original()

    @property
    def _count(self) -> int:
        return self._loop.num_dataloaders if self._loop._combined_loader._mode == "sequential" else 1

    def _close_up_to(self, loader: int) -> None:
        while self._closed < loader:
            self._stops.agree("the end of an evaluation loader", advice=PADDING_ADVICE)
            if not self._predicts:
                self._loop._results.dataloader_idx = self._closed if self._count > 1 else None
                self._store_outputs()
            self._closed += 1
