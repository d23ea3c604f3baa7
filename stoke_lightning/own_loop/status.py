"""The flags of a `Stoke` object, checked."""

from collections.abc import Sequence
from enum import Enum
from typing import Any, TypeVar

import torch

from stoke_lightning.own_loop import configs as c
from stoke_lightning.own_loop.deepspeed_configs import DeepspeedConfig
from stoke_lightning.utils.settings import choice, flag, integer, norm_order, positive

T = TypeVar("T")

_CONFIGS = (
    *(c.AMPConfig, c.ApexConfig, c.DDPConfig, DeepspeedConfig, c.HorovodConfig),
    *(c.FairscaleOSSConfig, c.FairscaleSDDPConfig, c.FairscaleFSDPConfig),
)


def spelling(value: Any) -> Any:
    return value.value if isinstance(value, Enum) else value


def _option(name: str, value: Any, options: type[Enum]) -> str | None:
    return None if value is None else choice(name, spelling(value), [option.value for option in options])


class StokeStatus:
    def __init__(
        self,
        *,
        batch_size: Any,
        grad_accum: Any,
        grad_clip: Any,
        gpu: Any,
        fp16: Any,
        distributed: Any,
        sharding: tuple[Any, Any, Any],
        configs: Any,
    ) -> None:
        self.batch_size = integer("batch_size_per_device", batch_size, 1)
        self.grad_accum = integer("grad_accum_steps", 1 if grad_accum is None else grad_accum, 1)
        self.grad_clip = _checked_clip(grad_clip)
        self.gpu = flag("gpu", gpu)
        self.cuda = torch.cuda.is_available()
        self.nccl = torch.distributed.is_available() and torch.distributed.is_nccl_available()
        self.fp16 = _option("fp16", fp16, c.FP16Options)
        self.distributed = _option("distributed", distributed, c.DistributedOptions)
        names = ("fairscale_oss", "fairscale_sddp", "fairscale_fsdp")
        self.oss, self.sharded, self.fully_sharded = map(flag, names, sharding)
        self.world_size = 1
        self._check_combination()

        self.is_amp, self.is_apex = self.fp16 == "amp", self.fp16 in ("apex_O1", "apex_O2")
        self.is_ddp, self.is_horovod = self.distributed == "ddp", self.distributed == "horovod"
        self.is_deepspeed = self.distributed == "deepspeed"
        # A script may list the configs of all backends, and choose by the flags.
        self._given = _by_type(configs)
        self.amp_config = self.config(c.AMPConfig, self.is_amp)
        self.apex_config = self.config(c.ApexConfig, self.is_apex)
        self.ddp_config = self.config(c.DDPConfig, self.is_ddp)
        self.deepspeed_config = self.config(DeepspeedConfig, self.is_deepspeed or self.fp16 == "deepspeed")
        self.oss_config = self.config(c.FairscaleOSSConfig, self.oss)
        self.sddp_config = self.config(c.FairscaleSDDPConfig, self.sharded)
        self.fsdp_config = self.config(c.FairscaleFSDPConfig, self.fully_sharded)
        self.horovod_config = self.config(c.HorovodConfig, self.is_horovod)

    def config(self, kind: type[T], used: bool) -> T | None:
        return (self._given.get(kind) or kind()) if used else None

    def _check_combination(self) -> None:
        if self.gpu and not torch.accelerator.is_available():
            raise ValueError(f"gpu=True, and torch {torch.__version__} sees no GPU. Pass gpu=False.")
        if (self.oss or self.sharded or self.fully_sharded) and self.distributed != "ddp":
            raise ValueError(f"The fairscale flags need distributed='ddp', and it is {self.distributed!r}.")
        if self.fully_sharded and (self.oss or self.sharded):
            raise ValueError("fairscale_fsdp=True shards everything. Leave fairscale_oss and fairscale_sddp out.")
        if self.sharded and not self.oss:
            raise ValueError("fairscale_sddp=True sends each gradient to its OSS owner. Pass fairscale_oss=True too.")

    @property
    def effective_batch_size(self) -> int:
        return self.batch_size * self.grad_accum * self.world_size

    @property
    def zero(self) -> int | None:
        if not self.is_deepspeed or self.deepspeed_config is None:
            return None
        return int(getattr(self.deepspeed_config.zero_optimization, "stage", 0))

    @property
    def status(self) -> dict[str, Any]:
        names = ("cuda", "nccl", "gpu", "fp16", "distributed", "oss", "sharded", "fully_sharded", "zero", "world_size")
        return {name: getattr(self, name) for name in (*names, "batch_size", "grad_accum", "grad_clip")}

    def __repr__(self) -> str:
        entries = self.status | {"effective_batch_size": self.effective_batch_size}
        return ", ".join(f"{name}={value!r}" for name, value in entries.items())


def _checked_clip(clip: Any) -> c.ClipGradConfig | c.ClipGradNormConfig | None:
    if isinstance(clip, c.ClipGradConfig):
        return c.ClipGradConfig(positive("clip_value", clip.clip_value))
    if isinstance(clip, c.ClipGradNormConfig):
        return c.ClipGradNormConfig(positive("max_norm", clip.max_norm), norm_order("norm_type", clip.norm_type))
    if clip is not None:
        raise TypeError(f"grad_clip must be a ClipGradConfig or a ClipGradNormConfig, and is a {type(clip).__name__}.")
    return None


def _by_type(configs: Any) -> dict[type, Any]:
    found: dict[type, Any] = {}
    for config in () if configs is None else configs if isinstance(configs, Sequence) else [configs]:
        kind = next((kind for kind in _CONFIGS if isinstance(config, kind)), None)
        if kind is None:
            raise TypeError(
                f"configs holds {config!r}. It takes objects of: {', '.join(k.__name__ for k in _CONFIGS)}."
            )
        if found.setdefault(kind, config) is not config:
            raise ValueError(f"configs holds two of {kind.__name__}. Pass one.")
    return found
