"""`stoke_oss` and `stoke_oss_sddp`: FairScale's sharded optimizer state and sharded gradients.

This file holds the settings. The other files import FairScale, and are imported when a run starts.
"""

from typing import Any

from lightning.pytorch import LightningModule

from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.base import Engine
from stoke_lightning.precision.base import StokePrecision
from stoke_lightning.strategies.checks import require
from stoke_lightning.strategies.ddp import WithDDPSettings
from stoke_lightning.strategies.families.distributed import DistributedStrategy
from stoke_lightning.utils.settings import checked, flag, integer

INSTALL_FAIRSCALE = "pip install fairscale==0.4.13"
_ROUNDED = "broadcast_fp16=True rounds them"


def _refuse_fp16_transfer(precision: StokePrecision, **settings: bool) -> str | None:
    for name, wanted in settings.items():
        if wanted and precision.name == "bf16-true":
            return f"{name}=True saves nothing on bf16 tensors, and may overflow them. Leave it out."
    return None


class StokeOSSStrategy(WithDDPSettings):
    """Each parameter's optimizer state and master weight lie on one rank (ZeRO stage 1). DDP averages the gradients.

    Args:
        broadcast_fp16: Send updated weights as fp16. Forward then sees rounded weights; their owner keeps exact ones.
    """

    strategy_name = "stoke_oss"

    @checked
    def __init__(self, *, broadcast_fp16: bool = False, **kwargs: Any) -> None:
        require("fairscale", self.strategy_name, INSTALL_FAIRSCALE)
        super().__init__(**kwargs)
        self.broadcast_fp16 = flag("broadcast_fp16", broadcast_fp16)

    def refuses(self, precision: StokePrecision) -> str | None:
        return _refuse_fp16_transfer(precision, broadcast_fp16=self.broadcast_fp16)

    def hides_weights(self) -> str | None:
        return _ROUNDED if self.broadcast_fp16 else super().hides_weights()

    def make_engine(self, ranks: Ranks, module: LightningModule) -> Engine:
        from stoke_lightning.engines.oss.engines import OSSEngine

        return OSSEngine(ranks, broadcast_fp16=self.broadcast_fp16, **self.engine_settings(module))


class StokeOSSSDDPStrategy(DistributedStrategy):
    """As `stoke_oss`, and each gradient is reduced to its owner alone (ZeRO stage 2).

    Args:
        broadcast_fp16: Send updated weights as fp16. Forward then sees rounded weights; their owner keeps exact ones.
        reduce_buffer_size: Send small gradients together, in a buffer of this many elements for each rank. By default
            it holds those of up to 16,384 elements, such as biases and norms.
        reduce_fp16: Send gradients as fp16.
        sync_models_at_startup: Start every rank from the weights and buffers of rank 0.
        auto_refresh_trainable: Take in parameters that are unfrozen during the run. Without it that is an error.
        warn_on_trainable_params_changed: Warn when that happens.
    """

    strategy_name = "stoke_oss_sddp"
    wrap_order = ("cast", "optimizer", "model")

    @checked
    def __init__(
        self,
        *,
        broadcast_fp16: bool = False,
        reduce_buffer_size: int | None = None,
        reduce_fp16: bool = False,
        sync_models_at_startup: bool = True,
        auto_refresh_trainable: bool = True,
        warn_on_trainable_params_changed: bool = True,
        **kwargs: Any,
    ) -> None:
        require("fairscale", self.strategy_name, INSTALL_FAIRSCALE)
        super().__init__(**kwargs)
        self.broadcast_fp16 = flag("broadcast_fp16", broadcast_fp16)
        self.reduce_buffer_size = reduce_buffer_size
        if reduce_buffer_size is not None:
            self.reduce_buffer_size = integer("reduce_buffer_size", reduce_buffer_size, 0)
        self.reduce_fp16 = flag("reduce_fp16", reduce_fp16)
        self.sync_models_at_startup = flag("sync_models_at_startup", sync_models_at_startup)
        self.auto_refresh_trainable = flag("auto_refresh_trainable", auto_refresh_trainable)
        self.warn_on_trainable_params_changed = flag(
            "warn_on_trainable_params_changed", warn_on_trainable_params_changed
        )
        if self.reduce_fp16 and self.reduce_buffer_size:
            raise ValueError(
                f"FairScale ignores reduce_fp16=True when reduce_buffer_size={reduce_buffer_size!r}. Pass "
                "reduce_buffer_size=0, or leave reduce_fp16 out."
            )

    def refuses(self, precision: StokePrecision) -> str | None:
        return _refuse_fp16_transfer(precision, broadcast_fp16=self.broadcast_fp16, reduce_fp16=self.reduce_fp16)

    def hides_weights(self) -> str | None:
        return _ROUNDED if self.broadcast_fp16 else super().hides_weights()

    def make_engine(self, ranks: Ranks, module: LightningModule) -> Engine:
        from stoke_lightning.engines.oss.engines import SDDPEngine

        return SDDPEngine(
            ranks,
            broadcast_fp16=self.broadcast_fp16,
            broadcast_at_start=self.sync_models_at_startup,
            arguments={"reduce_buffer_size": self.reduce_buffer_size, "reduce_fp16": self.reduce_fp16},
            allow_unfreezing=self.auto_refresh_trainable,
            warn_on_unfreezing=self.warn_on_trainable_params_changed,
            **self.window_settings(module),
        )
