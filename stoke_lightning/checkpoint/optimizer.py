"""An optimizer's state dict, unsharded and in the user's parameter order."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from stoke_lightning.checkpoint.deferred import Deferred, copy_part, copy_shard
from stoke_lightning.checkpoint.exchange import for_checkpoint, state_for_checkpoint, stays_as_it_is
from stoke_lightning.checkpoint.foreign.neutral import numbered, refuse_unmapped
from stoke_lightning.checkpoint.foreign.numbering import follows_the_module
from stoke_lightning.checkpoint.low_bit import gather_low_bit_state
from stoke_lightning.checkpoint.section import section_to_read
from stoke_lightning.modules.casting import HALF_TYPES
from stoke_lightning.optim.low_bit_state import block_size, own_window
from stoke_lightning.optim.masters import on_masters
from stoke_lightning.optim.optimizers import (
    has_elementwise_kernel,
    is_elementwise,
    is_low_bit,
    is_torch_elementwise,
    sharded_state,
)
from stoke_lightning.optim.whole_step import WholeMasters
from stoke_lightning.sharding.shards import Shard, ShardView
from stoke_lightning.sharding.tensor import ShardedTensor


class _Elementwise(NamedTuple):
    """A placeholder for a state tensor that is sharded like its parameter, and is gathered separately."""

    dtype: torch.dtype


def parameter_names(view: ShardView, optimizer: Optimizer) -> list[str]:
    """The name of the parameter behind each index of the optimizer's state dict."""
    return [shard.name for shard in view.of(optimizer)]


def gather_optimizer_state(view: ShardView, optimizer: Optimizer) -> dict[str, Any]:
    """Every rank must call it. Where only rank 0 gets the whole state, the others keep their own part."""
    if is_low_bit(optimizer):
        return gather_low_bit_state(view, optimizer) if view.sharded else optimizer.state_dict()
    saved = optimizer.state_dict()
    shards = dict(enumerate(view.of(optimizer)))
    if "state" not in saved or stays_as_it_is(view):
        return saved
    local = saved["state"]
    if view.sharded and not has_elementwise_kernel(optimizer):
        return _with_whole_state(view, shards, saved)
    outlines: dict[Any, Any] = {}
    own = {index: _outline(shards[index], entry) for index, entry in local.items() if index in shards and entry}
    for found in view.ranks.all_gather_object(own) if view.sharded else [own]:
        outlines = found | outlines

    state, complete = {}, True
    for index, outline in sorted(outlines.items()):
        state[index] = entry = dict(outline)
        for key, value in outline.items():
            if isinstance(value, _Elementwise):
                entry[key] = for_checkpoint(view, shards[index], local.get(index, {}).get(key), value.dtype)
                complete = complete and entry[key] is not None
    if not complete:
        return saved
    return saved | {"state": state | {key: value for key, value in local.items() if key not in shards}}


def _with_whole_state(view: ShardView, shards: Mapping[int, Shard], saved: dict[str, Any]) -> dict[str, Any]:
    """For an optimizer that sees whole tensors, so that all ranks have the same state entries."""
    state = dict(saved["state"])
    for index in sorted(state.keys() & shards.keys()):

        def whole(tensor: Tensor, shard: Shard = shards[index]) -> Tensor:
            dtype = shard.dtype if tensor.dtype in HALF_TYPES and tensor.shape == shard.shape else tensor.dtype
            if not isinstance(tensor, ShardedTensor):
                return tensor.to("cpu", dtype)
            found = state_for_checkpoint(view, shard, tensor, dtype)
            return tensor if found is None else found

        state[index] = tree_map_only(Tensor, whole, state[index])
    return saved | {"state": {index: state[index] for index in shards if index in state} | state}


def _outline(shard: Shard, entry: Mapping[str, Any]) -> dict[str, Any]:
    assert shard.master is not None
    outline = {}
    for key, value in entry.items():
        if is_elementwise(key, value, shard.master.shape):
            outline[key] = _Elementwise(shard.dtype if value.dtype in HALF_TYPES else value.dtype)
        else:
            outline[key] = apply_to_collection(value, Tensor, Tensor.cpu)
    return outline


def with_names(
    view: ShardView, optimizers: Sequence[Optimizer], checkpoint: Mapping[str, Any]
) -> list[tuple[Mapping[str, Any], list[str] | None]]:
    """Each saved state dict, and the name behind each of its indices, or None if they are in the optimizer's order."""
    states = checkpoint["optimizer_states"]
    if recorded := section_to_read(checkpoint).get("optimizer_parameters"):
        found = [*zip(states, recorded, strict=True)]
    else:
        shapes = {shard.name: shard.shape for shard in view}
        groups = [[[view[param].name for param in group["params"]] for group in its.param_groups] for its in optimizers]
        by_module = follows_the_module(checkpoint, shapes, groups)
        found = [(state, [*shapes]) if by_module else numbered(state) for state in states]
    refuse_unmapped([state for state, _ in found])
    return found


