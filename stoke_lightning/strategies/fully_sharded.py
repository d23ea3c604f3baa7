"""The settings that both FSDPs have."""

from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningModule

from stoke_lightning.engines.units.engine import UnitEngine
from stoke_lightning.engines.units.wrapping import UnitOptions
from stoke_lightning.precision.base import StokePrecision
from stoke_lightning.strategies.sharding import ShardingStrategy
from stoke_lightning.utils.settings import checked, flag, optional_dtype


class FullyShardedStrategy(ShardingStrategy):
    """Weights, gradients and optimizer state are all sharded (ZeRO stage 3).

    Args:
        reshard_after_forward: Free a unit's weights after its forward, and gather them again for backward.
        cpu_offload: Keep the shards of weights, gradients and optimizer state in host memory, and step there.
        compute_dtype: Run on "bfloat16" or "float16" weights, with fp32 masters.
        reduce_dtype: The type in which gradients are reduced. By default that of the weights.
        buffer_dtype: The type of floating buffers beside half-precision weights. By default that of the weights.
    """

    wrap_order = UnitEngine.wrap_order

    @checked
    def __init__(
        self,
        *,
        reshard_after_forward: bool = True,
        cpu_offload: bool = False,
        compute_dtype: str | torch.dtype | None = None,
        reduce_dtype: str | torch.dtype | None = None,
        buffer_dtype: str | torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.reshard_after_forward = flag("reshard_after_forward", reshard_after_forward)
        self.cpu_offload = flag("cpu_offload", cpu_offload)
        self.compute_dtype = optional_dtype("compute_dtype", compute_dtype, ("bfloat16", "float16"))
        self.reduce_dtype = optional_dtype("reduce_dtype", reduce_dtype, ("bfloat16", "float16", "float32"))
        self.buffer_dtype = optional_dtype("buffer_dtype", buffer_dtype, ("bfloat16", "float16", "float32"))

    def refuses(self, precision: StokePrecision) -> str | None:
        weights, compute = precision.casting.weights, self.compute_dtype
        if compute is not None:
            own_type = weights is not None or precision.name in ("64-true", "16-true", "bf16-true")
            if own_type or precision.autocast_dtype not in (None, compute):
                return f"that precision chooses the type itself. Leave compute_dtype={compute} out."
            if compute == torch.float16 and precision.scaler is None:
                return "compute_dtype=torch.float16 needs loss scaling. Pass precision='stoke_amp'."
        if self.buffer_dtype is not None and weights is None and compute is None:
            return "buffer_dtype applies beside half-precision weights. Pass compute_dtype too, or leave it out."
        return None

    def unit_options(self, module: LightningModule) -> UnitOptions:
        return replace(super().unit_options(module), compute_dtype=self.compute_dtype, buffer_dtype=self.buffer_dtype)
