"""Norms and clipping of the whole model's gradient, wherever its parts lie."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stoke_lightning.core.casting import HALF_TYPES
from stoke_lightning.core.shards import Shard, ShardView, gradients


def grad_norm(view: ShardView, shards: Sequence[Shard], order: float) -> Tensor:
    """The norm of the shards' gradients, taken as one vector. Every rank must call it, and gets the same value."""
    counted = shards if view.whole_gradients else [shard for shard in shards if view.counts_here(shard)]
    # The type must not depend on what this rank happens to hold.
    dtype = torch.float64 if any(shard.dtype == torch.float64 for shard in shards) else torch.float32
    norm = _local_norm(gradients(counted), order, dtype, view.ranks.device)
    if view.whole_gradients:
        return norm
    # Each rank fills one slot. Summing powers could overflow, and a MAX reduction may drop a NaN.
    norms = norm.new_zeros(view.ranks.size)
    norms[view.ranks.rank] = norm
    return torch.linalg.vector_norm(view.ranks.all_reduce(norms), order)


def _local_norm(tensors: list[Tensor], order: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    half = [tensor for tensor in tensors if tensor.dtype in HALF_TYPES]
    full = [tensor for tensor in tensors if tensor.dtype not in HALF_TYPES]
    norms = [*torch._foreach_norm(full, order)] if full else []
    if half:
        norms += torch._foreach_norm(half, order, dtype=torch.float32)  # the norm itself may not fit in fp16
    if not norms:
        return torch.zeros((), dtype=dtype, device=device)
    return torch.linalg.vector_norm(torch.stack(norms), order).to(device, dtype)


@torch.no_grad()
def clip_by_norm(view: ShardView, shards: Sequence[Shard], limit: float, order: float) -> None:
    factor = (limit / (grad_norm(view, shards, order) + 1e-6)).clamp(max=1.0)
    multiply(gradients(shards), factor)


@torch.no_grad()
def clip_by_value(shards: Sequence[Shard], limit: float) -> None:
    if grads := gradients(shards):
        torch._foreach_clamp_min_(grads, -limit)
        torch._foreach_clamp_max_(grads, limit)


def multiply(tensors: list[Tensor], factor: Tensor) -> None:
    """Scale in place by a factor that stays on the device, unless the tensors are offloaded."""
    if tensors and not factor.is_cpu:
        factor = factor.to(tensors[0].device)
    full = [tensor for tensor in tensors if tensor.dtype not in HALF_TYPES]
    if full:
        torch._foreach_mul_(full, factor)
    for tensor in tensors:
        if tensor.dtype in HALF_TYPES:
            tensor.copy_(tensor.float() * factor)  # a loss scale or clip factor may be out of fp16's range
