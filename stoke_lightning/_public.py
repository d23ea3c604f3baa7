"""The public names that need a Lightning. Importing this registers our strategies and precisions with it."""

from stoke_lightning.callbacks import (
    _public as _callbacks,  # LightningCLI finds a class by its bare name once it exists
)
from stoke_lightning.own_loop.stoke import Stoke
from stoke_lightning.precision.amp import StokeAMPPrecision, StokeBF16Precision
from stoke_lightning.precision.apex import StokeApexPrecision
from stoke_lightning.precision.deepspeed import StokeDeepSpeedBF16Precision, StokeDeepSpeedPrecision
from stoke_lightning.precision.fp8 import StokeFP8Precision
from stoke_lightning.registry import register
from stoke_lightning.strategies.ddp import StokeDDPStrategy
from stoke_lightning.strategies.deepspeed import StokeDeepSpeedStrategy
from stoke_lightning.strategies.dp import StokeDPStrategy
from stoke_lightning.strategies.fairscale_fsdp import StokeFairScaleFSDPStrategy
from stoke_lightning.strategies.fsdp import StokeFSDPStrategy
from stoke_lightning.strategies.horovod import StokeHorovodStrategy
from stoke_lightning.strategies.oss import StokeOSSSDDPStrategy, StokeOSSStrategy
from stoke_lightning.strategies.pipe import StokePipeStrategy
from stoke_lightning.strategies.single import StokeSingleStrategy
from stoke_lightning.strategies.xla import StokeXLAStrategy
from stoke_lightning.trainer.checkpoint_io import StokeCheckpointIO
from stoke_lightning.whole_model.gradients import grad_norm
from stoke_lightning.whole_model.weights import full_weights, weight_norm

register()
