"""Lightning strategies and precisions that give the same weights, checkpoint and numbers on every backend.

Importing the package registers the names, as in `Trainer(strategy="stoke_oss_sddp", precision="stoke_apex")`.
"""

from stoke_lightning import callbacks, registry
from stoke_lightning.checkpoint.convert import export_safetensors, folder_to_file
from stoke_lightning.checkpoint.plugin import StokeCheckpointIO
from stoke_lightning.gradients import grad_norm
from stoke_lightning.precision.amp import StokeAMPPrecision, StokeBF16Precision
from stoke_lightning.precision.apex import StokeApexPrecision
from stoke_lightning.precision.deepspeed import StokeDeepSpeedBF16Precision, StokeDeepSpeedPrecision
from stoke_lightning.strategies.ddp import StokeDDPStrategy
from stoke_lightning.strategies.deepspeed import StokeDeepSpeedStrategy
from stoke_lightning.strategies.fairscale_fsdp import StokeFairScaleFSDPStrategy
from stoke_lightning.strategies.fsdp import StokeFSDPStrategy
from stoke_lightning.strategies.horovod import StokeHorovodStrategy
from stoke_lightning.strategies.oss import StokeOSSSDDPStrategy, StokeOSSStrategy
from stoke_lightning.strategies.single import StokeSingleStrategy
from stoke_lightning.weights import full_weights

__all__ = [
    "StokeAMPPrecision",
    "StokeApexPrecision",
    "StokeBF16Precision",
    "StokeCheckpointIO",
    "StokeDDPStrategy",
    "StokeDeepSpeedBF16Precision",
    "StokeDeepSpeedPrecision",
    "StokeDeepSpeedStrategy",
    "StokeFSDPStrategy",
    "StokeFairScaleFSDPStrategy",
    "StokeHorovodStrategy",
    "StokeOSSSDDPStrategy",
    "StokeOSSStrategy",
    "StokeSingleStrategy",
    "callbacks",
    "export_safetensors",
    "folder_to_file",
    "full_weights",
    "grad_norm",
]

registry.register()
