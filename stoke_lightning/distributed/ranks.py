"""The collectives that shared code may use, whichever library carries them."""

import time
from collections.abc import Sequence
from typing import Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from stoke_lightning.distributed.agreement import Agreement
from stoke_lightning.distributed.links import any_is_broken
from stoke_lightning.distributed.shared_memory import collectives_so_far

T = TypeVar("T")


class Ranks:
    """A job of one process, where every collective is the identity."""

    rank = 0
    size = 1
    # The host-side rank agreement. None for one rank, and under Lightning's own strategies.
    agreement: Agreement | None = None
    # The process group of all ranks in which an engine moves its tensors. None stands for the default one.
    group: dist.ProcessGroup | None = None

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def all_reduce(self, tensor: Tensor, op: Literal["sum", "max"] = "sum") -> Tensor:
        """Reduce in place, and return the tensor."""
        return tensor

    def broadcast(self, tensors: Sequence[Tensor], source: int = 0) -> None:
        """Overwrite the tensors with those of rank `source`."""

    def all_gather(self, tensor: Tensor) -> Tensor:
        """The ranks' flat tensors, concatenated."""
        return tensor

    def all_gather_object(self, value: T) -> list[T]:
        return [value]

    def all_failed(self) -> bool:
        """After an exception: whether every rank stopped at the same collective, so that more of them are safe."""
        return True

    def any(self, flags: Sequence[bool]) -> list[bool]:
        """For each flag, whether some rank set it. Waits for the device."""
        votes = torch.tensor(flags, dtype=torch.int32, device=self.device)
        return [bool(vote) for vote in self.all_reduce(votes, "max").tolist()]


class TorchRanks(Ranks):
    """All ranks of `torch.distributed`."""

    _BROADCAST_BUCKET_BYTES = 32 * 2**20
    _FAILURE_WAIT_SECONDS = 3

    def __init__(
        self, device: torch.device, agreement: Agreement | None = None, group: dist.ProcessGroup | None = None
    ) -> None:
        super().__init__(device)
        self.agreement, self.group = agreement, group
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()

    def all_reduce(self, tensor: Tensor, op: Literal["sum", "max"] = "sum") -> Tensor:
        if tensor.is_sparse:
            assert op == "sum"
            return tensor.copy_(self._sparse_sum(tensor.coalesce()))
        dist.all_reduce(tensor, dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX, self.group)
        return tensor

    def _sparse_sum(self, tensor: Tensor) -> Tensor:
        """NCCL takes only dense tensors. The host waits for the numbers of rows."""
        counts = self.all_gather(torch.tensor([tensor._nnz()], device=tensor.device)).tolist()

        def of_all_ranks(rows: Tensor) -> Tensor:
            padded = rows.new_zeros(max(*counts, 1), *rows.shape[1:])
            padded[: len(rows)] = rows
            each = self.all_gather(padded.view(-1)).view(self.size, *padded.shape)
            return torch.cat([theirs[:count] for theirs, count in zip(each, counts, strict=True)])

        indices, values = of_all_ranks(tensor._indices().T).T, of_all_ranks(tensor._values())
        return torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=False).coalesce()

    def broadcast(self, tensors: Sequence[Tensor], source: int = 0) -> None:
        data = [tensor.data for tensor in tensors]
        if len(data) == 1 and data[0].is_contiguous():
            dist.broadcast(data[0], source, self.group)
        elif data:
            group = self.group or dist.group.WORLD
            assert group is not None
            dist._broadcast_coalesced(group, data, self._BROADCAST_BUCKET_BYTES, source)

    def all_gather_object(self, value: T) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value)
        return values

    def all_gather(self, tensor: Tensor) -> Tensor:
        joined = tensor.new_empty(self.size * tensor.numel())
        dist.all_gather(list(joined.view(self.size, -1)), tensor, self.group)
        return joined

    def all_failed(self) -> bool:
        if any_is_broken():
            return False
        # Through the store, which a rank that is still in a collective does not disturb.
        key, deadline = f"stoke/{collectives_so_far()}", time.monotonic() + self._FAILURE_WAIT_SECONDS
        store = dist.distributed_c10d._get_default_store()
        try:
            count = store.add(key, 1)
            while count < self.size and time.monotonic() < deadline:
                time.sleep(0.01)
                count = store.add(key, 0)
            # The first verdict stands, so a rank that comes late does not go on alone.
            return store.compare_set(f"{key}/all", "", str(count == self.size)) == b"True"
        except dist.DistError:  # the rank that hosted the store is gone
            return False
