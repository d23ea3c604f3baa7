"""The step of bitsandbytes' and torchao's optimizers on masters, with the blocks and choices of one process."""

import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stoke_lightning.optim.low_bit_state import block_size, state_of, window, window_shape
from stoke_lightning.optim.masters import master_gradient
from stoke_lightning.sharding.shards import Shard, ShardView
from stoke_lightning.utils.overrides import overriding

# By parameter and first element: a block that a shard boundary cuts, with a row each for master and gradient.
_CutBlocks = dict[tuple[Shard, int], Tensor]


class LowBitStep:
    """Steps one window at a time, so at most one is copied. Their kernels take one parameter at a time anyway."""

    def __init__(self, view: ShardView, optimizer: Any) -> None:
        self._view, self._optimizer, self._block = view, optimizer, block_size(optimizer)
        self._without_hooks = inspect.unwrap(type(optimizer).step)
        self._is_bitsandbytes = hasattr(optimizer, "get_config")
        if self._is_bitsandbytes:  # it finds a layer's own settings, as StableEmbedding's, by the parameter's identity
            self._optimizer.check_overrides()

    @torch.no_grad()
    def run(self, kwargs: dict[str, Any]) -> None:
        """Every rank must call it."""
        optimizer, cut = self._optimizer, self._share_cut_blocks()
        for number, group in enumerate(optimizer.param_groups):
            for index, shard in enumerate(map(self._view.__getitem__, group["params"])):
                state = state_of(optimizer, shard)
                if (own := _own(shard)) is not None:
                    optimizer.state[shard.param] = state
                    with overriding(optimizer, **self._as_for_the_whole(shard, number, index)):
                        self._step(shard, own, cut, group, state)
        with overriding(optimizer, param_groups=[]):  # for its hooks and its schedulers
            optimizer.step(**kwargs)

    def _step(self, shard: Shard, own: list[Tensor], cut: _CutBlocks, group: dict[str, Any], state: Any) -> None:
        start, stop, extent = shard.layout.start, shard.layout.stop, window(shard, self._block)
        parts = [[tensor.reshape(-1)] for tensor in own]
        for row, its in enumerate(parts):
            if extent.start < start:
                its.insert(0, cut[shard, extent.start][row, : start - extent.start].to(own[0]))
            if stop < extent.stop:
                last = stop - stop % self._block
                its.append(cut[shard, last][row, stop - last : extent.stop - last].to(own[0]))
        shape = window_shape(shard, self._block)
        values, grad = ((its[0] if len(its) == 1 else torch.cat(its)).contiguous().view(shape) for its in parts)
        param = nn.Parameter(values)
        param.grad = grad
        with overriding(self._optimizer, param_groups=[group | {"params": [param]}], state={param: state}):
            self._without_hooks(self._optimizer)
        if param.data_ptr() != own[0].data_ptr():
            own[0].copy_(param.view(-1)[start - extent.start : stop - extent.start].view(own[0].shape))

    def _as_for_the_whole(self, shard: Shard, number: int, index: int) -> dict[str, Any]:
        """Methods that choose between 8 and 32 bits by the parameter, where the library would go by the window."""
        optimizer = self._optimizer
        if self._is_bitsandbytes:
            config = optimizer.get_config(number, index, optimizer.param_groups[number])
            config["min_8bit_size"] = 0 if shard.layout.numel >= config["min_8bit_size"] else math.inf
            return {"get_config": lambda *_: config}
        choose = optimizer._new_buffer

        def new_buffer(param: Tensor, signed: bool) -> Any:
            is_plain = type(choose(torch.empty(shard.shape, device="meta"), signed)) is Tensor
            return torch.zeros_like(param) if is_plain else optimizer._subclass_zeros(param, signed, self._block)

        return {"_new_buffer": new_buffer}

    def _share_cut_blocks(self) -> _CutBlocks:
        """In one all-reduce, to which each rank adds its elements of them."""
        shards, ranks = [shard for shard in self._view.of(self._optimizer) if shard.trains], self._view.ranks
        keys = list(dict.fromkeys((shard, first) for shard in shards for first in self._cuts(shard)))
        if not keys:
            return {}
        dtype = torch.float64 if any(shard.dtype == torch.float64 for shard in shards) else torch.float32
        blocks = torch.zeros(len(keys), 2, self._block, dtype=dtype, device=ranks.device)
        cut = dict(zip(keys, blocks, strict=True))
        for (shard, first), block in cut.items():
            low, high = max(first, shard.layout.start), min(first + self._block, shard.layout.stop)
            if low < high and self._view.counts_here(shard):
                for row, tensor in enumerate(_own(shard) or ()):
                    block[row, low - first : high - first] = tensor.view(-1)[low - shard.offset : high - shard.offset]
        ranks.all_reduce(blocks)
        return cut

    def _cuts(self, shard: Shard) -> Iterator[int]:
        starts = (span.start for span in shard.spans if span.start < span.stop)
        return (start - start % self._block for start in starts if start % self._block)


def _own(shard: Shard) -> list[Tensor] | None:
    """This rank's master and gradient, if it has any to step on."""
    if shard.master is None or not shard.master.numel() or (grad := master_gradient(shard, shard.master)) is None:
        return None
    return [shard.master.data, grad]
