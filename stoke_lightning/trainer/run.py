"""The one object that holds the state of a run. Strategy, precision, loops and callbacks all ask it."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ParallelStrategy, Strategy

from stoke_lightning.distributed.ranks import Ranks, TorchRanks
from stoke_lightning.engines.base import Engine
from stoke_lightning.optim.scaler import LossScaler
from stoke_lightning.optim.step import OptimizerStep, StepOptions
from stoke_lightning.trainer.loaders import Loaders
from stoke_lightning.trainer.ranks.failures import Failures
from stoke_lightning.trainer.ranks.gather import UnevenGather
from stoke_lightning.trainer.ranks.groups import Batches
from stoke_lightning.trainer.ranks.lockstep import Lockstep, RankLockstep
from stoke_lightning.trainer.ranks.logs import Logs, RankLogs
from stoke_lightning.trainer.ranks.metrics import guard_metrics
from stoke_lightning.trainer.resume.position import Position
from stoke_lightning.utils.overrides import overriding


def ranks_of(strategy: Strategy) -> Ranks:
    """The collectives of a strategy that runs on one device or on `torch.distributed`."""
    if not isinstance(strategy, ParallelStrategy):
        return Ranks(strategy.root_device)
    return strategy.ranks() if hasattr(strategy, "ranks") else TorchRanks(strategy.root_device)


def run_of(trainer: Trainer) -> "Run | None":
    """The current or latest one. None unless the Trainer has a Stoke strategy or precision."""
    run = getattr(trainer.precision_plugin, "run", None)
    return run if isinstance(run, Run) else None


class Run:
    """One `fit`, `validate`, `test` or `predict`, or the life of a `Stoke` object.

    The precision plugin has the reference to it, since that is our only object under Lightning's own strategies.
    """

    def __init__(
        self, strategy: Strategy | None = None, previous: "Run | None" = None, *, fitting: bool = False
    ) -> None:
        self.fitting = fitting
        # What is put here is undone by the strategy's teardown, which comes after the `on_exception` hooks.
        self.until_teardown = ExitStack()
        self.engine: Engine | None = None
        # Those of the latest fit. They outlive it, as the optimizers do, and may be saved after it.
        self.strategy: Strategy | None = previous.strategy if previous and previous.step and not fitting else strategy
        self.step: OptimizerStep | None = previous.step if previous else None
        self.position: Position | None = previous.position if previous and previous.strategy is self.strategy else None
        # Whether `position` is that of this run.
        self.follows_position = False
        # These do nothing until `join_ranks`.
        self.lockstep, self.logs = Lockstep(), Logs()
        self.batches = Batches()
        self.failures: Failures | None = None
        self.uneven_gather: UnevenGather | None = None

    def join_ranks(self, trainer: Trainer, one_machine: bool, allow_skips: bool) -> None:
        """Start what keeps several ranks from waiting for each other in vain."""
        ranks, until = ranks_of(trainer.strategy), self.until_teardown
        agreement = ranks.agreement
        assert agreement is not None
        until.callback(agreement.handlers.clear)
        self.failures = Failures(trainer, ranks, one_machine, until)
        lockstep = RankLockstep(trainer, agreement, allow_skips, until)
        until.enter_context(overriding(self, lockstep=lockstep, logs=RankLogs(trainer, agreement, ranks, until)))
        gather = UnevenGather(agreement, partial(ParallelStrategy.all_gather, trainer.strategy), ranks.device)  # type: ignore[arg-type]
        until.enter_context(overriding(self, uneven_gather=gather))
        guard_metrics(agreement, trainer.strategy.agree_on, until)  # type: ignore[attr-defined]

    def choose_samplers(self, trainer: Trainer, pad_evaluation: bool) -> None:
        self.loaders = Loaders(trainer, pad_evaluation, self.until_teardown)

    def follow_position(self, trainer: Trainer) -> None:
        """Once the checkpoint to resume from is open."""
        self.position = Position(trainer, self.loaders, self.logs)
        self.until_teardown.callback(self.position.close)
        self.until_teardown.enter_context(overriding(self, follows_position=True))

    def before_last_hooks(self) -> None:
        """From here on rank 0 may finish first, and take the store with it."""
        if self.failures is not None and self.failures.watch is not None:
            self.failures.watch.needs_store = False

    def start_training(self, scaler: LossScaler | None, options: StepOptions, continues: bool) -> OptimizerStep:
        assert self.engine is not None and self.strategy is not None
        counts = self.counts() if continues and self.step is not None else None
        self.step = OptimizerStep(self.engine, self.strategy.optimizers, scaler, options)
        self.until_teardown.callback(self.step.close)
        if counts is not None:  # a second fit goes on counting, as `Trainer.global_step` does
            self.set_counts(counts)
        return self.step

    def counts(self) -> dict[str, int]:
        assert self.step is not None
        skipped = int(self.step.skip_count)
        return {
            "backward_steps": self.step.backward_count,
            "optimizer_steps": self.step.step_count - skipped,
            "skipped_steps": skipped,
        }

    def set_counts(self, counts: Mapping[str, int]) -> None:
        assert self.step is not None
        self.step.backward_count = counts["backward_steps"]
        self.step.step_count = counts["optimizer_steps"] + counts["skipped_steps"]
        self.step.skip_count = torch.tensor(counts["skipped_steps"])
