"""Giving the parameters of a wrapped module whole tensors for a while."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from stoke_lightning.core.engine import Engine
from stoke_lightning.core.shards import put_grad


@contextmanager
def with_values(values: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Parameters stay the same objects, which keeps ties. Their own tensors and gradients come back at the end."""
    before = {param: (param.data, param.grad) for param in values}
    for param, value in values.items():
        param.grad, param.data = None, value
    try:
        yield
    finally:
        for param, (data, grad) in before.items():
            param.grad, param.data = None, data
            if grad is not None:
                put_grad(param, grad)


def whole_shapes(engine: Engine) -> AbstractContextManager[None]:
    """For code that only counts. The stand-ins take no memory."""
    cut = [shard for shard in engine.view if shard.param.shape != shard.shape]
    return with_values({shard.param: shard.param.new_zeros(()).expand(shard.shape) for shard in cut})


@contextmanager
def whole_weights(engine: Engine, instead: Mapping[Tensor, Tensor] | None, device: torch.device) -> Iterator[None]:
    """Every rank must enter it. Changes are kept, unless some parameters hold the values of `instead`."""
    view = engine.view
    if engine.aside:
        if instead is not None:
            raise RuntimeError("`full_weights` is in effect already. Leave that block before asking for ema=True.")
        yield
        return
    # Lightning may evaluate in inference mode, whose tensors training could not update.
    with torch.inference_mode(False), torch.no_grad():
        view.read_weights(view)
        values: dict[Tensor, Tensor] = {}
        for shard in view:
            if instead is not None and shard.param in instead:
                values[shard.param] = instead[shard.param].to(device, shard.dtype, copy=True)
            else:
                whole = view.gather(shard, shard.master, shard.dtype)
                # safetensors refuses a tensor that is a part of its storage.
                values[shard.param] = whole.to(device, copy=instead is not None or bool(shard.spans))
    with engine.standing_aside(), with_values(values):
        engine.aside = True
        try:
            yield
        finally:
            engine.aside = False
        values = {param: param.data for param in values}
    if instead is not None:
        return
    for shard in view:
        whole = values[shard.param]
        if shard.master is not None and shard.has_own_master:
            shard.master.data.copy_(shard.cut(whole))
        weight = whole if shard.param.shape == shard.shape else shard.cut(whole)
        shard.param.data.copy_(weight.to(shard.rounding or weight.dtype))