def load_optimizer_state(
    view: ShardView, optimizer: Optimizer, saved: Mapping[str, Any], names: list[str] | None, strict: bool
) -> None:
    """Load this rank's part of a whole state dict: by parameter name if `names` were recorded, else by position."""
    if "state" not in saved:
        optimizer.load_state_dict(dict(saved))
        return
    if len(saved["param_groups"]) != len(optimizer.param_groups):
        raise ValueError(
            f"The checkpoint's optimizer has {len(saved['param_groups'])} parameter groups, and this run's has "
            f"{len(optimizer.param_groups)}. Build the same groups, or load only the weights."
        )
    state = {key: value for key, value in saved["state"].items() if not isinstance(key, int)}
    groups, shows_whole = [], view.sharded and not has_elementwise_kernel(optimizer)
    for number, (group, saved_group) in enumerate(zip(optimizer.param_groups, saved["param_groups"], strict=True)):
        shards = [view[param] for param in group["params"]]
        indices = _match(number, shards, saved_group["params"], names, strict)
        if type(optimizer).__module__.startswith("torch.optim."):
            _check_shapes(shards, [saved["state"].get(index, {}) for index in indices])
        held = {i: s for i, s in zip(indices, shards, strict=True) if s.master is not None or shows_whole}
        for index in (index for index in held if index in saved["state"]):
            if is_low_bit(optimizer):
                state[index] = own_window(saved["state"][index], held[index], block_size(optimizer), copy_part)
            else:
                state[index] = _shard_state(view, held[index], saved["state"][index], shows_whole)
        # Without `param_names`, torch keeps those of the live group, which are in the live order.
        groups.append({key: value for key, value in saved_group.items() if key != "param_names"} | {"params": [*held]})
    # torch casts state to the type of its parameter, so that must be the master.
    masters = WholeMasters(view).shown_to(optimizer) if shows_whole else on_masters(view, optimizer)
    with view.writing("the loading of an optimizer's state"), masters:
        optimizer.load_state_dict({**saved, "state": state, "param_groups": groups})
    # A frozen parameter's master is parked on the host, so torch has put its state there too. Move that back.
    for group in optimizer.param_groups:
        moves = not shows_whole or is_torch_elementwise(optimizer)
        stays = () if group.get("fused") or group.get("capturable") else ("step",)
        for shard in map(view.__getitem__, group["params"]):
            if shard.master is not None and not shard.master.device == shard.state_device == view.ranks.device:
                entry = optimizer.state.get(shard.param, {})
                plain = [key for key, value in entry.items() if type(value) is Tensor and key not in stays]
                entry |= {key: entry[key].to(shard.state_device) for key in plain if moves or not shard.spans}


def _match(number: int, shards: list[Shard], indices: list[int], names: list[str] | None, strict: bool) -> list[Any]:
    """For each shard, its index in the saved state, or a key that is not in it."""
    if names is None:
        if len(indices) == len(shards):
            return indices
        difference = f"it has {len(indices)} parameters there and {len(shards)} here"
    else:
        by_name = {names[index]: index for index in indices}
        here = {shard.name for shard in shards}
        gone = [name for name in by_name if name not in here]
        new = [shard.name for shard in shards if shard.name not in by_name]
        if len(new) > len(gone):  # ZeRO leaves frozen parameters out of its groups, and they have no state
            frozen = {shard.name for shard in shards if not shard.param.requires_grad} - set(names)
            new = [name for name in new if name not in frozen]
        # As many names vanished as appeared, and none moved between groups: `on_load_checkpoint` may have renamed them.
        if len(gone) == len(new) and not set(new) & set(names):
            if new:
                warnings.warn(f"The optimizer state of {gone} is loaded, in that order, for {new}.", stacklevel=2)
            by_name |= {name: by_name[old] for name, old in zip(new, gone, strict=True)}
            return [by_name.get(shard.name, (number, shard.name)) for shard in shards]
        difference = f"only there: {gone}; only here: {new}"
        if not strict:
            warnings.warn(f"Parameter group {number} is loaded in part ({difference}).", stacklevel=2)
            return [by_name.get(shard.name, (number, shard.name)) for shard in shards]
    raise ValueError(
        f"Parameter group {number} differs between the checkpoint and this run ({difference}). Build the same groups, "
        "or load only the weights."
    )


def _check_shapes(shards: list[Shard], entries: list[Mapping[str, Any]]) -> None:
    """A fused kernel would read past the end of another parameter's moments."""
    for shard, entry in zip(shards, entries, strict=True):
        moment = entry.get("exp_avg", entry.get("momentum_buffer"))
        if moment is not None and moment.shape != shard.shape:
            raise ValueError(
                f"The checkpoint's optimizer state for {shard.name!r} has the shape {tuple(moment.shape)}, and that "
                f"parameter has {tuple(shard.shape)}. Build the groups in the same order, or load only the weights."
            )


def _shard_state(view: ShardView, shard: Shard, entry: Mapping[str, Any], shows_whole: bool) -> dict[str, Any]:
    part = dict(entry)
    for key, value in entry.items():
        value = value.to_dense() if shows_whole and isinstance(value, Tensor) and value.is_sparse else value
        if is_elementwise(key, value, shard.shape) and shows_whole and shard.spans:
            local = torch.empty(shard.layout.stop - shard.offset, dtype=value.dtype, device=shard.state_device)
            part[key] = sharded_state(view, shard, copy_shard(local, value, shard.layout))
        elif is_elementwise(key, value, shard.shape):
            assert shard.master is not None
            # In the master's memory layout, which fused kernels take for granted.
            part[key] = copy_shard(torch.empty_like(shard.master, dtype=value.dtype), value, shard.layout)
    return tree_map_only(Deferred, Deferred.whole, part)  # torch keeps a `step` as it is
