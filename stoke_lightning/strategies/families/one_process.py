"""The base of the strategies that drive their devices from one process."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import LayerSync
from lightning.pytorch.strategies import SingleDeviceStrategy

from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.base import Engine
from stoke_lightning.engines.compiling import compile_arguments
from stoke_lightning.strategies.base import StokeStrategy
from stoke_lightning.strategies.checks import parse_step_options
from stoke_lightning.utils.settings import checked


class OneProcessStrategy(StokeStrategy, SingleDeviceStrategy):
    """To Lightning it is one rank on the first device, where batches arrive and results are wanted.

    Args:
        clip_norm_type: The order of the norm that `gradient_clip_val` limits; may be `inf`.
        fuse_optimizer: Run Adam and AdamW on torch's fused kernel, unless the optimizer names an implementation.
        compile: Run each block through `torch.compile`. True, or a dict of its arguments.
    """

    @checked
    def __init__(
        self, *, clip_norm_type: float | str = 2.0, fuse_optimizer: bool = True, compile: bool | dict[str, Any] = False
    ) -> None:
        super().__init__()
        self.step_options = parse_step_options(clip_norm_type, fuse_optimizer)
        self.compile_arguments = compile_arguments(compile)
        # The Trainer fills these in, for any strategy that has them.
        self.parallel_devices: list[torch.device] = []
        self.num_nodes = 1
        self._layer_sync: LayerSync | None = None

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[0] if self.parallel_devices else torch.device("cpu")

    @property
    def own_devices(self) -> list[torch.device]:
        return list(dict.fromkeys(self.parallel_devices))

    def check_devices(self) -> None:
        if self.num_nodes > 1:
            raise ValueError(
                f"strategy={self.strategy_name!r} runs in one process, and the Trainer was given num_nodes="
                f"{self.num_nodes}. Pass num_nodes=1, or strategy='stoke_ddp' or 'stoke_fsdp'."
            )

    def make_evaluation_engine(self, ranks: Ranks, module: LightningModule) -> Engine:
        return self.make_engine(ranks, module)
