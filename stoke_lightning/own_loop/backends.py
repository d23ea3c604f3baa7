"""From the original's flags and config objects to a strategy and a precision.

Each field sets the setting of the same name, unless it is renamed here. An obsolete field is passed on only if it was
changed, so that the strategy or precision raises an error that names its replacement.
"""

import warnings
from dataclasses import fields, is_dataclass
from typing import Any

import torch

from stoke_lightning.own_loop import deepspeed_configs as ds
from stoke_lightning.own_loop.configs import ClipGradNormConfig, DDPConfig, FairscaleFSDPConfig, HorovodConfig
from stoke_lightning.own_loop.launch import Placement
from stoke_lightning.own_loop.status import StokeStatus, spelling
from stoke_lightning.precision.amp import StokeAMPPrecision, StokeBF16Precision
from stoke_lightning.precision.apex import StokeApexPrecision
from stoke_lightning.precision.base import StokePrecision
from stoke_lightning.precision.deepspeed import StokeDeepSpeedPrecision
from stoke_lightning.strategies.base import StokeStrategy
from stoke_lightning.strategies.ddp import StokeDDPStrategy
from stoke_lightning.strategies.deepspeed import StokeDeepSpeedStrategy
from stoke_lightning.strategies.fairscale_fsdp import StokeFairScaleFSDPStrategy
from stoke_lightning.strategies.horovod import StokeHorovodStrategy
from stoke_lightning.strategies.oss import StokeOSSSDDPStrategy, StokeOSSStrategy
from stoke_lightning.strategies.single import StokeSingleStrategy
from stoke_lightning.utils.settings import flag, integer

_SYNC_NORMS = "convert_to_sync_batch_norm"
_DDP_WRAPPER = ("bucket_cap_mb", "gradient_as_bucket_view", "static_graph")


def _changed(config: Any, *but: str) -> dict[str, Any]:
    """The fields that are not at their defaults."""
    defaults = type(config)()
    values = {field.name: spelling(getattr(config, field.name)) for field in fields(config) if field.name not in but}
    return {name: value for name, value in values.items() if value != getattr(defaults, name)}


def _pick(config: Any, *names: str) -> dict[str, Any]:
    return {name: spelling(getattr(config, name)) for name in names}


def _leave_out(config: Any, names: tuple[str, ...], why: str) -> None:
    if changed := [name for name in names if name in _changed(config)]:
        warnings.warn(f"{type(config).__name__}'s {', '.join(changed)} has no effect {why}.", stacklevel=2)


def make_precision(status: StokeStatus) -> StokePrecision:
    if status.amp_config is not None:
        return StokeAMPPrecision(**_changed(status.amp_config))
    if status.apex_config is not None:
        return StokeApexPrecision(str(status.fp16).removeprefix("apex_"), **_changed(status.apex_config, _SYNC_NORMS))
    if status.fp16 == "deepspeed":
        scale = _part(status.deepspeed_config, "fp16", ds.DeepspeedFP16Config) or ds.DeepspeedFP16Config()
        settings = _changed(scale)
        return StokeDeepSpeedPrecision(**settings if "loss_scale" in settings else vars(scale))
    return StokeBF16Precision() if status.fp16 == "bf16" else StokePrecision()


def make_placement(status: StokeStatus) -> Placement:
    configs = (status.apex_config, status.ddp_config, status.horovod_config)
    launch = status.deepspeed_config if status.is_deepspeed else status.ddp_config
    given = getattr(launch, "local_rank", None)
    # Scripts for `torch.distributed.launch` have -1 as its default.
    index = -1 if given is None else integer("local_rank", given, -1)
    return Placement(
        gpu=status.gpu,
        device_index=None if index < 0 else index,
        asks_mpi=flag("auto_mpi_discovery", getattr(launch, "auto_mpi_discovery", status.is_horovod)),
        sync_batchnorm=any(flag(_SYNC_NORMS, getattr(config, _SYNC_NORMS, False)) for config in configs),
    )


