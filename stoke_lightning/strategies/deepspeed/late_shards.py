"""Parameters that are unfrozen during a run. ZeRO lays out only what trains at the start, so these are sharded here."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from stoke_lightning.core.shards import Shard, ShardView
from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.sharding.layout import Flat, Layout, even_spans
from stoke_lightning.strategies.shard_memory import ReducedGradients


def averaged_shard(grad: Tensor, layout: Layout, ranks: Ranks) -> Tensor:
    """This rank's part of the mean of the ranks' whole gradients."""
    return layout.take(ranks.all_reduce(grad.contiguous() / ranks.size)).clone()


class LateShards:
    """At stages 1 and 2, where every rank has the whole weights."""

    def __init__(self, view: ShardView, gradients: ReducedGradients) -> None:
        self._view, self._gradients = view, gradients
        self._shards: set[Shard] = set()

    def lay_out(self, shards: Iterable[Shard]) -> None:
        """From the start, since optimizer state, averages and masks are cut to the layout whenever they come."""
        ranks = self._view.ranks
        for shard in shards:
            numel, own_master = shard.shape.numel(), shard.master if shard.has_own_master else None
            if not (shard.dtype.is_floating_point and numel and shard.param.is_contiguous()):
                continue
            shard.layout = Flat(even_spans(0, numel, -(-numel // ranks.size), ranks.size), ranks.rank)
            shard.weight = nn.Parameter(shard.layout.take(shard.param.data))
            shard.master = shard.weight if own_master is None else nn.Parameter(shard.layout.take(own_master).clone())
            self._shards.add(shard)

    @torch.no_grad()
    def reduce(self, shard: Shard) -> None:
        grad = shard.param.grad
        assert grad is not None
        if shard in self._shards:
            shard.param.grad = None
            self._gradients.add(shard, averaged_shard(grad, shard.layout, self._view.ranks))
        else:
            grad.copy_(averaged_shard(grad, shard.layout, self._view.ranks).view(grad.shape))

    @torch.no_grad()
    def publish(self, shards: Sequence[Shard]) -> None:
        for shard in (shard for shard in shards if shard in self._shards):
            shard.param.data.copy_(self._view.gather(shard, shard.weight, shard.weight.dtype))
