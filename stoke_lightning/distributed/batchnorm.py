"""Synchronised BatchNorm for CPU ranks, where torch's own refuses to run."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from stoke_lightning.distributed.ranks import Ranks


def synchronise(module: nn.Module, ranks: Ranks) -> list[nn.Module]:
    """Make each BatchNorm layer use the statistics of all ranks. Returns the layers, for `desynchronise`."""
    layers: list[nn.Module] = [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]
    for layer in layers:
        if not type(layer).forward.__module__.startswith("torch."):
            raise ValueError(
                f"sync_batchnorm=True on CPU ranks cannot synchronise {type(layer).__name__}, which has a `forward` of "
                "its own. Use torch's BatchNorm layers, or CUDA devices."
            )
    for layer in layers:
        layer.forward = partial(_forward, layer, ranks)
    return layers


def desynchronise(layers: list[nn.Module]) -> None:
    for layer in layers:
        vars(layer).pop("forward", None)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return ranks.all_reduce(tensor.clone())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.ranks.all_reduce(grad.clone(memory_format=torch.contiguous_format)), None


def _forward(layer: Any, ranks: Ranks, batch: Tensor) -> Tensor:
    if not layer.training:
        return type(layer).forward(layer, batch)
    layer._check_input_dim(batch)
    values = batch.to(torch.promote_types(batch.dtype, torch.float32))
    dims = [0, *range(2, batch.dim())]
    channels = (1, -1, *[1] * (batch.dim() - 2))

    rows = values.new_full((1,), batch.numel() // batch.shape[1])
    totals = _SumOverRanks.apply(torch.cat([values.sum(dims), rows]), ranks)
    count = totals[-1].detach()
    mean = totals[:-1] / count
    # A second pass, since the mean of squares less the squared mean cancels badly.
    centred = values - mean.view(channels)
    variance = _SumOverRanks.apply(centred.square().sum(dims), ranks) / count

    if layer.track_running_stats:
        with torch.no_grad():
            layer.num_batches_tracked += 1
            momentum = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
            layer.running_mean.lerp_(mean.to(layer.running_mean), momentum)
            layer.running_var.lerp_((variance * count / (count - 1)).to(layer.running_var), momentum)

    output = centred * torch.rsqrt(variance + layer.eps).view(channels)
    if layer.weight is not None:
        output = output * layer.weight.view(channels)
    if layer.bias is not None:
        output = output + layer.bias.view(channels)
    return output.to(batch.dtype)
