"""Lightning strategies and precisions that give the same weights, checkpoint and numbers on every backend.

Importing the package registers the names, as in `Trainer(strategy="stoke_oss_sddp", precision="stoke_apex")`.
"""

from stoke_lightning import callbacks, data, registry
from stoke_lightning.checkpoint.convert import export_adapter, export_safetensors, folder_to_file
from stoke_lightning.checkpoint.storage.pretrained import load_safetensors
from stoke_lightning.data import BucketedDistributedSampler
from stoke_lightning.optim.param_groups import duplicate_params_map, group_optimizer_params
from stoke_lightning.own_loop.configs import (
    AMPConfig,
    ApexConfig,
    BackendOptions,
    ClipGradConfig,
    ClipGradNormConfig,
    DDPConfig,
    DistributedOptions,
    FairscaleFSDPConfig,
    FairscaleOSSConfig,
    FairscaleSDDPConfig,
    FP16Options,
    HorovodConfig,
    HorovodOps,
    StokeOptimizer,
)
from stoke_lightning.own_loop.deepspeed_configs import (
    DeepspeedActivationCheckpointingConfig,
    DeepspeedAIOConfig,
    DeepspeedConfig,
    DeepspeedFlopsConfig,
    DeepspeedFP16Config,
    DeepspeedOffloadOptimizerConfig,
    DeepspeedOffloadParamConfig,
    DeepspeedPLDConfig,
    DeepspeedTensorboardConfig,
    DeepspeedZeROConfig,
    OffloadDevice,
)
from stoke_lightning.own_loop.helpers import ParamNormalize, make_folder, unrolled_print, zero_optimizer_grads
from stoke_lightning.own_loop.stoke import Stoke
from stoke_lightning.precision.amp import StokeAMPPrecision, StokeBF16Precision
from stoke_lightning.precision.apex import StokeApexPrecision
from stoke_lightning.precision.deepspeed import StokeDeepSpeedBF16Precision, StokeDeepSpeedPrecision
from stoke_lightning.precision.fp8 import StokeFP8Precision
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

__all__ = [
    "AMPConfig",
    "ApexConfig",
    "BackendOptions",
    "BucketedDistributedSampler",
    "ClipGradConfig",
    "ClipGradNormConfig",
    "DDPConfig",
    "DeepspeedAIOConfig",
    "DeepspeedActivationCheckpointingConfig",
    "DeepspeedConfig",
    "DeepspeedFP16Config",
    "DeepspeedFlopsConfig",
    "DeepspeedOffloadOptimizerConfig",
    "DeepspeedOffloadParamConfig",
    "DeepspeedPLDConfig",
    "DeepspeedTensorboardConfig",
    "DeepspeedZeROConfig",
    "DistributedOptions",
    "FP16Options",
    "FairscaleFSDPConfig",
    "FairscaleOSSConfig",
    "FairscaleSDDPConfig",
    "HorovodConfig",
    "HorovodOps",
    "OffloadDevice",
    "ParamNormalize",
    "Stoke",
    "StokeAMPPrecision",
    "StokeApexPrecision",
    "StokeBF16Precision",
    "StokeCheckpointIO",
    "StokeDDPStrategy",
    "StokeDPStrategy",
    "StokeDeepSpeedBF16Precision",
    "StokeDeepSpeedPrecision",
    "StokeDeepSpeedStrategy",
    "StokeFP8Precision",
    "StokeFSDPStrategy",
    "StokeFairScaleFSDPStrategy",
    "StokeHorovodStrategy",
    "StokeOSSSDDPStrategy",
    "StokeOSSStrategy",
    "StokeOptimizer",
    "StokePipeStrategy",
    "StokeSingleStrategy",
    "StokeXLAStrategy",
    "callbacks",
    "data",
    "duplicate_params_map",
    "export_adapter",
    "export_safetensors",
    "folder_to_file",
    "full_weights",
    "grad_norm",
    "group_optimizer_params",
    "load_safetensors",
    "make_folder",
    "unrolled_print",
    "weight_norm",
    "zero_optimizer_grads",
]

registry.register()
