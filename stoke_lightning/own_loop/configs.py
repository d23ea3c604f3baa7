"""The options and config objects of the original Stoke. `backends.py` says what each field becomes."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypedDict

import torch


class DistributedOptions(Enum):
    """The values of `Stoke(distributed=...)`: the library that reduces gradients over ranks."""

    horovod = "horovod"
    ddp = "ddp"
    deepspeed = "deepspeed"


class FP16Options(Enum):
    """The values of `Stoke(fp16=...)`: the kind of mixed precision."""

    apex_O1 = "apex_O1"
    apex_O2 = "apex_O2"
    amp = "amp"
    deepspeed = "deepspeed"
    bf16 = "bf16"


class HorovodOps(Enum):
    """How Horovod reduces gradients, for `HorovodConfig.op`. `Adasum` is refused."""

    Average = "Average"
    Sum = "Sum"
    Adasum = "Adasum"


class BackendOptions(Enum):
    """Process group backends, for `DDPConfig.backend` and `DeepspeedConfig.dist_backend`."""

    nccl = "nccl"
    mpi = "mpi"
    gloo = "gloo"


class StokeOptimizer(TypedDict):
    """An optimizer's class, and its arguments besides the parameters."""

    optimizer: type[torch.optim.Optimizer]
    optimizer_kwargs: dict[str, Any]


@dataclass
class ClipGradConfig:
    """For `grad_clip`: clamp each gradient element to between `-clip_value` and `clip_value`."""

    clip_value: float


@dataclass
class ClipGradNormConfig:
    """For `grad_clip`: scale the gradients down so that the whole model's norm is at most `max_norm`."""

    max_norm: float
    norm_type: float


@dataclass
class AMPConfig:
    """The dynamic loss scale of `fp16="amp"`. The fields are settings of `StokeAMPPrecision`."""

    backoff_factor: float = 0.5
    growth_factor: float = 2.0
    growth_interval: int = 2000
    init_scale: float = 2.0**16


@dataclass
class ApexConfig:
    """For `fp16="apex_O1"` or `"apex_O2"`: settings of `StokeApexPrecision`. Changing `verbosity` is an error."""

    cast_model_outputs: torch.dtype | str | None = None
    convert_to_sync_batch_norm: bool = False
    max_loss_scale: float = 2.0**24
    min_loss_scale: float | None = None
    scaler_per_loss: bool = False
    verbosity: int = 0


@dataclass
class DDPConfig:
    """For `distributed="ddp"`, also with FairScale. By default the launcher sets `local_rank`, the device `backend`."""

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
    """For `fairscale_oss=True`: settings of `StokeOSSStrategy`. Changing `force_broadcast_object` is an error."""

    broadcast_fp16: bool = False
    force_broadcast_object: bool = False


@dataclass
class FairscaleSDDPConfig:
    """For `fairscale_sddp=True`: settings of `StokeOSSSDDPStrategy`."""

    auto_refresh_trainable: bool = True
    broadcast_buffers: bool = True
    reduce_buffer_size: int | None = None
    reduce_fp16: bool = False
    sync_models_at_startup: bool = True
    warn_on_trainable_params_changed: bool = True


@dataclass
class FairscaleFSDPConfig:
    """For `fairscale_fsdp=True`: settings of `StokeFairScaleFSDPStrategy`, some under FairScale's names."""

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
    """For `distributed="horovod"`: settings of `StokeHorovodStrategy`."""

    compression: bool = False
    convert_to_sync_batch_norm: bool = False
    gradient_predivide_factor: float = 1.0
    op: HorovodOps | str = "Average"
    use_fork_server: bool = False
    find_unused_parameters: bool = False
