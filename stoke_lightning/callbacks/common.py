"""What the callbacks have in common: finding the run and its parameters, reporting and printing."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch.optim import Optimizer
from tqdm import tqdm

from stoke_lightning.checkpoint.peers import Peers
from stoke_lightning.checkpoint.section import KEY
from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.base import Engine
from stoke_lightning.lightnings.classes import EitherLightning
from stoke_lightning.modules.names import plain_name
from stoke_lightning.modules.quantized import is_packed
from stoke_lightning.optim.step import OptimizerStep
from stoke_lightning.sharding.shards import Shard
from stoke_lightning.strategies.base import StokeStrategy, holds_whole_module
from stoke_lightning.trainer import internals
from stoke_lightning.trainer.run import ranks_of, run_of
from stoke_lightning.utils.patterns import Patterns, listing
from stoke_lightning.utils.settings import integer

_EMBEDDINGS = (torch.nn.Embedding, torch.nn.EmbeddingBag)


def engine_of(trainer: Trainer, asker: object) -> Engine:
    """The engine of the current run. Where Lightning runs alone, a default one that only describes the module."""
    if (run := run_of(trainer)) is not None and run.engine is not None:
        return run.engine
    if not holds_whole_module(trainer.strategy):
        raise ValueError(
            f"{type(asker).__name__} cannot see how {type(trainer.strategy).__name__} shards the weights. Use a Stoke "
            "strategy, 'ddp' or a single device."
        )
    engine = Engine(ranks_of(trainer.strategy))
    engine.describe(trainer.lightning_module)
    return engine


def _select_shards(engine: Engine, patterns: Patterns) -> list[Shard]:
    """The shards whose name matches. A tied parameter has several names, and any of them counts."""
    named = engine.module.named_parameters(remove_duplicate=False)
    params = {plain_name(name): param for name, param in named}
    chosen = {params[name] for name in patterns.select(params)}
    return [shard for shard in engine.view if shard.param in chosen]


def weight_matrices(engine: Engine, asker: object, patterns: Patterns | None) -> list[Shard]:
    """The floating parameters that match. By default the trained ones of several dimensions, less embeddings."""
    if patterns is None:
        tables = {m._parameters.get("weight") for m in engine.module.modules() if isinstance(m, _EMBEDDINGS)}
        shards = [s for s in engine.view if len(s.shape) > 1 and s.param.requires_grad and s.param not in tables]
    else:
        shards = _select_shards(engine, patterns)
    shards = [s for s in shards if s.dtype.is_floating_point and s.shape.numel() and not is_packed(s.param)]
    if not shards:
        raise ValueError(
            f"{type(asker).__name__} has no weights to work on. Name some in `params`, out of: "
            f"{listing(shard.name for shard in engine.view)}."
        )
    return shards


def agreed_ranks(trainer: Trainer, call: str) -> Ranks:
    """The ranks, after a rank agreement. Outside a training step, another rank's request may have to run first."""
    if isinstance(trainer.strategy, StokeStrategy):
        trainer.strategy.agree_on(call)
    return ranks_of(trainer.strategy)


def peers_of(trainer: Trainer) -> Peers:
    strategy = trainer.strategy
    if isinstance(strategy, StokeStrategy):
        return strategy.peers()
    return Peers(torch.distributed.group.WORLD if trainer.world_size > 1 else None)


def step_of(trainer: Trainer) -> OptimizerStep | None:
    return run.step if (run := run_of(trainer)) else None


def prepare_gradients(trainer: Trainer, optimizer: Optimizer) -> None:
    """Finish the reduction and unscale, unless that was done."""
    if (step := step_of(trainer)) is not None:
        step.prepare(optimizer)


def period_of(trainer: Trainer, given: int | None) -> int:
    """Steps between reports: by default those between the Trainer's logs. With 0 there are none."""
    return given or trainer.log_every_n_steps  # type: ignore[attr-defined]


def is_due(trainer: Trainer, period: int) -> bool:
    """Whether the current accumulation window is one to report. They are counted as Lightning does for its logs."""
    return period > 0 and (internals.logging_step(trainer) + 1) % period == 0


def report(trainer: Trainer, values: Mapping[str, float], *, after_step: bool = False) -> None:
    """Send the values to the loggers, and to callbacks that monitor one."""
    trainer.callback_metrics.update({key: torch.tensor(value) for key, value in values.items()})
    internals.log_metrics(trainer, dict(values), after_step=after_step)


class SavesToSection(Callback, EitherLightning):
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
        # Only rank 0 has the progress bar, so other ranks erase its line, which the next refresh redraws.
        wipe = "\r\033[K" if not trainer.is_global_zero and sys.stdout.isatty() else ""
        # One write, so that the lines of several ranks do not run together.
        tqdm.write(wipe + "".join(f"{tag}{line}\n" for line in lines), end="")
        sys.stdout.flush()
