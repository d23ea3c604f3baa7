"""Importing and starting DeepSpeed, without its side effects."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stoke_lightning.utils.overrides import environment

# DeepSpeed's defaults are 5e8 for the buckets, which it allocates, and 1e9 for the reuse distance, with which a smaller
# model stays gathered as a whole.
_BUCKET = 2**23
_STAGE_3_DEFAULTS = {"stage3_prefetch_bucket_size": _BUCKET, "stage3_max_reuse_distance": 0}
# The keys of a config that DeepSpeed's engine gets. The Trainer and the shared step look after the others.
_PASSED_ON = ("communication_data_type", "prescale_gradients", "gradient_predivide_factor", "dump_state")
_TYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def choose_accelerator(device: torch.device) -> None:
    """DeepSpeed would take a GPU whenever there is one."""
    with environment({"DS_ACCELERATOR": device.type}):
        import deepspeed
        from deepspeed.accelerator import get_accelerator, set_accelerator
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

    class AnyCPU(CPU_Accelerator):
        def is_fp16_supported(self) -> bool:
            return True  # torch emulates it where the processor has none

        def device_count(self) -> int:
            return 1  # it would run `numactl` in every backward

        def pin_memory(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return tensor

    if device.type == "cpu":
        set_accelerator(AnyCPU())
        # Or its first start compiles an all-reduce over shared memory, for minutes.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    elif get_accelerator().device_name() != device.type:
        from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator

        set_accelerator(CUDA_Accelerator())


def engine_config(config: dict[str, Any], dtype: torch.dtype, numel: int) -> dict[str, Any]:
    """For one of DeepSpeed's engines, which takes parameters of one type."""
    if dtype not in _TYPE_NAMES:
        raise ValueError(f"DeepSpeed cannot send {dtype} gradients. Use strategy='stoke_oss_sddp'.")
    zero = deepcopy(config["zero_optimization"])
    zero["reduce_bucket_size"] = min(zero.get("reduce_bucket_size", _BUCKET), max(numel, 1))
    if zero["stage"] == 3:
        # That one replaces `torch.nn.functional.linear` for the whole process.
        zero = _STAGE_3_DEFAULTS | zero | {"memory_efficient_linear": False, "override_module_apply": False}
    return {
        "communication_data_type": _TYPE_NAMES[dtype],
        **{key: config[key] for key in _PASSED_ON if key in config},
        "zero_optimization": zero,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "fp16": {"enabled": dtype == torch.float16 and zero["stage"] > 0, "loss_scale": 1.0},
        "bf16": {"enabled": dtype == torch.bfloat16 and zero["stage"] > 0},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


@contextmanager
def starting(device: torch.device) -> Iterator[None]:
    import deepspeed
    from deepspeed.utils import groups, logger

    level = logger.level
    logger.setLevel(max(level, logging.ERROR))  # it warns of the optimizer that it is given, which never steps
    try:
        # It reads the device from there, and not every launcher sets it.
        with environment({"LOCAL_RANK": str(device.index or 0)}):
            deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False)
            groups._WORLD_GROUP = dist.group.WORLD  # a copy would have neither our timeout nor our network interface
            yield
    finally:
        logger.setLevel(level)


def start_engine(module: nn.Module, config: dict[str, Any], device: torch.device, until: ExitStack) -> Any:
    """The optimizer only tells ZeRO what to lay out. Its hooks go, since we say when a gradient is sent."""
    from deepspeed import DeepSpeedConfig, DeepSpeedEngine

    class Started(DeepSpeedEngine):
        def _broadcast_model(self) -> None:
            """Ranks agree already, and it fails on 0-d and channels-last parameters."""

        def __del__(self) -> None:
            """It is destroyed with its run. DeepSpeed would do that again, and wait for the device, in a later step."""

    trained = [param for param in module.parameters() if param.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=0.0) if trained and config["zero_optimization"]["stage"] else None
    with starting(device):
        engine = Started(None, module, optimizer, config=config, config_class=DeepSpeedConfig(config))
    until.callback(engine.destroy)
    if optimizer is not None:
        engine.set_gradient_accumulation_boundary(True)  # each backward gives a result, and windows are added up here
        for hook in engine.optimizer._grad_acc_hooks:
            hook.remove()
    return engine


def drop(partition: Tensor) -> None:
    """Free one of ZeRO's fp32 copies, where the weights are their own masters."""
    partition.untyped_storage().resize_(0)
    partition.data = partition.new_empty(0)
