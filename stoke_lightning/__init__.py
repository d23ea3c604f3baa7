"""Lightning strategies and precisions that give the same weights, checkpoint and numbers on every backend.

Importing the package registers the names, as in `Trainer(strategy="stoke_oss_sddp", precision="stoke_apex")`, with
`lightning.pytorch` and with `pytorch_lightning`. It imports neither.
"""

from typing import TYPE_CHECKING

from stoke_lightning import callbacks, data
from stoke_lightning.checkpoint.convert import export_adapter, export_safetensors, folder_to_file
from stoke_lightning.checkpoint.storage.pretrained import load_safetensors
from stoke_lightning.data import BucketedDistributedSampler
from stoke_lightning.lightnings import exports, importing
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

if TYPE_CHECKING:
    from stoke_lightning._public import *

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

__getattr__, __dir__ = exports.lazy_names(__name__, __all__)
importing.install()
