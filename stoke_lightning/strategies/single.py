"""`stoke_single`: one CPU, CUDA or MPS device, with the default engine."""

from stoke_lightning.strategies.base import StokeStrategy
from stoke_lightning.strategies.families.one_process import OneProcessStrategy


class StokeSingleStrategy(OneProcessStrategy):
    """One device, chosen by the Trainer's `accelerator` and `devices`.

    Args:
        clip_norm_type: The order of the norm that `gradient_clip_val` limits; may be `inf`.
        fuse_optimizer: Run Adam and AdamW on torch's fused kernel, unless the optimizer names an implementation.
        compile: Run each block through `torch.compile`. True, or a dict of its arguments.
    """

    strategy_name = "stoke_single"

    # On one device evaluation needs no engine, whatever a subclass trains with.
    make_evaluation_engine = StokeStrategy.make_evaluation_engine

    def choose_devices(self, given: list[int] | str | int) -> list[int] | str | int:
        return 1 if given == "auto" else given

    def check_devices(self) -> None:
        if len(self.parallel_devices) > 1 or self.num_nodes > 1:
            raise ValueError(
                f"strategy='stoke_single' runs on one device, and the Trainer was given devices="
                f"{len(self.parallel_devices)}, num_nodes={self.num_nodes}. Pass devices=1, or strategy='stoke_ddp'."
            )
