"""How every Stoke strategy saves and loads."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer.states import TrainerStatus
from torch.optim import Optimizer

from stoke_lightning.checkpoint.exchange import with_deferred_shards
from stoke_lightning.checkpoint.peers import Peers
from stoke_lightning.checkpoint.section import section_to_read, section_to_write
from stoke_lightning.distributed.agreement import Agreement
from stoke_lightning.modules.names import with_keys_of, with_plain_keys
from stoke_lightning.precision.base import StokePrecision
from stoke_lightning.trainer.checkpoint_io import StokeCheckpointIO
from stoke_lightning.trainer.checkpoints import given_checkpoint_io
from stoke_lightning.trainer.loaders import Loaders
from stoke_lightning.trainer.position import Position
from stoke_lightning.trainer.resuming import counters_of
from stoke_lightning.utils.overrides import overriding


@contextmanager
def saving(trainer: Trainer, path: object) -> Iterator[None]:
    """Around `Trainer.save_checkpoint`, of any Trainer."""
    strategy, precision = trainer.strategy, trainer.precision_plugin
    ours = isinstance(strategy, CheckpointingStrategy)
    plugin = strategy.checkpoint_io if ours else given_checkpoint_io(strategy)
    with ExitStack() as stack:
        if isinstance(strategy, CheckpointingStrategy):
            if trainer.state.status == TrainerStatus.RUNNING:
                _ = trainer.callback_metrics  # which may need the other ranks, so not in the middle of the save
            strategy.agree_on("`save_checkpoint`")
            stack.enter_context(overriding(strategy, _together=True))
            if isinstance(plugin, StokeCheckpointIO):
                stack.enter_context(plugin.saving(strategy.peers()))
        elif isinstance(precision, StokePrecision) and precision.casting.weights and precision.run.step is not None:
            stack.enter_context(precision.run.checkpointing_for(strategy))  # which a finished fit has undone
        yield
    if isinstance(plugin, StokeCheckpointIO) and trainer.state.status != TrainerStatus.RUNNING:
        plugin.wait()  # no training goes on beside it, and nothing later would raise its error


@contextmanager
def naming_the_file(path: str | Path | None) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if path is None or type(error) not in (RuntimeError, ValueError):
            raise
        raise type(error)(f"{path} does not fit this run. {error}") from error


class CheckpointingStrategy(Strategy):
    _position: Position | None = None
    _loaded_path: str | Path | None = None
    # Whether all ranks are in `Trainer.save_checkpoint`. Users may also call the strategy's method, on one rank.
    _together = False

    def agree_on(self, call: str, *values: int, detail: str = "") -> list[int] | None:
        """Before a collective, check that all ranks are in `call`. Returns the largest values, if it has checked."""
        return None

    def host_group(self, purpose: str) -> dist.ProcessGroup | None:
        """A gloo group of all ranks, or None if there is one rank. Every rank must call it."""
        return None

    def agreement(self) -> Agreement | None:
        """None if there is one rank. Every rank must call it."""
        return None

    def peers(self) -> Peers:
        """The ranks that save together."""
        return Peers(self.host_group("checkpoints"))

    @property
    def stoke_precision(self) -> StokePrecision:
        assert isinstance(self.precision_plugin, StokePrecision)
        return self.precision_plugin

    @property
    def checkpoint_io(self) -> CheckpointIO:
        given = given_checkpoint_io(self)
        if given is None:
            self.checkpoint_io = given = StokeCheckpointIO()
        elif isinstance(given, AsyncCheckpointIO):
            given.checkpoint_io = StokeCheckpointIO()  # which it takes only if it has none
        return given

    @checkpoint_io.setter
    def checkpoint_io(self, plugin: CheckpointIO) -> None:
        vars(Strategy)["checkpoint_io"].fset(self, plugin)

    def follow(self, trainer: Trainer, loaders: Loaders, until: ExitStack) -> None:
        """Called before a fit."""
        links = [c for c in trainer.checkpoint_callbacks if isinstance(c, ModelCheckpoint) and c.save_last == "link"]
        if links and getattr(self.checkpoint_io, "asynchronous", False):
            raise ValueError(
                "save_last='link' would point at a checkpoint that asynchronous=True has not finished, and a kill "
                "would leave it so. Pass save_last=True, or use stoke_lightning.callbacks.Checkpoint."
            )
        self._position = Position(trainer, loaders, until)
        self.stoke_precision.run.save_position = self._save_position

    # Saving

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return with_plain_keys(self.stoke_precision.run.module_state(self))

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self.stoke_precision.run.optimizer_state(optimizer)

    def _save_position(self, checkpoint: dict[str, Any]) -> None:
        mark = None if self._position is None else self._position.mark()
        marks = self.peers().each(lambda: mark)
        if all(marks):
            section_to_write(checkpoint)["position"] = {"counters": deepcopy(counters_of(checkpoint)), "marks": marks}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        section_to_write(checkpoint)  # a file of weights alone carries the format version too
        if "current_model_state" in checkpoint:  # `WeightAveraging` has put its own copy's keys there
            checkpoint["state_dict"] = with_plain_keys(checkpoint["state_dict"])
        checkpoint = with_deferred_shards(checkpoint)
        save = partial(self.checkpoint_io.save_checkpoint, checkpoint, filepath, storage_options=storage_options)
        if not self._together:
            super().save_checkpoint(checkpoint, filepath, storage_options)
        elif isinstance(self.checkpoint_io, StokeCheckpointIO):
            save()
        else:
            self.peers().first(save)

    # Loading

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint = super().load_checkpoint(checkpoint_path, weights_only=weights_only is not False)
        section_to_read(checkpoint, source=str(checkpoint_path))
        self._loaded_path = checkpoint_path
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        with naming_the_file(self._loaded_path):
            if "state_dict" not in checkpoint:
                raise ValueError("It holds no weights. Choose the parts that it has with LoadCheckpointStates.")
            assert self.lightning_module is not None
            # In place, since `WeightAveraging` loads both of these itself.
            edited: Any = checkpoint if isinstance(checkpoint, dict) else dict(checkpoint)
            for key in edited.keys() & {"state_dict", "current_model_state"}:
                edited[key] = with_keys_of(self.lightning_module, edited[key])
            self.stoke_precision.run.load_module_state(self, edited, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        with naming_the_file(self._loaded_path):
            self.stoke_precision.run.load_optimizer_states(checkpoint)

    def finish_loading(self) -> None:
        self._loaded_path = None
        if isinstance(self.checkpoint_io, StokeCheckpointIO):
            self.checkpoint_io.finish_loading()
