"""Hyperparameters that hold a part of the module, as `save_hyperparameters` makes of a network that is an argument."""

import io
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from stoke_lightning.engines.base import Engine
from stoke_lightning.modules.casting import remove_casts
from stoke_lightning.modules.hooks import remove_our_hooks
from stoke_lightning.modules.names import plain_name


def with_plain_modules(hyperparameters: Any, engine: Engine, weights: Mapping[str, Any]) -> Any:
    """With copies of those parts as one plain process has them. `weights` is the checkpoint's state dict.

    `load_from_checkpoint` builds the module on them, so it would otherwise keep this run's casts and weight types.
    """
    parts, live = set(engine.module.modules()), _modules_in(hyperparameters)
    if parts.isdisjoint(live):
        return hyperparameters
    # Not `deepcopy`, which refuses some modules that can be pickled, and would keep the weights on their device.
    stream = io.BytesIO()
    try:
        torch.save(hyperparameters, stream)
    except Exception:  # the writer meets it again, and raises it on all ranks
        return hyperparameters
    stream.seek(0)
    copied = torch.load(stream, map_location="cpu", weights_only=False)

    types: dict[Tensor, torch.dtype] = {shard.param: shard.dtype for shard in engine.view}
    buffers = engine.cast.precise_buffers()
    types |= {buffer: value.dtype for buffer, value in buffers.items()}
    precise = {tensor: weights.get(plain_name(name)) for name, tensor in engine.module.named_parameters()} | buffers
    for module, copy in zip(live, _modules_in(copied), strict=True):
        remove_casts(copy)
        remove_our_hooks(copy)
        copies = _own_tensors(copy)
        for name, tensor in _own_tensors(module).items():
            if name in copies and tensor in types and copies[name].dtype != types[tensor]:
                _widen(copies[name], types[tensor], precise.get(tensor))
    return copied


def _modules_in(value: Any) -> list[nn.Module]:
    return [module for leaf in tree_leaves(value) if isinstance(leaf, nn.Module) for module in leaf.modules()]


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False)))


def _widen(tensor: Tensor, dtype: torch.dtype, values: Any) -> None:
    """A user's hook may have taken the `values` out of the state dict."""
    tensor.data = tensor.data.to(dtype)
    if isinstance(values, Tensor) and values.shape == tensor.shape:
        tensor.data.copy_(values)
