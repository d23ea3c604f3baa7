"""`stoke_fsdp`: torch's `fully_shard`. This file holds the settings."""

from typing import Any

from lightning.pytorch import LightningModule

from stoke_lightning.distributed.loopback import on_loopback
from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.base import Engine
from stoke_lightning.strategies.sharding import FullyShardedStrategy
from stoke_lightning.utils.settings import checked, integer


class StokeFSDPStrategy(FullyShardedStrategy):
    """Weights, gradients and optimizer state are sharded by torch's `fully_shard` (FSDP2).

    Args:
        shard_group_size: Hybrid sharding: shard tensors within groups of this many consecutive ranks, such as one
            machine's, and average across the groups. By default all ranks form one group.
    """

    strategy_name = "stoke_fsdp"

    @checked
    def __init__(self, *, shard_group_size: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shard_group_size = None if shard_group_size is None else integer("shard_group_size", shard_group_size, 1)

    def check_devices(self) -> None:
        size = self.num_nodes * self.num_processes
        if self.shard_group_size is not None and size % self.shard_group_size:
            raise ValueError(f"shard_group_size={self.shard_group_size} must divide the number of ranks, {size}.")

    def make_engine(self, ranks: Ranks, module: LightningModule) -> Engine:
        from stoke_lightning.engines.fsdp.engine import FSDPEngine, make_mesh

        with on_loopback(self.on_one_machine):
            mesh = make_mesh(ranks, self.shard_group_size or ranks.size, self.group_settings.timeout)
        return FSDPEngine(
            ranks,
            self.unit_options(module),
            mesh=mesh,
            reshard_after_forward=self.reshard_after_forward,
            cpu_offload=self.cpu_offload,
            reduce_dtype=self.reduce_dtype,
            **self.window_settings(module),
        )
