"""The options and config objects of the original Stoke. `backends.py` says what each field becomes."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypedDict

import torch


class DistributedOptions(Enum):
    horovod = "horovod"
    ddp = "ddp"
    deepspeed = "deepspeed"


class FP16Options(Enum):
    apex_O1 = "apex_O1"
    apex_O2 = "apex_O2"
    amp = "amp"
    deepspeed = "deepspeed"
    bf16 = "bf16"


class HorovodOps(Enum):
    Average = "Average"
    Sum = "Sum"
    Adasum = "Adasum"


class BackendOptions(Enum):
    nccl = "nccl"
    mpi = "mpi"
    gloo = "gloo"


class StokeOptimizer(TypedDict):
    """An optimizer's class, and its arguments besides the parameters."""

    optimizer: type[torch.optim.Optimizer]
    optimizer_kwargs: dict[str, Any]


@dataclass
class ClipGradConfig:
    clip_value: float


@dataclass
class ClipGradNormConfig:
    max_norm: float
    norm_type: float


@dataclass
class AMPConfig:
    backoff_factor: float = 0.5
    growth_factor: float = 2.0
    growth_interval: int = 2000
    init_scale: float = 2.0**16


@dataclass
class ApexConfig:
    cast_model_outputs: torch.dtype | str | None = None
    convert_to_sync_batch_norm: bool = False
    max_loss_scale: float = 2.0**24
    min_loss_scale: float | None = None
    scaler_per_loss: bool = False
    verbosity: int = 0


@dataclass
class DDPConfig:
    local_rank: int | None = None
    auto_mpi_discovery: bool = False
    convert_to_sync_batch_norm: bool = False
    backend: BackendOptions | str | None = None
    broadcast_buffers: bool = True
    bucket_cap_mb: float = 25
    find_unused_parameters: bool = False
    gradient_as_bucket_view: bool = False
    init_method: str = "env://"
    no_sync: bool = True
    static_graph: bool = False


@dataclass
class FairscaleOSSConfig:
    broadcast_fp16: bool = False
    force_broadcast_object: bool = False


@dataclass
class FairscaleSDDPConfig:
    auto_refresh_trainable: bool = True
    broadcast_buffers: bool = True
    reduce_buffer_size: int = 0
    reduce_fp16: bool = False
    sync_models_at_startup: bool = True
    warn_on_trainable_params_changed: bool = True


@dataclass
class FairscaleFSDPConfig:
    bucket_cap_mb: float = 25
    buffer_dtype: torch.dtype | str | None = None
    clear_autocast_cache: bool = False
    compute_dtype: torch.dtype | str | None = None
    disable_reshard_on_root: bool = True
    flatten_parameters: bool = True
    force_input_to_fp32: bool = False
    fp32_reduce_scatter: bool = False
    gradient_predivide_factor: float | None = None
    gradient_postdivide_factor: float | None = None
    move_grads_to_cpu: bool | None = None
    move_params_to_cpu: bool = False
    no_broadcast_optim_state: bool = False
    reshard_after_forward: bool = True
    verbose: bool = False
    units: str | Sequence[str] | None = None


@dataclass
class HorovodConfig:
    compression: bool = False
    convert_to_sync_batch_norm: bool = False
    gradient_predivide_factor: float = 1.0
    op: HorovodOps | str = "Average"
    use_fork_server: bool = False
    find_unused_parameters: bool = False
