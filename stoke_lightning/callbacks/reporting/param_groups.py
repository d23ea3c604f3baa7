"""The settings of the optimizers' parameter groups."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from numbers import Real
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from stoke_lightning.callbacks.periodic import Periodic
from stoke_lightning.utils.settings import checked, strings, suggest


class LogOptimizerParamGroup(Periodic):
    """Logs the values that a step uses, as `lr/0` for group 0, or `lr/head` for a group with that "name".

    Args:
        keys: Keys of the groups, such as "lr", "weight_decay" or "betas".
        every_n_steps: By default the Trainer's `log_every_n_steps`.
    """

    @checked
    def __init__(self, keys: str | Sequence[str] = "lr", every_n_steps: int | None = None) -> None:
        super().__init__(every_n_steps)
        self.keys = strings("keys", keys)
        if not self.keys:
            raise ValueError(f"keys={keys!r} is not valid: pass keys of the optimizer's groups, such as 'lr'.")
        self._seen: dict[str, float] = {}

    def on_enter_train(self, trainer: Trainer, pl_module: LightningModule, stack: ExitStack) -> None:
        self._seen = {}
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        known = sorted({key for group in groups for key, value in group.items() if any(_numbers(key, value))})
        for key in self.keys:
            if key not in known:
                raise ValueError(
                    f"No parameter group has a number under {key!r}.{suggest(key, known)} The keys are: "
                    f"{', '.join(known)}."
                )

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if not self._due(trainer):
            return
        several = len(trainer.optimizers) > 1 and optimizer in trainer.optimizers
        prefix = f"optimizer{trainer.optimizers.index(optimizer)}/" if several else ""
        names = [str(group.get("name", number)) for number, group in enumerate(optimizer.param_groups)]
        for number, (name, group) in enumerate(zip(names, optimizer.param_groups, strict=True)):
            label = name if names.count(name) == 1 else f"{name}_{number}"
            for key in self.keys:
                self._seen.update(_numbers(f"{key}/{prefix}{label}", group.get(key)))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._seen:
            self._report(trainer, self._seen)
            self._seen = {}


def _numbers(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1):
        yield name, float(value)
    elif isinstance(value, (tuple, list)) and name != "params":
        for index, item in enumerate(value):
            yield from _numbers(f"{name}/{index}", item)
