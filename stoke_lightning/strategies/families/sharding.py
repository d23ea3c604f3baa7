"""The bases of the strategies that shard weights: their settings, and how the module is built."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn

from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.base import Engine
from stoke_lightning.engines.units.choice import choose_blocks, is_called
from stoke_lightning.engines.units.engine import UnitEngine
from stoke_lightning.engines.units.policies import Policy
from stoke_lightning.engines.units.recomputing import checkpointed
from stoke_lightning.engines.units.wrapping import UnitOptions
from stoke_lightning.modules.staging import Staging, is_staged
from stoke_lightning.precision.base import StokePrecision
from stoke_lightning.strategies.families.distributed import DistributedStrategy
from stoke_lightning.strategies.stock.fsdp_values import offloads
from stoke_lightning.utils.overrides import overriding
from stoke_lightning.utils.settings import checked, flag, optional_dtype, optional_flag, strings


def _recomputed(wanted: Any, policy: Any) -> bool | Policy:
    """Whether the units are checkpointed, or the policy that chooses the modules that are."""
    if isinstance(wanted, (type, list, tuple, set)):
        chosen: bool | Policy = Policy("activation_checkpointing", wanted)
    else:
        chosen = wanted is not None and flag("activation_checkpointing", wanted)
    if chosen and policy is not None:
        raise ValueError("Both activation_checkpointing and activation_checkpointing_policy are given. Pass one.")
    return chosen if policy is None else Policy("activation_checkpointing_policy", policy)


class ShardingStrategy(DistributedStrategy):
    """Shards weights, and gathers one unit at a time.

    Args:
        units: The modules whose weights are gathered together: classes, class names, or name patterns such as
            "model.layers.*". A pattern takes the outermost modules that it matches. By default the blocks that a
            transformers model names, else the repeated modules.
        auto_wrap_policy: The units as Lightning's `FSDPStrategy` takes them, in place of `units`: a set of classes,
            which includes their subclasses, or a policy of `torch.distributed.fsdp.wrap`.
        activation_checkpointing: Compute each unit's activations again in backward, and do not keep them. Classes mean
            what they do as `activation_checkpointing_policy`.
        activation_checkpointing_policy: Do that for the modules that this policy chooses, whatever the units are.
        gather_weights: With True, a rank holds all weights on its device during evaluation, and in host memory after
            the run. With False it does neither: evaluation gathers one unit at a time, and the weights end up in files.
            By default evaluation gathers one unit at a time, and the weights end up in host memory, unless the model
            was built in `configure_model` or on the meta device.
        staging_dir: Where whole weights lie that a rank may not hold in memory. By default the temporary folder.
        no_sync: Keep whole gradients until the end of an accumulation window: less traffic, and more memory.
    """

    # DeepSpeed's lower stages leave the weights whole.
    shards_weights = True

    @checked
    def __init__(
        self,
        *,
        units: str | Sequence[str] | None = None,
        auto_wrap_policy: set[type[nn.Module]] | Callable[..., bool] | None = None,
        activation_checkpointing: bool | type[nn.Module] | list[type[nn.Module]] | None = False,
        activation_checkpointing_policy: set[type[nn.Module]] | Callable[..., bool] | None = None,
        gather_weights: bool | None = None,
        staging_dir: str | None = None,
        no_sync: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(no_sync=no_sync, **kwargs)
        listed = units if isinstance(units, (list, tuple, set)) else [units]
        named = [unit.__name__ if isinstance(unit, type) else unit for unit in listed]
        self.units: list[str] | Policy | None = None
        if units is not None and auto_wrap_policy is not None:
            raise ValueError("Both units and auto_wrap_policy choose the units. Pass one.")
        if units is not None:
            self.units = [name.strip() for name in strings("units", named)]
        elif auto_wrap_policy is not None:
            self.units = Policy("auto_wrap_policy", auto_wrap_policy)
        self.activation_checkpointing = _recomputed(activation_checkpointing, activation_checkpointing_policy)
        self.gather_weights = optional_flag("gather_weights", gather_weights)
        if staging_dir is not None and not (isinstance(staging_dir, (str, Path)) and os.path.isdir(staging_dir)):
            raise ValueError(f"staging_dir={staging_dir!r} is not valid: pass a folder that exists.")
        self.staging = Staging(None if staging_dir is None else str(staging_dir))

    def blocks(self, module: nn.Module) -> list[nn.Module]:
        return choose_blocks(module, self.units)

    def unit_options(self, module: LightningModule) -> UnitOptions:
        by_default = not any(is_staged(param) for param in module.parameters())
        return UnitOptions(
            self.blocks(module),
            fits_on_device=bool(self.gather_weights),
            fits_on_host=by_default if self.gather_weights is None else self.gather_weights,
            staging=self.staging,
        )

    def make_evaluation_engine(self, ranks: Ranks, module: LightningModule) -> Engine:
        return self.make_engine(ranks, module) if self.shards_weights else super().make_evaluation_engine(ranks, module)

    def prepare_layers(self, ranks: Ranks, until: ExitStack) -> None:
        assert self.lightning_module is not None
        super().prepare_layers(ranks, until)
        for block in self.recomputed_blocks(self.lightning_module):
            forward = partial(checkpointed, block.forward)
            until.enter_context(overriding(block, forward=forward))

    def recomputed_blocks(self, module: LightningModule) -> list[nn.Module]:
        if isinstance(self.activation_checkpointing, Policy):
            return self.activation_checkpointing.select(module, is_called)
        if self.activation_checkpointing and not (blocks := self.blocks(module)):
            raise ValueError(
                "activation_checkpointing=True found no repeated modules to work on. Name them in `units`."
            )
        return blocks if self.activation_checkpointing else []

    # The whole module stays on the host, and out of memory if it is built here.

    def model_to_device(self) -> None:
        if not self.shards_weights:
            super().model_to_device()

    def building(self) -> AbstractContextManager[None]:
        assert self.lightning_module is not None
        return self.staging.building(self.lightning_module) if self.shards_weights else nullcontext()

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        with self.building():
            yield


class FullyShardedStrategy(ShardingStrategy):
    """Weights, gradients and optimizer state are all sharded (ZeRO stage 3).

    Args:
        reshard_after_forward: Free a unit's weights after its forward, and gather them again for backward. By
            default on.
        cpu_offload: Keep the shards of weights, gradients and optimizer state in host memory, and step there. A flag,
            or torch's `CPUOffload`.
        compute_dtype: Run on "bfloat16" or "float16" weights, with fp32 masters.
        reduce_dtype: The type in which gradients are reduced. By default that of the weights. fp32 also sums in it.
        buffer_dtype: The type of floating buffers beside half-precision weights. By default they keep their own.
    """

    wrap_order = UnitEngine.wrap_order

    @checked
    def __init__(
        self,
        *,
        reshard_after_forward: bool | None = None,
        cpu_offload: Any = False,
        compute_dtype: str | torch.dtype | None = None,
        reduce_dtype: str | torch.dtype | None = None,
        buffer_dtype: str | torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.reshard_after_forward = optional_flag("reshard_after_forward", reshard_after_forward) is not False
        self.cpu_offload = offloads(cpu_offload)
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
        types = {name: getattr(self, name) for name in ("compute_dtype", "buffer_dtype", "reduce_dtype")}
        return replace(super().unit_options(module), **types)
