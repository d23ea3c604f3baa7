"""The collectives that shared code may use, whichever library carries them."""

from collections.abc import Sequence
from typing import Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class Ranks:
    """A job of one process, where every collective is the identity."""

    rank = 0
    size = 1

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def all_reduce(self, tensor: Tensor, op: Literal["sum", "max"] = "sum") -> Tensor:
        """Reduce in place, and return the tensor."""
        return tensor

    def broadcast(self, tensors: Sequence[Tensor], source: int = 0) -> None:
        """Overwrite the tensors with those of rank `source`."""

    def all_gather_object(self, value: T) -> list[T]:
        return [value]

    def any(self, flags: Sequence[bool]) -> list[bool]:
        """For each flag, whether some rank set it. Waits for the device."""
        votes = torch.tensor(flags, dtype=torch.int32, device=self.device)
        return [bool(vote) for vote in self.all_reduce(votes, "max").tolist()]


class TorchRanks(Ranks):
    """The default process group of `torch.distributed`."""

    _BROADCAST_BUCKET_BYTES = 32 * 2**20

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()

    def all_reduce(self, tensor: Tensor, op: Literal["sum", "max"] = "sum") -> Tensor:
        dist.all_reduce(tensor, dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX)
        return tensor

    def broadcast(self, tensors: Sequence[Tensor], source: int = 0) -> None:
        data = [tensor.data for tensor in tensors]
        if len(data) == 1 and data[0].is_contiguous():
            dist.broadcast(data[0], source)
        elif data:
            assert dist.group.WORLD is not None
            dist._broadcast_coalesced(dist.group.WORLD, data, self._BROADCAST_BUCKET_BYTES, source)

    def all_gather_object(self, value: T) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value)
        return values
