"""Training on other batches than the module's own."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer

from stoke_lightning.utils.overrides import overriding


def train_on(trainer: Trainer, batches: Iterable[Any], until: ExitStack) -> None:
    """The user's code still gets its own loader from `train_dataloader`."""
    until.enter_context(overriding(trainer.fit_loop._data_source, dataloader=lambda: batches))
