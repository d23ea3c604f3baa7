"""The ranks as a grid of data x context x tensor. Neighbours share a tensor group, since they talk most."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stoke_lightning.distributed.ranks import Ranks

# Takes every rank of the job in rows, and gives the process group of this rank's row. Every rank must call it.
MakeGroup = Callable[[list[list[int]]], dist.ProcessGroup]


class Axis(NamedTuple):
    """The ranks that differ from this one in one respect."""

    # None for a single rank.
    group: dist.ProcessGroup | None
    size: int
    # This rank's place among them.
    place: int

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.group is not None:
            dist.all_reduce(tensor, group=self.group)
        return tensor


def axis_of(rank: int, rows: Tensor, make_group: MakeGroup) -> Axis:
    own = next(row for row in rows.tolist() if rank in row)
    return Axis(make_group(rows.tolist()) if len(own) > 1 else None, len(own), own.index(rank))


class Mesh:
    """Every rank must make it."""

    def __init__(self, tensor: int, context: int, ranks: Ranks, make_group: MakeGroup) -> None:
        self._rank, self.make_group = ranks.rank, make_group
        grid = torch.arange(ranks.size).view(-1, context, tensor)
        self.tensor = self.axis(grid.view(-1, tensor))
        self.context = self.axis(grid.transpose(1, 2).reshape(-1, context))
        # The ranks that work on one batch, and one rank of each such group.
        self.batch = self.axis(grid.flatten(1))
        self.data = self.axis(grid.flatten(1).T)
        # In each row, the ranks that compute with the same slices.
        self.by_slice = grid.view(-1, tensor).T

    def axis(self, rows: Tensor) -> Axis:
        return axis_of(self._rank, rows, self.make_group)


class AxisRanks(Ranks):
    """For code that only sums over ranks."""

    def __init__(self, device: torch.device, axis: Axis) -> None:
        super().__init__(device)
        self._axis, self.rank, self.size = axis, axis.place, axis.size

    def all_reduce(self, tensor: Tensor, op: str = "sum") -> Tensor:
        assert op == "sum"
        return self._axis.sum(tensor)
