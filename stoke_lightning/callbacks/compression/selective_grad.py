"""Training a part of each chosen weight, while the rest stays as it is."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from stoke_lightning.callbacks.compression.masked import Masked
from stoke_lightning.callbacks.compression.masks import LocalMask, largest, random_scores
from stoke_lightning.sharding.shards import Shard
from stoke_lightning.utils.overrides import overriding
from stoke_lightning.utils.settings import checked, choice, number


class SelectiveGrad(Masked):
    """Only the masked part of chosen weights trains. The rest has no gradient, and neither decays nor drifts.

    Args:
        params: Patterns of parameter names. By default the trained weight matrices, less embeddings.
        fraction: The share of each that trains; 0.1 by default.
        select: Which elements: the "largest" (by default) or "smallest" in magnitude, or "random" ones.
        mask: In place of those two, a function of a parameter's name and whole value. It returns a bool tensor that
            broadcasts to that shape, and is True where it trains. Rank 0's result counts.
        seed: Of the random choice.
    """

    kind = "selective_grad"
    # While training runs: the masters before the coming update.
    _before: dict[Shard, Tensor]

    @checked
    def __init__(
        self,
        params: str | Sequence[str] | None = None,
        *,
        fraction: float | None = None,
        select: str | None = None,
        mask: Callable[[str, Tensor], Any] | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(params, seed)
        if mask is not None and not callable(mask):
            raise ValueError("`mask` must be a function of a parameter's name and value, which returns a bool tensor.")
        if mask is not None and (fraction is not None or select is not None):
            raise ValueError("`fraction` and `select` have no effect beside `mask`. Pass one or the other.")
        share = 0.1 if fraction is None else fraction
        self.fraction = number("fraction", share, "a number above 0, up to 1", lambda x: 0 < x <= 1)
        self.select = choice("select", select or "largest", ("largest", "smallest", "random"))
        self.mask = mask

    def on_enter_train(self, trainer: Trainer, pl_module: LightningModule, stack: ExitStack) -> None:
        super().on_enter_train(trainer, pl_module, stack)
        stack.enter_context(overriding(self, _before={}))

    def _first_mask(self, trainer: Trainer, shard: Shard, earlier: Tensor | None) -> None:
        """Keep an earlier mask, since training has changed the weights that it was chosen by."""
        numel = shard.shape.numel()
        count = max(round(self.fraction * numel), 1)
        if earlier is not None and (self.mask is not None or int(earlier.sum()) == count):
            on = earlier
        elif self.mask is not None:
            on = self._users_mask(shard, self.mask(shard.name, self._whole(shard).clone()))
        elif self.select == "random":
            on = largest(random_scores(shard, self.seed, 0, self._engine.ranks.device), count)
        else:
            magnitudes = self._whole(shard).abs()
            on = largest(magnitudes, count) if self.select == "largest" else ~largest(magnitudes, numel - count)
        self._set_mask(shard, on, 0)

    def _users_mask(self, shard: Shard, given: Any) -> Tensor:
        wanted = f"`mask` must return a bool tensor that broadcasts to {tuple(shard.shape)} for {shard.name!r}"
        if not isinstance(given, Tensor) or given.dtype != torch.bool:
            raise ValueError(f"{wanted}, and returned a {getattr(given, 'dtype', type(given).__name__)}.")
        try:
            given = given.expand(shard.shape)
        except RuntimeError:
            raise ValueError(f"{wanted}, and returned the shape {tuple(given.shape)}.") from None
        on = given.to(self._engine.ranks.device, torch.uint8).contiguous()
        self._engine.ranks.broadcast([on])
        return on.bool()

    def _after_callbacks(self, trainer: Trainer, pl_module: LightningModule, hook: str) -> None:
        """Copy the masters before the update. Any sooner, the parameters may hold compressed values."""
        super()._after_callbacks(trainer, pl_module, hook)
        if hook != "on_before_optimizer_step":
            return
        shards = [local.shard for masks in self._stepping.values() for local in masks]
        self._engine.view.read_weights(shards)
        # Keep the first copy of a step, since an optimizer such as LBFGS moves the weights between its evaluations.
        held = ((shard, shard.master) for shard in shards if shard not in self._before)
        self._before |= {shard: master.detach().clone() for shard, master in held if master is not None}

    def _after_update(self, trainer: Trainer, optimizer: Optimizer, local: LocalMask) -> None:
        if (master := local.shard.master) is not None:
            local.restore(master, self._before.pop(local.shard))

    def on_after_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer, skipped: Tensor
    ) -> None:
        self._before.clear()  # it is left over from a skipped step
