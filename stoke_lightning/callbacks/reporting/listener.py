"""Statistics of batches, activations, weights and gradients, over all ranks and the whole accumulation window."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from stoke_lightning.callbacks.common import agreed_ranks
from stoke_lightning.callbacks.periodic import Periodic, SeesGradients
from stoke_lightning.callbacks.reporting.activation_hooks import Activations, leaves, modules_by_name
from stoke_lightning.distributed.statistics import STATISTICS, Statistics, named_tensors
from stoke_lightning.modules.names import plain_name
from stoke_lightning.sharding.shards import Shard
from stoke_lightning.utils.overrides import overriding
from stoke_lightning.utils.patterns import Patterns
from stoke_lightning.utils.settings import checked, choice, strings

_DEFAULTS = ("mean", "std", "min", "max")


class _Summaries(Periodic):
    def __init__(self, every_n_steps: Any, statistics: Any) -> None:
        super().__init__(every_n_steps)
        self.statistics = [choice("statistics", name, STATISTICS) for name in strings("statistics", statistics)]
        if not self.statistics:
            raise ValueError(f"statistics={statistics!r} is not valid: pass some of {', '.join(STATISTICS)}.")
        self._seen = Statistics()

    def on_enter_train(self, trainer: Trainer, pl_module: LightningModule, stack: ExitStack) -> None:
        super().on_enter_train(trainer, pl_module, stack)
        self._seen = Statistics()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._ends_due_window(trainer):
            self._report(trainer, self._seen.take(agreed_ranks(trainer, type(self).__name__), self.statistics))


class LogInputSummaries(_Summaries):
    """Logs statistics of each tensor in a step's training batches, as in `input/0/mean` or `input/labels/max`.

    Args:
        every_n_steps: By default the Trainer's `log_every_n_steps`.
        statistics: Some of "mean", "std", "min", "max", "norm" and "count".
    """

    @checked
    def __init__(self, every_n_steps: int | None = None, *, statistics: str | Sequence[str] = _DEFAULTS) -> None:
        super().__init__(every_n_steps, statistics)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        for name, tensor in named_tensors("input", batch, "/") if self._due(trainer) else ():
            self._seen.add(name, tensor)


class Listener(_Summaries, SeesGradients):
    """Logs statistics of tensors that are chosen by name, as `<name>/<statistic>`.

    Args:
        tensors: Patterns. A module's name stands for its output, a parameter's for its master before the step, and
            that name with ".grad" for its gradient. By default the outputs of all innermost modules.
        every_n_steps: By default the Trainer's `log_every_n_steps`.
        statistics: Some of "mean", "std", "min", "max", "norm" and "count".
    """

    # These exist while training runs.
    _activations: Activations
    _weights: dict[str, Shard]
    _gradients: dict[str, Shard]
    _taken: set[str]

    @checked
    def __init__(
        self,
        tensors: str | Sequence[str] | None = None,
        every_n_steps: int | None = None,
        *,
        statistics: str | Sequence[str] = _DEFAULTS,
    ) -> None:
        super().__init__(every_n_steps, statistics)
        self.tensors = None if tensors is None else Patterns("tensors", tensors)

    def on_enter_train(self, trainer: Trainer, pl_module: LightningModule, stack: ExitStack) -> None:
        super().on_enter_train(trainer, pl_module, stack)
        modules, named = modules_by_name(pl_module), pl_module.named_parameters(remove_duplicate=False)
        weights = {plain_name(name): self._engine.view[param] for name, param in named}
        gradients = {f"{name}.grad": shard for name, shard in weights.items()}
        chosen = set(leaves(modules) if self.tensors is None else self.tensors.select([*modules, *weights, *gradients]))
        state = {
            "_activations": Activations({n: m for n, m in modules.items() if n in chosen}, self._seen.add, stack),
            "_weights": {name: shard for name, shard in weights.items() if name in chosen},
            "_gradients": {name: shard for name, shard in gradients.items() if name in chosen},
        }
        stack.enter_context(overriding(self, **state, _taken=set()))

    def _before_callbacks(self, trainer: Trainer, pl_module: LightningModule, hook: str) -> None:
        if hasattr(self, "_activations"):
            self._activations.follow(hook, self._due(trainer))
        if hook == "on_train_batch_end":
            self._taken.clear()

    def _see_gradients(self, trainer: Trainer, optimizer: Optimizer, scale: Tensor | float) -> None:
        view = self._engine.view
        view.read_weights(self._weights.values())
        for name, shard in self._weights.items():
            if name not in self._taken and shard.master is not None and view.counts_here(shard):
                self._seen.add(name, shard.master)
        self._taken.update(self._weights)
        stepping = set(view.of(optimizer))
        for name, shard in self._gradients.items():
            if shard in stepping and name not in self._taken:
                self._taken.add(name)
                if shard.grad is not None and view.counts_here(shard):
                    self._seen.add(name, shard.grad / scale)
