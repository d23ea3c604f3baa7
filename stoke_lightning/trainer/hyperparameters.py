"""Hyperparameters that hold a part of the module, as `save_hyperparameters` makes of a network that is an argument."""

import io
import pickle
from collections.abc import Mapping
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from stoke_lightning.checkpoint.deferred import flat_part
from stoke_lightning.engines.base import Engine
from stoke_lightning.modules.casting import remove_casts
from stoke_lightning.modules.hooks import remove_our_hooks
from stoke_lightning.modules.names import plain_name
from stoke_lightning.sharding.tensor import ShardedTensor


def with_plain_modules(hyperparameters: Any, engine: Engine, weights: Mapping[str, Any]) -> Any:
    """With copies of those parts as one plain process has them. `weights` is the checkpoint's state dict.

    `load_from_checkpoint` builds the module on them, so it would otherwise keep this run's casts and weight types.
    """
    parts, live = set(engine.module.modules()), _modules_in(hyperparameters)
    if parts.isdisjoint(live):
        return hyperparameters
    precise: dict[Tensor, Tensor] = engine.cast.precise_buffers()
    types = {buffer: value.dtype for buffer, value in precise.items()}
    types.update((shard.param, shard.dtype) for shard in engine.view)
    for name, param in engine.module.named_parameters():
        # A user's hook may have taken it out, or changed it.
        if isinstance(saved := weights.get(plain_name(name)), Tensor) and saved.shape == param.shape:
            precise[param] = saved

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            """A sharded tensor would first wait for the other ranks to ask for it too."""
            if not (isinstance(value, ShardedTensor) and value in precise and value.is_floating_point()):
                return NotImplemented
            whole = flat_part(precise[value]).view(value.shape).to(types.get(value, value.dtype), copy=True)
            return value.pickled_with(whole, torch.serialization.DEFAULT_PROTOCOL)

    # Not `deepcopy`, which refuses some modules that can be pickled, and would keep the weights on their device.
    stream = io.BytesIO()
    try:
        torch.save(hyperparameters, stream, SimpleNamespace(__name__="pickle", Pickler=Pickler))
    except Exception:  # the writer meets it again, and raises it on all ranks
        return hyperparameters
    stream.seek(0)
    copied = torch.load(stream, map_location="cpu", weights_only=False)

    for module, copy in zip(live, _modules_in(copied), strict=True):
        remove_casts(copy)
        remove_our_hooks(copy)
        copies = _own_tensors(copy)
        for name, tensor in _own_tensors(module).items():
            if name in copies and tensor in types and copies[name].dtype != types[tensor]:
                copies[name].data = copies[name].data.to(types[tensor])
                if tensor in precise:
                    copies[name].data.copy_(precise[tensor])
    return copied


def _modules_in(value: Any) -> list[nn.Module]:
    return [module for leaf in tree_leaves(value) if isinstance(leaf, nn.Module) for module in leaf.modules()]


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False)))
