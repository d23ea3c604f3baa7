"""`stoke_single`: one CPU, CUDA or MPS device, with the default engine."""

import torch
from lightning.pytorch.strategies import SingleDeviceStrategy

from stoke_lightning._settings import checked
from stoke_lightning.strategies.base import StokeStrategy, parse_step_options


class StokeSingleStrategy(StokeStrategy, SingleDeviceStrategy):
    """One device, chosen by the Trainer's `accelerator` and `devices`.

    Args:
        clip_norm_type: The order of the norm that `gradient_clip_val` limits; may be `inf`.
        fuse_optimizer: Run Adam and AdamW on torch's fused kernel, unless the optimizer names an implementation.
    """

    strategy_name = "stoke_single"

    @checked
    def __init__(self, *, clip_norm_type: float | str = 2.0, fuse_optimizer: bool = True) -> None:
        super().__init__()
        self.step_options = parse_step_options(clip_norm_type, fuse_optimizer)
        # The Trainer fills these in, for any strategy that has them.
        self.parallel_devices: list[torch.device] = []
        self.num_nodes = 1

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[0] if self.parallel_devices else torch.device("cpu")

    def choose_devices(self, given: list[int] | str | int) -> list[int] | str | int:
        return 1 if given == "auto" else given

    def check_devices(self) -> None:
        if len(self.parallel_devices) > 1 or self.num_nodes > 1:
            raise ValueError(
                f"strategy='stoke_single' runs on one device, and the Trainer was given devices="
                f"{len(self.parallel_devices)}, num_nodes={self.num_nodes}. Pass devices=1, or strategy='stoke_ddp'."
            )
