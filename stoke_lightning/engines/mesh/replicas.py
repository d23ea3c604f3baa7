"""DDP beside a mesh: units whose weights, or slices of them, each rank keeps. Their gradients are all-reduced."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stoke_lightning.distributed.mesh import Axis
from stoke_lightning.engines.units.engine import UnitEngine
from stoke_lightning.engines.units.unit import FlatParam
from stoke_lightning.sharding.layout import Flat, Span


class Replica:
    """A unit's gradients are one bucket, which is reduced while backward goes on."""

    def __init__(self, weights: list[Tensor], axis: Axis) -> None:
        self._weights, self._axis = weights, axis
        self.layouts = [Flat([Span(0, 0, len(weight))], 0) for weight in weights]
        self._sent: list[tuple[Any, dict[int, Tensor]]] = []

    def shards(self) -> list[Tensor]:
        return self._weights

    before_forward = shards

    def after_forward(self) -> None:
        pass

    def before_backward(self) -> None:
        pass

    def after_backward(self, grads: list[Tensor | None]) -> None:
        given, work = {index: grad for index, grad in enumerate(grads) if grad is not None}, None
        if given and self._axis.group is not None:
            bucket = torch.cat([*given.values()]).div_(self._axis.size)
            work = dist.all_reduce(bucket, group=self._axis.group, async_op=True)
            given = dict(zip(given, bucket.split([*map(len, given.values())]), strict=True))
        self._sent.append((work, given))

    def collect(self) -> list[Tensor | None]:
        totals: list[Tensor | None] = [None] * len(self._weights)
        sent, self._sent = self._sent, []
        for work, grads in sent:
            if work is not None:
                work.wait()
            for index, grad in grads.items():
                totals[index] = grad if (total := totals[index]) is None else total + grad
        return totals


class ReplicaEngine(UnitEngine):
    def shard_flat(self, weights: list[Tensor], *, trains: bool, root: bool) -> FlatParam:
        return Replica(weights, Axis(dist.group.WORLD, self.ranks.size, self.ranks.rank))

    def shard_slices(self, weights: list[Tensor]) -> FlatParam:
        assert self.options.splitting is not None
        mesh = self.options.splitting.mesh
        return Replica(weights, mesh.axis(mesh.by_slice))
