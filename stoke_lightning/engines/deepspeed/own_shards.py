"""The parameters that lie outside ZeRO's flat buffers, and are therefore reduced or gathered here, one by one.

Those are the ones that were frozen at the start, and those that the user has given other memory, through `.data` or
`RNN.flatten_parameters`. Moving these back would overwrite what the user has kept of their old memory.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.reduction import ReducedGradients
from stoke_lightning.sharding.layout import Flat, Layout, even_spans
from stoke_lightning.sharding.shards import Shard, ShardView


def averaged_shard(grad: Tensor, layout: Layout, ranks: Ranks) -> Tensor:
    """This rank's part of the mean of the ranks' whole gradients."""
    return layout.take(ranks.all_reduce(grad.contiguous() / ranks.size)).clone()


class OwnShards:
    """At stages 1 and 2, where every rank has the whole weights."""

    def __init__(self, view: ShardView, gradients: ReducedGradients, mark: Callable[[str, Any], Any]) -> None:
        self._view, self._gradients, self._mark = view, gradients, mark
        # Where each weight lies in ZeRO's buffers, and where it was last seen.
        self._homes = {shard: shard.param.data_ptr() for shard in view if shard.spans}
        self._places = dict(self._homes)

    def lay_out(self, shards: Iterable[Shard]) -> None:
        """From the start, since optimizer state, averages and masks take the layout whenever they come."""
        ranks = self._view.ranks
        for shard in shards:
            numel, own_master = shard.shape.numel(), shard.master if shard.has_own_master else None
            if not (shard.dtype.is_floating_point and numel and shard.param.is_contiguous()):
                continue
            shard.layout = Flat(even_spans(0, numel, -(-numel // ranks.size), ranks.size), ranks.rank)
            shard.weight = nn.Parameter(shard.layout.take(shard.param.data))
            shard.master = shard.weight if own_master is None else nn.Parameter(shard.layout.take(own_master).clone())
            self._places[shard] = shard.param.data_ptr()

    def follow_moves(self) -> None:
        for shard, place in self._places.items():
            if shard.param.data_ptr() != place:
                shard.param.data = shard.param.data.contiguous()
                shard.weight.data, self._places[shard] = shard.layout.take(shard.param.data), shard.param.data_ptr()

    @torch.no_grad()
    def reduce(self, shard: Shard) -> None:
        grad = shard.param.grad
        assert grad is not None
        if shard.spans:
            shard.param.grad = None
            self._gradients.add(shard, averaged_shard(grad, shard.layout, self._view.ranks))
        else:
            grad.copy_(averaged_shard(grad, shard.layout, self._view.ranks).view(grad.shape))

    @torch.no_grad()
    def sync_weights(self, shards: Sequence[Shard]) -> None:
        apart = [shard for shard in shards if self._places.get(shard) != self._homes.get(shard)]
        moved = [shard.name for shard in apart if shard in self._homes]
        posts = self._mark("the gathering of updated weights", moved or None)
        if posts is not None and any(post.note != moved for post in posts):
            raise RuntimeError(f"Only some ranks have assigned to the `.data` of {moved}. Every rank must do so.")
        for shard in apart:
            shard.param.data.copy_(self._view.gather(shard, shard.weight, shard.weight.dtype))
