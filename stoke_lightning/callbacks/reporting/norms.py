"""The norms of the whole model's weights and gradients."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from stoke_lightning.callbacks.periodic import SeesGradients
from stoke_lightning.modules.names import plain_name
from stoke_lightning.modules.quantized import is_packed
from stoke_lightning.optim import norms
from stoke_lightning.sharding.shards import Shard
from stoke_lightning.utils.overrides import overriding
from stoke_lightning.utils.patterns import Patterns
from stoke_lightning.utils.settings import checked, flag, norm_order

_TOTAL = "total"


class ComputeNorm(SeesGradients):
    """Logs the norms of the master weights before a step, and of its gradients: unscaled, and before clipping.

    Args:
        every_n_steps: By default the Trainer's `log_every_n_steps`.
        norm_type: The order of the norms; may be `inf`.
        per_layer: Also log each layer's, besides `weight_norm/total` and `grad_norm/total`.
        layers: Patterns of the modules or parameters that are layers. By default each module with its own parameters.
    """

    # These exist while training runs. For the current step, each shard's norm.
    _groups: dict[str, list[Shard]]
    _weights: dict[Shard, float]
    _gradients: dict[Shard, float]

    @checked
    def __init__(
        self,
        every_n_steps: int | None = None,
        *,
        norm_type: float | str = 2.0,
        per_layer: bool = True,
        layers: str | Sequence[str] | None = None,
    ) -> None:
        super().__init__(every_n_steps)
        self.norm_type = norm_order("norm_type", norm_type)
        self.per_layer = flag("per_layer", per_layer)
        self.layers = None if layers is None else Patterns("layers", layers)
        if self.layers is not None and not self.per_layer:
            raise ValueError("`layers` has no effect with per_layer=False. Pass one or the other.")

    def on_enter_train(self, trainer: Trainer, pl_module: LightningModule, stack: ExitStack) -> None:
        super().on_enter_train(trainer, pl_module, stack)
        view = self._engine.view
        groups = {name: [view[param] for param in params] for name, params in self._layers(pl_module).items()}
        groups[_TOTAL] = list(view)
        stack.enter_context(overriding(self, _groups=groups, _weights={}, _gradients={}))

    def _layers(self, root: LightningModule) -> dict[str, list[Tensor]]:
        if not self.per_layer:
            return {}
        found: dict[str, list[Tensor]] = {}
        for name, module in root.named_modules():
            if name and (params := list(module.parameters(recurse=self.layers is not None))):
                found[plain_name(name)] = [*params]
        for name, param in root.named_parameters(recurse=self.layers is not None, remove_duplicate=False):
            found[plain_name(name)] = [param]
        return found if self.layers is None else {name: found[name] for name in self.layers.select(found)}

    def _see_gradients(self, trainer: Trainer, optimizer: Optimizer, scale: Tensor | float) -> None:
        view = self._engine.view
        if not self._weights:
            shards = [s for s in view if (s.dtype.is_floating_point or s.dtype.is_complex) and not is_packed(s.param)]
            self._weights = dict(zip(shards, norms.weight_norms(view, shards, self.norm_type).tolist(), strict=True))
        shards = [shard for shard in view.of(optimizer) if shard.param.requires_grad and shard not in self._gradients]
        each = norms.grad_norms(view, shards, self.norm_type) / scale
        self._gradients.update(zip(shards, each.tolist(), strict=True))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self._weights:
            return
        values = {}
        for kind, each in (("weight_norm", self._weights), ("grad_norm", self._gradients)):
            for name, shards in self._groups.items():
                if parts := [each[shard] for shard in shards if shard in each]:
                    joined = torch.tensor(parts, dtype=torch.float64, device="cpu").norm(self.norm_type)
                    values[f"{kind}/{name}"] = float(joined)
        self._weights, self._gradients = {}, {}
        self._report(trainer, values)