def make_strategy(status: StokeStatus) -> StokeStrategy:
    common: dict[str, Any] = {}
    if isinstance(status.grad_clip, ClipGradNormConfig):
        common["clip_norm_type"] = status.grad_clip.norm_type
    if status.distributed is None:
        return StokeSingleStrategy(**common)
    # Each loss then has a backward pass of its own, which need not reach every parameter.
    if flag("scaler_per_loss", getattr(status.apex_config, "scaler_per_loss", False)):
        common["find_unused_parameters"] = True
    if status.horovod_config is not None:
        return StokeHorovodStrategy(**_horovod(status.horovod_config) | common)
    if status.ddp_config is None:
        assert status.deepspeed_config is not None
        if status.fp16 != "deepspeed":
            _leave_out(status.deepspeed_config, ("fp16",), "without fp16='deepspeed'")
        return StokeDeepSpeedStrategy(**_deepspeed(status.deepspeed_config) | common)
    return _on_ddp(status, status.ddp_config, common)


def _on_ddp(status: StokeStatus, ddp: DDPConfig, common: dict[str, Any]) -> StokeStrategy:
    settings = _pick(ddp, "broadcast_buffers", "find_unused_parameters", "init_method", "no_sync") | common
    settings["process_group_backend"] = spelling(ddp.backend)
    if status.oss_config is not None:
        settings |= _changed(status.oss_config)
    if status.sddp_config is None and status.fsdp_config is None:
        return (StokeOSSStrategy if status.oss else StokeDDPStrategy)(**settings, **_pick(ddp, *_DDP_WRAPPER))
    _leave_out(ddp, _DDP_WRAPPER, "where FairScale reduces the gradients")
    if status.fsdp_config is not None:
        return StokeFairScaleFSDPStrategy(**settings, **_fsdp(status.fsdp_config))
    return StokeOSSSDDPStrategy(**settings | _changed(status.sddp_config))


def _fsdp(config: FairscaleFSDPConfig) -> dict[str, Any]:
    settings = _changed(config) | _pick(config, "flatten_parameters")
    offloads = flag("move_params_to_cpu", settings.pop("move_params_to_cpu", False))
    if flag("move_grads_to_cpu", settings.pop("move_grads_to_cpu", offloads)) != offloads:
        raise ValueError(
            "Gradients lie where their weights do. Leave move_grads_to_cpu out, and set move_params_to_cpu."
        )
    if flag("fp32_reduce_scatter", settings.pop("fp32_reduce_scatter", False)):
        settings["reduce_dtype"] = torch.float32
    if settings.get("compute_dtype") == torch.float32:
        del settings["compute_dtype"]
    return settings | {"cpu_offload": offloads}


def _horovod(config: HorovodConfig) -> dict[str, Any]:
    return _changed(config, _SYNC_NORMS) | _pick(config, "find_unused_parameters")


def _deepspeed(config: ds.DeepspeedConfig) -> dict[str, Any]:
    zero = _part(config, "zero_optimization", ds.DeepspeedZeROConfig) or ds.DeepspeedZeROConfig()
    _leave_out(config, ("disable_allgather",), "here")
    unused = ("allgather_partitions", "grad_hook", "legacy_stage1")
    _leave_out(zero, unused, "here")
    stage = integer("stage", zero.stage, 0, 3)
    section = _changed(zero, *unused, "ignore_unused_parameters")
    section |= _pick(zero, "contiguous_gradients", "overlap_comm") if stage else {}
    for name, kind in (
        ("offload_optimizer", ds.DeepspeedOffloadOptimizerConfig),
        ("offload_param", ds.DeepspeedOffloadParamConfig),
    ):
        if (offload := _part(zero, name, kind)) is not None:
            _leave_out(offload, ("pipeline",), "here")
            section[name] = _changed(offload, "pipeline") | _pick(offload, "device")

    elsewhere = ("auto_mpi_discovery", "disable_allgather", "dist_backend", "fp16", "init_method", "verbose")
    given = _changed(config, *elsewhere)
    given = {name: _changed(value) if is_dataclass(value) else value for name, value in given.items()}
    given = {name: value for name, value in given.items() if value is not None} | {"zero_optimization": section}
    if flag("fp32_allreduce", given.pop("fp32_allreduce", False)):
        given["communication_data_type"] = "fp32"
    return {
        "main_port": given.pop("distributed_port", None),
        "flops_profiler": given.pop("flops_profiler", None),
        "config": given,
        "process_group_backend": spelling(config.dist_backend),
        "init_method": config.init_method,
        "find_unused_parameters": zero.ignore_unused_parameters,
    }


def _part(config: Any, name: str, kind: type) -> Any:
    value = getattr(config, name)
    if not (value is None or isinstance(value, kind)):
        raise TypeError(f"{type(config).__name__}.{name} must be a {kind.__name__}, and is a {type(value).__name__}.")
    return value
