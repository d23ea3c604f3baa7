"""Norms and clipping of the whole model's gradient and weights, wherever their parts lie."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stoke_lightning.modules.casting import HALF_TYPES
from stoke_lightning.sharding.shards import Shard, ShardView, gradients
from stoke_lightning.utils.devices import by_device_and_type


def grad_norm(view: ShardView, shards: Sequence[Shard], order: float) -> Tensor:
    """The norm of the shards' gradients, taken as one vector. Every rank must call it, and gets the same value."""
    counted = shards if view.whole_gradients else [shard for shard in shards if view.counts_here(shard)]
    norm = _local_norm(gradients(counted), order, _norm_type(shards), view.ranks.device)
    if view.whole_gradients:
        return norm
    # Each rank fills one slot. Summing powers could overflow, and a MAX reduction may drop a NaN.
    norms = norm.new_zeros(view.ranks.size)
    norms[view.ranks.rank] = norm
    return torch.linalg.vector_norm(view.ranks.all_reduce(norms), order)


@torch.no_grad()
def grad_norms(view: ShardView, shards: Sequence[Shard], order: float) -> Tensor:
    """The norm of each shard's whole gradient, or 0 if it has none. Every rank must call it."""
    parts = [gradients([shard]) if view.whole_gradients or view.counts_here(shard) else [] for shard in shards]
    return _each_norm(view, shards, parts, order, joined=not view.whole_gradients)


@torch.no_grad()
def weight_norms(view: ShardView, shards: Sequence[Shard], order: float) -> Tensor:
    """The norm of each shard's whole master. Every rank must call it."""
    view.read_weights(shards)
    parts = [
        [s.master] if s.master is not None and s.master.numel() and (view.counts_here(s) or not view.sharded) else []
        for s in shards
    ]
    return _each_norm(view, shards, parts, order, joined=view.sharded)


def _each_norm(
    view: ShardView, shards: Sequence[Shard], parts: list[list[Tensor]], order: float, joined: bool
) -> Tensor:
    dtype, device = _norm_type(shards), view.ranks.device
    if not shards:
        return torch.zeros(0, dtype=dtype, device=device)
    norms = torch.stack([_local_norm(part, order, dtype, device) for part in parts])
    return torch.linalg.vector_norm(view.ranks.all_gather(norms).view(-1, len(shards)), order, 0) if joined else norms


def _norm_type(shards: Sequence[Shard]) -> torch.dtype:
    """It must not depend on what this rank happens to hold."""
    return torch.float64 if any(shard.dtype == torch.float64 for shard in shards) else torch.float32


def _local_norm(tensors: list[Tensor], order: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    norms: dict[torch.device, list[Tensor]] = {}
    for (place, kind), group in by_device_and_type(tensors).items():
        wider = torch.float32 if kind in HALF_TYPES else None  # the norm itself may not fit in fp16
        norms.setdefault(place, []).extend(torch._foreach_norm(group, order, dtype=wider))
    if not norms:
        return torch.zeros((), dtype=dtype, device=device)
    totals = [torch.linalg.vector_norm(torch.stack(its), order).to(device, dtype) for its in norms.values()]
    return totals[0] if len(totals) == 1 else torch.linalg.vector_norm(torch.stack(totals), order)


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
    for (device, dtype), group in by_device_and_type(tensors).items():
        near = factor if factor.is_cpu else factor.to(device)
        if dtype not in HALF_TYPES:
            torch._foreach_mul_(group, near)
            continue
        for tensor in group:
            tensor.copy_(tensor.float() * near)  # a loss scale or clip factor may be out of fp16's range
