"""`stoke_fairscale_fsdp`: FairScale's FullyShardedDataParallel. This file holds the settings."""

import math
from typing import Any

from lightning.pytorch import LightningModule

from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.base import Engine
from stoke_lightning.strategies.checks import require
from stoke_lightning.strategies.families.sharding import FullyShardedStrategy
from stoke_lightning.strategies.oss import INSTALL_FAIRSCALE
from stoke_lightning.utils.settings import checked, flag, number


def _factor(name: str, value: Any) -> float | None:
    # FairScale leaves out a division by less.
    return None if value is None else number(name, value, "a finite number from 1 up", lambda x: 1 <= x < math.inf)


class StokeFairScaleFSDPStrategy(FullyShardedStrategy):
    """Weights, gradients and optimizer state are sharded by FairScale's FullyShardedDataParallel.

    Args:
        flatten_parameters: Gather and reduce a unit as one tensor, not as one for each parameter. The shards
            of two equal modules then need not line up, so a moving average of one in the other has to gather them.
        bucket_cap_mb: Send small gradients together, in buckets of this size. With 0 each is reduced alone.
        gradient_predivide_factor: Divides gradients before they are added up. By default about the root of the
            number of ranks, which keeps fp16 gradients in range.
        gradient_postdivide_factor: Divides them afterwards. The product of the two is the number of ranks.
    """

    strategy_name = "stoke_fairscale_fsdp"

    @checked
    def __init__(
        self,
        *,
        flatten_parameters: bool = False,
        bucket_cap_mb: float = 25,
        gradient_predivide_factor: float | None = None,
        gradient_postdivide_factor: float | None = None,
        **kwargs: Any,
    ) -> None:
        require("fairscale", self.strategy_name, INSTALL_FAIRSCALE)
        super().__init__(**kwargs)
        self.flatten_parameters = flag("flatten_parameters", flatten_parameters)
        self.bucket_cap_mb = number("bucket_cap_mb", bucket_cap_mb, "a number from 0 up", lambda x: 0 <= x < math.inf)
        self.predivide = _factor("gradient_predivide_factor", gradient_predivide_factor)
        self.postdivide = _factor("gradient_postdivide_factor", gradient_postdivide_factor)

    def check_devices(self) -> None:
        size, pre, post = self.num_nodes * self.num_processes, self.predivide, self.postdivide
        if max(pre or 1, post or 1) > size or (pre and post and not math.isclose(pre * post, size)):
            raise ValueError(
                f"gradient_predivide_factor={pre} and gradient_postdivide_factor={post} would not give the mean over "
                f"{size} ranks. Pass one factor of at most {size}, and the other follows."
            )

    def make_engine(self, ranks: Ranks, module: LightningModule) -> Engine:
        from stoke_lightning.engines.fairscale_fsdp.engine import FairScaleFSDPEngine

        arguments = {
            "flatten_parameters": self.flatten_parameters,
            "bucket_cap_mb": self.bucket_cap_mb,
            "move_params_to_cpu": self.cpu_offload,
            "gradient_predivide_factor": ranks.size / self.postdivide if self.postdivide else self.predivide,
        }
        return FairScaleFSDPEngine(
            ranks,
            self.unit_options(module),
            reshard_after_forward=self.reshard_after_forward,
            reduce_dtype=self.reduce_dtype,
            arguments=arguments,
            **self.window_settings(module),
        )
