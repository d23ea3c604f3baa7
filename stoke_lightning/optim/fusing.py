"""Running Adam and AdamW on torch's fused kernel when the user chose no implementation.

It is one pass over memory in place of several, and it can skip a step without the host waiting for the device. (Fused
SGD could too, but a skipped first step leaves its momentum uninitialised.)
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

from stoke_lightning.sharding.shards import ShardView
from stoke_lightning.sharding.tensor import ShardedParameter

_ADAMS = (torch.optim.Adam, torch.optim.AdamW)


def _fusing_devices() -> set[str]:
    """MPS has a kernel too, which cannot skip a step."""
    return set(_get_fused_kernels_supported_devices()) - {"mps"}


def is_fused(optimizer: Optimizer) -> bool:
    return type(optimizer) in _ADAMS and all(group["fused"] for group in optimizer.param_groups)


def can_fuse(optimizer: Optimizer, view: ShardView) -> bool:
    """The answer does not depend on what this rank holds, so all ranks take the same path."""
    if type(optimizer) not in _ADAMS or view.ranks.device.type not in _fusing_devices():
        return False
    for group in optimizer.param_groups:
        if group["fused"] is not None or group["foreach"] is not None or group["capturable"] or group["differentiable"]:
            return False
    return all(
        type(shard.param) in (nn.Parameter, ShardedParameter)
        and shard.param.is_contiguous()
        and (shard.dtype if view.masters else shard.param.dtype) in (torch.float32, torch.float64)
        for shard in view.of(optimizer)
    )


@contextmanager
def fused(optimizer: Optimizer) -> Iterator[None]:
    """For one step, so that the groups, and with them the checkpoint, stay as the user made them."""
    for group in optimizer.param_groups:
        group["fused"] = True
        for param in group["params"]:
            # The CPU kernel walks raw memory, and a user's hook may have assigned a gradient of any layout.
            if param.grad is not None and not param.grad.is_sparse and not param.grad.is_contiguous():
                param.grad = param.grad.contiguous()
            if not param.is_cpu and "step" in (state := optimizer.state.get(param, {})) and state["step"].is_cpu:
                state["step"] = state["step"].to(param.device, torch.float32)
    try:
        yield
    finally:
        for group in optimizer.param_groups:
            group["fused"] = None
