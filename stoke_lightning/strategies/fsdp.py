"""`stoke_fsdp`: fully sharded data parallelism on torch's collectives. This file holds the settings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from stoke_lightning.distributed.mesh import axis_of
from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.base import Engine
from stoke_lightning.engines.fsdp.engine import Axes, FSDPEngine
from stoke_lightning.engines.units.choice import choose_blocks
from stoke_lightning.engines.units.wrapping import UnitOptions
from stoke_lightning.precision.base import StokePrecision
from stoke_lightning.strategies.families.mesh import MeshStrategy
from stoke_lightning.strategies.families.sharding import FullyShardedStrategy
from stoke_lightning.strategies.stock import fsdp_values, keywords
from stoke_lightning.utils.settings import checked, choice, integer, optional_dtype, optional_flag


def _imply(settings: dict[str, Any], name: str, value: Any, asker: str) -> None:
    """One of Lightning's settings, `asker`, stands for this value of one of ours."""
    if settings.get(name) not in (None, value):
        raise ValueError(f"{asker} means {name}={value!r}, which conflicts with {name}={settings[name]!r}. Pass one.")
    settings[name] = value


class StokeFSDPStrategy(FullyShardedStrategy, MeshStrategy):  # type: ignore[misc]
    """Weights, gradients and optimizer state are sharded as by torch's `fully_shard` (FSDP2), on its collectives.

    Args:
        shard_group_size: Hybrid sharding: shard tensors within groups of this many consecutive ranks, such as one
            machine's, and average across the groups. By default all ranks form one group.
        sharding_strategy: As in Lightning, by name or as torch's enum. "FULL_SHARD" is the default. "SHARD_GRAD_OP"
            turns `reshard_after_forward` off, and "NO_SHARD" makes each rank a group. "HYBRID_SHARD" makes each machine
            one, unless `device_mesh` or `shard_group_size` gives the groups; "_HYBRID_SHARD_ZERO2" also does not
            reshard.
        device_mesh: The number of groups and their size, as a pair or as a `DeviceMesh`.
        mixed_precision: torch's `MixedPrecision`, for `compute_dtype`, `reduce_dtype` and `buffer_dtype`.
        state_dict_type: "full" saves a file, and "sharded" a folder, as `StokeCheckpointIO`'s `format` does.
    """

    strategy_name = "stoke_fsdp"
    stock_keywords = keywords.FSDP

    @checked
    def __init__(
        self,
        *,
        shard_group_size: int | None = None,
        sharding_strategy: Any = None,
        device_mesh: Any = None,
        mixed_precision: Any = None,
        state_dict_type: str | None = None,
        **kwargs: Any,
    ) -> None:
        self.sharding_strategy = fsdp_values.sharding_name(sharding_strategy)
        self.mesh_shape = None if device_mesh is None else fsdp_values.mesh_shape(device_mesh)
        self.has_mixed_precision = mixed_precision is not None
        self._add_implied_settings(kwargs, mixed_precision)
        super().__init__(**kwargs)
        size = None if shard_group_size is None else integer("shard_group_size", shard_group_size, 1)
        groups = {"shard_group_size": size}
        if self.mesh_shape is not None:
            _imply(groups, "shard_group_size", self.mesh_shape[1], f"device_mesh={self.mesh_shape}")
        if self.sharding_strategy == "NO_SHARD":
            _imply(groups, "shard_group_size", 1, "sharding_strategy='NO_SHARD'")
        self.shard_group_size = groups["shard_group_size"]
        if state_dict_type is not None:
            is_sharded = choice("state_dict_type", state_dict_type, ("full", "sharded")) == "sharded"
            self.save_with("format", "folder" if is_sharded else "file", f"state_dict_type={state_dict_type!r}")

    def _add_implied_settings(self, settings: dict[str, Any], mixed_precision: Any) -> None:
        if self.sharding_strategy not in (None, "NO_SHARD"):
            name, reshards = "reshard_after_forward", self.sharding_strategy in ("FULL_SHARD", "HYBRID_SHARD")
            settings[name] = optional_flag(name, settings.get(name))
            _imply(settings, name, reshards, f"sharding_strategy={self.sharding_strategy!r}")
        for name, dtype in ({} if mixed_precision is None else fsdp_values.types_of(mixed_precision)).items():
            settings[name] = optional_dtype(name, settings.get(name), ("bfloat16", "float16", "float32"))
            _imply(settings, name, dtype, "mixed_precision")

    def refuses(self, precision: StokePrecision) -> str | None:
        reason = super().refuses(precision)
        if reason and self.has_mixed_precision:
            return f"{reason} The types come from mixed_precision, whose param_dtype is compute_dtype."
        return reason

    def _group_size(self) -> int:
        by_machine = "HYBRID" in (self.sharding_strategy or "")
        return self.shard_group_size or self.num_processes * (1 if by_machine else self.num_nodes)

    def check_devices(self) -> None:
        super().check_devices()
        if self._group_size() > 1 and self._group_size() % self.tensor_parallel:
            raise ValueError(
                f"Weights are sharded in groups of {self._group_size()} ranks, which must be a multiple of "
                f"tensor_parallel={self.tensor_parallel}."
            )
        size = self.num_nodes * self.num_processes
        if self.mesh_shape is not None and self.mesh_shape[0] * self.mesh_shape[1] != size:
            raise ValueError(f"The product of device_mesh={self.mesh_shape} must be the number of ranks, {size}.")
        if self.sharding_strategy in ("FULL_SHARD", "SHARD_GRAD_OP") and self._group_size() != size:
            raise ValueError(
                f"sharding_strategy={self.sharding_strategy!r} shards over all {size} ranks, not in groups of "
                f"{self._group_size()}. Pass 'HYBRID_SHARD', or leave it out."
            )
        if self.shard_group_size is not None and size % self.shard_group_size:
            raise ValueError(f"shard_group_size={self.shard_group_size} must divide the number of ranks, {size}.")

    def named_units(self, module: nn.Module) -> Sequence[nn.Module] | None:
        return None if self.units is None else choose_blocks(module, self.units)

    def recomputed_blocks(self, module: LightningModule) -> list[nn.Module]:
        """On a mesh a block does that itself, so that it keeps only its part of the input."""
        if self.ranks_per_batch == 1:
            return super().recomputed_blocks(module)
        chosen = [] if isinstance(self.activation_checkpointing, bool) else super().recomputed_blocks(module)
        plan = self.plan_for(module)  # a sliced linear layer keeps only its input in any case
        return [each for each in chosen if each not in plan.blocks and each not in plan.styles]

    def unit_options(self, module: LightningModule) -> UnitOptions:
        if self.ranks_per_batch == 1:
            return super().unit_options(module)
        splitting, wanted = self.splitting(module), self.activation_checkpointing
        blocks = splitting.plan.blocks
        recomputed = blocks if wanted is True else super().recomputed_blocks(module)
        return replace(super().unit_options(module), blocks=blocks, splitting=replace(splitting, recomputed=recomputed))

    def make_engine(self, ranks: Ranks, module: LightningModule) -> Engine:
        options, size, axes_of_slices = self.unit_options(module), self._group_size(), None
        if options.splitting is not None and self.tensor_parallel > 1:
            by_slice = options.splitting.mesh.by_slice
            axes_of_slices = self._axes(ranks, by_slice, max(size // self.tensor_parallel, 1))
        return FSDPEngine(
            ranks,
            options,
            axes=self._axes(ranks, torch.arange(ranks.size).view(1, -1), size),
            axes_of_slices=axes_of_slices,
            reshard_after_forward=self.reshard_after_forward,
            cpu_offload=self.cpu_offload,
            **self.window_settings(module),
        )

    def _axes(self, ranks: Ranks, rows: Tensor, size: int) -> Axes:
        """The ranks of a row have the same weights. Each `size` neighbours among them shard those."""

        def make_group(rows: list[list[int]]) -> Any:
            if len(rows) == 1:
                return ranks.group or dist.group.WORLD
            return self.group_settings.subgroup(rows, False, self.on_one_machine)

        grids = rows.reshape(len(rows), -1, size)
        shards, replicas = (axis_of(ranks.rank, its.flatten(0, 1), make_group) for its in (grids, grids.mT))
        return shards, replicas
