"""What the callbacks have in common: finding the run, and printing."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from tqdm import tqdm

from stoke_lightning._settings import integer
from stoke_lightning.checkpoint.peers import Peers
from stoke_lightning.checkpoint.section import KEY
from stoke_lightning.core.casting import Casting
from stoke_lightning.core.engine import Engine
from stoke_lightning.core.step import OptimizerStep
from stoke_lightning.precision.base import StokePrecision, ranks_of
from stoke_lightning.strategies.base import StokeStrategy, holds_whole_module


def engine_of(trainer: Trainer, asker: object) -> Engine:
    """The engine of the current run. Where Lightning runs alone, a default one that only describes the module."""
    precision = trainer.precision_plugin
    if isinstance(precision, StokePrecision) and precision.run.engine is not None:
        return precision.run.engine
    if not holds_whole_module(trainer.strategy):
        raise ValueError(
            f"{type(asker).__name__} cannot see how {type(trainer.strategy).__name__} shards the weights. Use a Stoke "
            "strategy, 'ddp' or a single device."
        )
    engine = Engine(ranks_of(trainer.strategy))
    engine.broadcast_at_start = False
    engine.wrap(trainer.lightning_module, [], Casting())
    return engine


def peers_of(trainer: Trainer) -> Peers:
    strategy = trainer.strategy
    if isinstance(strategy, StokeStrategy):
        return strategy.peers()
    return Peers(torch.distributed.group.WORLD if trainer.world_size > 1 else None)


def step_of(trainer: Trainer) -> OptimizerStep | None:
    precision = trainer.precision_plugin
    return precision.run.step if isinstance(precision, StokePrecision) else None


class SavesToSection(Callback):
    """Keeps its state in the checkpoint's `stoke` entry."""

    def state_dict(self) -> dict[str, Any]:
        """Only a pointer, so that Lightning refuses two such callbacks, and warns of a resume without this one."""
        return {"saved_in": KEY}


class Printer:
    """Prints above the progress bar, on the chosen ranks."""

    def __init__(self, ranks: Any) -> None:
        self.ranks: list[int] | None = None
        if not (isinstance(ranks, str) and ranks.strip().lower() == "all"):
            listed = ranks if isinstance(ranks, Sequence) and not isinstance(ranks, str) else [ranks]
            try:
                self.ranks = [integer("ranks", rank, 0) for rank in listed]
            except ValueError:
                raise ValueError(f"ranks={ranks!r} is not valid: pass a rank, a list of ranks or 'all'.") from None

    def check(self, trainer: Trainer) -> None:
        if any(rank >= trainer.world_size for rank in self.ranks or ()):
            raise ValueError(f"ranks={self.ranks} names a rank that this job, of {trainer.world_size}, does not have.")

    def __call__(self, trainer: Trainer, lines: Sequence[str]) -> None:
        if self.ranks is not None and trainer.global_rank not in self.ranks:
            return
        tag = "" if self.ranks == [0] else f"[rank {trainer.global_rank}] "
        # Another rank cannot ask the bar to step aside, so it wipes the bar's line, which the next refresh redraws.
        wipe = "\r\033[K" if not trainer.is_global_zero and sys.stdout.isatty() else ""
        # One write, so that the lines of several ranks do not run together.
        tqdm.write(wipe + "".join(f"{tag}{line}\n" for line in lines), end="")
        sys.stdout.flush()
