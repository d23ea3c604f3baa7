"""Pointing an optimizer at this rank's masters, for its step and for loading its state.

At other times it lists the user's parameters and keys its state by them, so schedulers, `zero_grad` and
`add_param_group` work as on a plain module, and sharded state acts as the whole.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stoke_lightning.optim.optimizers import has_elementwise_kernel, is_elementwise, sharded_state
from stoke_lightning.sharding.shards import Shard, ShardView, owners_of_state
from stoke_lightning.sharding.tensor import ShardedTensor


def master_gradient(shard: Shard, master: Tensor) -> Tensor | None:
    """A user's hook may have assigned one in the weight's type."""
    grad = shard.grad
    if grad is None or shard.master is None:
        return None if shard.param.grad is None else torch.empty_like(master)
    if grad.is_sparse and shard.spans:  # or the state would be sparse, and could not be sharded
        grad = grad.to_dense()
    return _laid_out_like(master, grad.to(master))


def _laid_out_like(master: Tensor, tensor: Tensor) -> Tensor:
    """Fused kernels take that for granted."""
    if master.is_contiguous() or tensor.is_sparse or tensor.stride() == master.stride():
        return tensor
    return torch.empty_like(master, dtype=tensor.dtype).copy_(tensor)


@contextmanager
def replacing_parameters(optimizer: Optimizer, new: Mapping[Tensor, Tensor | None]) -> Iterator[None]:
    """In the groups' own lists, which an optimizer such as LBFGS keeps. One that is replaced by None is left out."""
    visible = [[*group["params"]] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["params"][:] = [other for param in group["params"] if (other := new.get(param, param)) is not None]
    moves = [(param, other) for param, other in new.items() if other is not None and other is not param]
    _move_state(optimizer, moves)
    try:
        yield
    finally:
        for group, params in zip(optimizer.param_groups, visible, strict=True):
            group["params"][:] = params
        _move_state(optimizer, [(other, param) for param, other in moves])


def _move_state(optimizer: Optimizer, moves: list[tuple[Tensor, Tensor]]) -> None:
    for owner in owners_of_state(optimizer) if moves else ():
        for old, new in moves:
            if old in owner.state:
                owner.state[new] = owner.state.pop(old)


@contextmanager
def on_masters(view: ShardView, optimizer: Optimizer) -> Iterator[None]:
    """With plain tensors: the masters are whole, or the optimizer is known to be elementwise."""
    shows_state = not has_elementwise_kernel(optimizer)
    masters: dict[Shard, Tensor | None] = {shard: shard.master for shard in view.of(optimizer)}
    if shows_state and view.sharded:
        # A rank that holds nothing of a parameter steps on nothing, so that its state has the same entries.
        masters |= {shard: empty_master(view, shard) for shard, master in masters.items() if master is None}
    # The gradient on a whole parameter may not be the one that its owner steps with.
    masters |= {s: as_master(s.param.data) for s, master in masters.items() if master is s.param and s.spans}
    apart = {shard: master for shard, master in masters.items() if master is not None and master is not shard.param}
    for shard, master in apart.items():
        master.grad = master_gradient(shard, master)
    sharded = [(s, m) for s, m in masters.items() if shows_state and s.spans and m is not None]
    shown = [_use_shards(view, shard, master, optimizer.state.get(shard.param, {})) for shard, master in sharded]
    try:
        with replacing_parameters(optimizer, {shard.param: master for shard, master in masters.items()}):
            yield
    finally:
        for master in apart.values():
            master.grad = None
        for (shard, master), before in zip(sharded, shown, strict=True):
            _show_whole(view, shard, master, optimizer.state.get(shard.param, {}), before)


def empty_master(view: ShardView, shard: Shard) -> Tensor:
    """For a rank that holds nothing of that parameter."""
    return as_master(shard.weight.new_empty(0, dtype=shard.dtype if view.masters else shard.weight.dtype))


def as_master(values: Tensor) -> nn.Parameter:
    """An optimizer may also hold a frozen integer weight, such as a 4-bit one."""
    return nn.Parameter(values, values.is_floating_point() or values.is_complex())


def _use_shards(view: ShardView, shard: Shard, master: Tensor, state: dict[str, Any]) -> dict[str, tuple[Any, Tensor]]:
    """Returns, for each entry that it has replaced, what was there and what is now."""
    replaced = {}
    for key, entry in state.items():
        if not is_elementwise(key, entry, shard.shape):
            continue
        if not (isinstance(entry, ShardedTensor) and entry.value.held and entry.value.layout == shard.layout):
            whole = entry.whole() if isinstance(entry, ShardedTensor) else entry  # the user has put it there
            entry = sharded_state(view, shard, shard.layout.take(whole).to(master.device, copy=True))
        local = entry.value.local
        state[key] = local if master.ndim == 1 else _laid_out_like(master, local.view(master.shape))
        replaced[key] = entry, state[key]
    return replaced


def _show_whole(
    view: ShardView, shard: Shard, master: Tensor, state: dict[str, Any], replaced: dict[str, tuple[Any, Tensor]]
) -> None:
    for key, entry in state.items():
        if key in replaced and entry is replaced[key][1]:
            state[key] = replaced[key][0]
            if not entry.is_contiguous():
                state[key].value.local.view(entry.shape).copy_(entry)
        elif is_elementwise(key, entry, master.shape):
            state[key] = sharded_state(view, shard, entry)


class PreciseLoading:
    """Hooks for the user's own `load_state_dict`, in which torch would round the state as the weights are."""

    def __init__(self, view: ShardView) -> None:
        self._shards: dict[Tensor, Shard] = {shard.param: shard for shard in view}
        self._loaded: Any = None

    def note(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

    def restore(self, optimizer: Optimizer) -> None:
        loaded, self._loaded = self._loaded, None
        for group, saved in zip(optimizer.param_groups, loaded["param_groups"], strict=True):
            for param, index in zip(group["params"], saved["params"], strict=True):
                shard = self._shards.get(param)
                for key, value in loaded["state"].get(index, {}).items():
                    if shard and key != "step" and isinstance(value, Tensor) and value.is_floating_point():
                        optimizer.state[param][key] = value.to(param.device, shard.dtype)
