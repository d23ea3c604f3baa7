"""Showing a wrapped module with whole parameters for a while."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from stoke_lightning.engines.base import Engine
from stoke_lightning.modules.quantized import parameter_like


@contextmanager
def substituting(root: nn.Module, values: Mapping[Tensor, Tensor]) -> Iterator[dict[Tensor, nn.Parameter]]:
    """Register other parameters for a while, with the same ties.

    Giving the real ones another type or device would drop the hooks through which DDP sees their gradients.
    """
    new = {param: parameter_like(param, value) for param, value in values.items()}
    slots = [(m._parameters, name, p) for m in root.modules() for name, p in m._parameters.items() if p in new]
    for registered, name, param in slots:
        registered[name] = new[param]
    try:
        yield new
    finally:
        for registered, name, param in slots:
            registered[name] = param


@contextmanager
def whole_weights(engine: Engine, instead: Mapping[Tensor, Tensor] | None, device: torch.device) -> Iterator[None]:
    """Every rank must enter it. Changes are kept, unless some parameters hold the values of `instead`."""
    view = engine.view
    if engine.has_full_weights:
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
    with engine.bypassed(), substituting(engine.module, values) as shown:
        engine.has_full_weights = True
        try:
            yield
        finally:
            engine.has_full_weights = False
    if instead is not None:
        return
    with view.writing("the end of `full_weights`"):
        for shard in view:
            view.put_whole(shard, shown[shard.param].data)
    engine.weights_changed()
