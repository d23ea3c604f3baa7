"""The module's state dict, with whole master weights."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stoke_lightning.checkpoint.deferred import copy_shard
from stoke_lightning.checkpoint.exchange import for_checkpoint, on_host, stays_as_it_is
from stoke_lightning.engines.base import Engine
from stoke_lightning.modules.arrival import master_of
from stoke_lightning.modules.unread import is_unread
from stoke_lightning.modules.unrounded import plain
from stoke_lightning.sharding.tensor import ShardedTensor


def keys_of(state: Mapping[str, Any], tensors: Iterable[Tensor]) -> dict[Tensor, list[str]]:
    """The keys under which a live module's state dict lists each tensor: several if it is tied, none if it is left out.

    Found by memory, not by name, since state-dict hooks may rename keys.
    """

    def place(tensor: Any) -> Hashable:
        if is_unread(tensor):
            return tensor.stored
        memory = tensor.value if isinstance(tensor, ShardedTensor) else tensor.untyped_storage()._cdata
        return memory, tensor.storage_offset(), tensor.shape, tensor.dtype

    keys: dict[Hashable, list[str]] = {}
    for key, value in state.items():
        if isinstance(value, Tensor) and value.layout == torch.strided:
            keys.setdefault(place(value), []).append(key)
    return {tensor: keys.get(place(tensor), []) if tensor.layout == torch.strided else [] for tensor in tensors}


def with_masters(module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """Between runs, the weights that keep half precision are saved as their last run has left them."""
    masters: dict[Tensor, Tensor] = {
        param: master for param in module.parameters() if (master := master_of(param)).dtype != param.dtype
    }
    for param, keys in keys_of(state, masters).items() if masters else ():
        state.update(dict.fromkeys(keys, masters[param]))
    return state


def gather_weights(engine: Engine, *, everywhere: bool = False) -> dict[str, Any]:
    """Every rank must call it. Only rank 0 is sure to get the whole masters, unless `everywhere` is set."""
    state = engine.module.state_dict()
    state.update({key: plain(value) for key, value in state.items() if isinstance(value, Tensor)})
    view = engine.view
    if engine.has_full_weights:
        raise RuntimeError("Leave the `full_weights` block first, or call the module's own `state_dict` within it.")
    if not engine.wrapped or stays_as_it_is(view):
        return state
    view.read_weights(view)
    buffers = engine.cast.precise_buffers()
    keys = keys_of(state, [*(shard.param for shard in view), *buffers])
    for shard in view:
        parts = shard, shard.master, shard.dtype
        whole = on_host(view.gather(*parts)) if everywhere else for_checkpoint(view, *parts)
        if whole is not None:
            # Tied keys get one tensor, which is stored once.
            state.update(dict.fromkeys(keys[shard.param], whole))
    for buffer, value in buffers.items():
        state.update(dict.fromkeys(keys[buffer], value))
    return state


@torch.no_grad()
def load_weights(engine: Engine, state: Mapping[str, Any]) -> None:
    """Give masters and cast buffers the exact values of `state`, which was just loaded into a wrapped module."""
    shards = [shard for shard in engine.view if shard.has_own_master]
    buffers = engine.cast.original_buffers()
    keys = keys_of(engine.module.state_dict(), [*(shard.param for shard in shards), *buffers])
    loaded = {tensor: state[key] for tensor, its_keys in keys.items() for key in its_keys if key in state}
    for shard in shards:
        if shard.master is not None and shard.param in loaded and loaded[shard.param].shape == shard.shape:
            copy_shard(shard.master, loaded[shard.param], shard.layout)
    for buffer, original in buffers.items():
        if buffer in loaded and loaded[buffer].shape == original.shape:
            original.copy_(loaded[buffer])
