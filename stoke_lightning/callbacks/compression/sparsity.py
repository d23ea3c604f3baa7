"""Training with most of the weights held at zero."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from stoke_lightning.callbacks.common import agreed_ranks, weight_matrices
from stoke_lightning.callbacks.compression.masked import Masked
from stoke_lightning.callbacks.compression.masks import LocalMask, largest, random_scores
from stoke_lightning.callbacks.compression.schedules import ALGORITHMS, Schedule
from stoke_lightning.callbacks.periodic import Periodic
from stoke_lightning.distributed.statistics import dense
from stoke_lightning.sharding.shards import Shard
from stoke_lightning.trainer import internals
from stoke_lightning.utils.overrides import overriding
from stoke_lightning.utils.patterns import Patterns
from stoke_lightning.utils.settings import checked, choice, flag, integer, number

_DYNAMIC = ALGORITHMS[1:]
_USED_BY = {
    **dict.fromkeys(("update_every", "start_step", "end_step"), _DYNAMIC),
    "initial_sparsity": ("gmp",),
    "drop_fraction": ("set", "rigl"),
}
# By default masks stay as they are for the last quarter of the run, in which the weights settle.
_CHANGING_SHARE = 0.75


def _share(name: str, value: Any) -> float:
    return number(name, value, "a number from 0 to below 1", lambda x: 0 <= x < 1)


class Sparsity(Masked):
    """Holds a share of each chosen weight at zero, with its gradient and its optimizer state.

    Args:
        sparsity: The fraction of each weight that is zero.
        algorithm: "static" keeps the first mask. "gmp" prunes the smallest weights gradually. "set" and "rigl" swap
            the smallest for others, chosen at random or by their gradient.
        params: Patterns of parameter names. By default the trained weight matrices, less embeddings.
        init_method: The first mask keeps weights by "magnitude" or at "random".
        seed: Of the random choices.
        update_every: Steps between changes of the mask; 100 by default.
        start_step: The step from which they are counted; 0 by default.
        end_step: The last step after which the mask may change. By default at three quarters of the run.
        initial_sparsity: Where "gmp" starts; 0 by default.
        drop_fraction: The share of the kept weights that a change swaps; 0.3 by default. Under "rigl" it falls to 0.
    """

    kind = "sparsity"
    # They exist while training runs.
    _schedule: Schedule
    _growth: dict[Shard, Tensor | None]

    @checked
    def __init__(
        self,
        sparsity: float = 0.5,
        algorithm: str = "static",
        params: str | Sequence[str] | None = None,
        *,
        init_method: str = "magnitude",
        seed: int = 0,
        update_every: int | None = None,
        start_step: int | None = None,
        end_step: int | None = None,
        initial_sparsity: float | None = None,
        drop_fraction: float | None = None,
    ) -> None:
        super().__init__(params, seed)
        algorithm, given = choice("algorithm", algorithm, ALGORITHMS), locals()
        for name, users in _USED_BY.items():
            if given[name] is not None and algorithm not in users:
                raise ValueError(f"`{name}` has no effect with algorithm={algorithm!r}. It is for: {', '.join(users)}.")
        self.init_method = choice("init_method", init_method, ("magnitude", "random"))
        start = integer("start_step", start_step or 0, 0)
        self.end_step = None if end_step is None else integer("end_step", end_step, start + 1)
        self._plan = Schedule(
            algorithm,
            _share("sparsity", sparsity),
            _share("initial_sparsity", initial_sparsity or 0),
            _share("drop_fraction", 0.3 if drop_fraction is None else drop_fraction),
            start,
            integer("update_every", 100 if update_every is None else update_every, 1),
            end=0,
        )
        if self._plan.initial_sparsity > self._plan.sparsity:
            raise ValueError(
                f"initial_sparsity={initial_sparsity!r} is above sparsity={sparsity!r}: 'gmp' only prunes."
            )

    def _start(self, trainer: Trainer) -> None:
        schedule = self._plan if self._plan.algorithm == "static" else self._fitted_schedule(trainer)
        self._until_training_ends.enter_context(overriding(self, _schedule=schedule, _growth={}))
        super()._start(trainer)

    def _fitted_schedule(self, trainer: Trainer) -> Schedule:
        end = self.end_step
        if end is None:
            steps = internals.expected_logging_steps(trainer)
            if math.isinf(steps):
                raise ValueError(
                    "Sparsity cannot tell how long this run is. Pass `end_step`, or Trainer(max_steps=...)."
                )
            end = math.ceil(_CHANGING_SHARE * steps)
        schedule = replace(self._plan, end=end)
        if schedule.latest_update(end) <= schedule.start:
            raise ValueError(
                f"The masks would never change: start_step={schedule.start} and update_every={schedule.every} leave no "
                f"update by step {end}. Lower them, or pass a later `end_step`."
            )
        return schedule

    def _first_mask(self, trainer: Trainer, shard: Shard, earlier: Tensor | None) -> None:
        now, whole = internals.logging_step(trainer), self._whole(shard)
        step = self._schedule.latest_update(now) if earlier is None else self._saved[shard.name]["step"]
        # Lightning has yet to count the step at whose end a checkpoint was saved. A later mask is of another run.
        step = step if step <= now + (trainer.global_step > 0) else now
        kept = self._schedule.kept(step, whole.numel())
        if earlier is not None and int(earlier.sum()) == kept:
            on = earlier
        elif earlier is None and self.init_method == "random":
            on = largest(random_scores(shard, self.seed, 0, whole.device), kept)
        else:  # also when a run is resumed with another sparsity
            on = largest(whole.abs(), kept)
        self._set_mask(shard, on, step)
        self._engine.view.put_whole(shard, whole.masked_fill(~on, 0))

    def _due_update(self, trainer: Trainer, shard: Shard) -> int | None:
        """The step of the schedule that the mask has yet to catch up with: after a skip, an earlier one."""
        step = self._schedule.latest_update(internals.logging_step(trainer) + 1)
        return step if step > self._saved[shard.name]["step"] else None

    def _before_update(self, trainer: Trainer, local: LocalMask) -> None:
        shard = local.shard
        if self._schedule.algorithm == "rigl" and shard not in self._growth and self._due_update(trainer, shard):
            held = shard.master
            grad = None if held is None else torch.zeros_like(held) if shard.grad is None else dense(shard.grad)
            self._growth[shard] = None if grad is None else grad.abs()

    def _after_update(self, trainer: Trainer, optimizer: Optimizer, local: LocalMask) -> None:
        shard, view = local.shard, self._engine.view
        local.clear(shard.master)
        step = self._due_update(trainer, shard)
        if step is None or getattr(optimizer, "found_inf", False):  # how a fused optimizer is told to skip
            return
        magnitudes, growth = self._whole(shard).abs(), None
        if self._schedule.algorithm == "rigl":
            growth = view.gather(shard, self._growth[shard], shard.dtype).to(magnitudes.device)
        elif self._schedule.algorithm == "set":
            growth = random_scores(shard, self.seed, step, magnitudes.device)
        on = self._schedule.next_mask(step, self._mask(shard.name).to(magnitudes.device), magnitudes, growth)
        local = self._set_mask(shard, on, step)
        local.clear(shard.master)
        local.clear_state(optimizer)

    def on_after_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer, skipped: Tensor
    ) -> None:
        for shard in self._engine.view.of(optimizer):  # another optimizer's shards may still await their step
            self._growth.pop(shard, None)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._growth.clear()  # of gradients that were clipped, and had no step

    def _targets(self) -> dict[Shard, float]:
        return {shard: self._schedule.sparsity_at(self._saved[shard.name]["step"]) for shard in self._local}


class LogSparsity(Periodic):
    """Logs the share of zeros in the masters after a step, and the share that the `Sparsity` callbacks aim at.

    Args:
        every_n_steps: By default the Trainer's `log_every_n_steps`.
        params: Patterns of parameter names. By default those that `Sparsity` has.
        per_parameter: Also log each parameter's, besides `sparsity/actual` and `sparsity/target`.
    """

    # It exists while training runs.
    _watched: list[Shard]

    @checked
    def __init__(
        self, every_n_steps: int | None = None, *, params: str | Sequence[str] | None = None, per_parameter: bool = True
    ) -> None:
        super().__init__(every_n_steps)
        self.params = None if params is None else Patterns("params", params)
        self.per_parameter = flag("per_parameter", per_parameter)

    def on_enter_train(self, trainer: Trainer, pl_module: LightningModule, stack: ExitStack) -> None:
        super().on_enter_train(trainer, pl_module, stack)
        watched = [shard for callback in _pruners(trainer) for shard in callback._shards(self._engine)]
        if self.params is not None or not watched:
            watched = weight_matrices(self._engine, self, self.params)
        stack.enter_context(overriding(self, _watched=watched))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self._ends_due_window(trainer):
            return
        view, ranks = self._engine.view, agreed_ranks(trainer, "LogSparsity")
        view.read_weights(self._watched)
        zeros = torch.zeros(len(self._watched), dtype=torch.int64, device=ranks.device)
        for index, shard in enumerate(self._watched):
            if shard.master is not None and view.counts_here(shard):
                zeros[index] = (shard.master == 0).sum()
        sizes = {shard.name: shard.shape.numel() for shard in self._watched}
        counts = dict(zip(sizes, ranks.all_reduce(zeros).tolist(), strict=True))
        shares = {"actual": {name: count / sizes[name] for name, count in counts.items()}}
        if targets := {s.name: target for callback in _pruners(trainer) for s, target in callback._targets().items()}:
            shares["target"] = {name: targets.get(name, 0.0) for name in sizes}
        values = {}
        for kind, each in shares.items():
            values[f"sparsity/{kind}"] = sum(each[name] * size for name, size in sizes.items()) / sum(sizes.values())
            values |= {f"sparsity/{kind}/{name}": share for name, share in each.items() if self.per_parameter}
        self._report(trainer, values)


def _pruners(trainer: Trainer) -> list[Sparsity]:
    return [callback for callback in internals.callbacks_of(trainer) if isinstance(callback, Sparsity)]
