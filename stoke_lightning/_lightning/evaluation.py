"""Evaluation loops in which ranks have different numbers of batches, or none. They meet at the end of each loader."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer

from stoke_lightning._lightning import overriding, wrap
from stoke_lightning._lightning.stops import Stops
from stoke_lightning.core.roll_call import RollCall

PADDING_ADVICE = (
    " Evaluation counts each sample once, so ranks may differ in their numbers of batches and rows. To repeat samples "
    "until they are equal, pass pad_evaluation=True to the strategy's class."
)


def allow_uneven_evaluation(trainer: Trainer, roll: RollCall, stops: Stops, until: ExitStack) -> None:
    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        _UnevenLoop(trainer, loop, roll, stops, until)


class _UnevenLoop:
    def __init__(self, trainer: Trainer, loop: Any, roll: RollCall, stops: Stops, until: ExitStack) -> None:
        self._trainer, self._loop, self._roll, self._stops = trainer, loop, roll, stops
        self._predicts = loop is trainer.predict_loop
        self._closed = 0
        step = {"_predict_step" if self._predicts else "_evaluation_step": self._step}
        wrap(until, loop, run=self._run, setup_data=self._build_loaders, on_run_end=self._end, **step)
        if not self._predicts:  # Lightning calls it when a batch of another loader arrives, which a rank may not get
            self._store_outputs = loop._store_dataloader_outputs
            until.enter_context(overriding(loop, _store_dataloader_outputs=lambda: None))

    def _run(self, original: Callable[[], Any]) -> Any:
        self._roll.meet("the start of an evaluation")
        self._closed = 0
        return original()

    def _build_loaders(self, original: Callable[[], None]) -> None:
        """A rank without batches must not skip the loop."""
        name = "max_batches" if self._predicts else "_max_batches"
        before = getattr(self._loop, name)
        with overriding(self._trainer.lightning_module, allow_zero_length_dataloader_with_multiple_devices=True):
            original()
        if (counts := getattr(self._loop, name)) is not before:
            self._roll.meet("the making of the evaluation loaders")
            setattr(self._loop, name, [max(column) for column in zip(*self._roll.gather(counts), strict=True)])

    def _step(self, original: Callable[..., None], batch: Any, index: int, loader: int, iterator: Any) -> None:
        if self._stops.signalled:
            raise StopIteration
        self._close_up_to(loader)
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
