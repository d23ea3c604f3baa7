"""FSDP2 on CPU ranks, where its defaults cost more than the maths.

gloo gathers through a copy, and scatters by reducing everything on every rank. The host has no caching allocator
either, so new buffers for each unit would be faulted in each time, and leave holes in the heap.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage

_MOST_BUFFERS = 3


class HostMemory:
    """What the flat parameters of one module pass on to each other."""

    def __init__(self) -> None:
        self._passing = Buffers()
        self._gradients: list[Buffers] = []
        # The memory of whole weights that were freed last, up to the size of the largest flat parameter.
        self._spare: list[UntypedStorage] = []
        self._room = 0

    def serve(self, module: Any, params: Sequence[Any], nbytes: int) -> None:
        """`module` is sharded, and `params` are FSDP's own records of its weights."""
        self._gradients.append(Buffers())
        module.set_custom_all_gather(_AllGather(self._passing))
        module.set_custom_reduce_scatter(_ReduceScatter(self._passing, self._gradients[-1]))
        self._room = max(self._room, nbytes)
        for param in params:
            param.alloc_all_gather_outputs = partial(self._fill, param)
            param.free_unsharded_param = partial(self._empty, param)

    def _fill(self, param: Any) -> None:
        for whole in param.all_gather_outputs:
            if not (storage := whole.untyped_storage()).nbytes():
                sizes = [spare.nbytes() for spare in self._spare]
                found = self._spare.pop(sizes.index(whole.nbytes)) if whole.nbytes in sizes else None
                storage.resize_(whole.nbytes) if found is None else storage._swap_data_ptr_(found)

    def _empty(self, param: Any) -> None:
        for whole in param.all_gather_outputs:
            if (storage := whole.untyped_storage()).nbytes():
                if not storage.resizable():  # the array would go on reading memory that another weight has by then
                    raise RuntimeError(
                        "A NumPy array shares the memory of a gathered weight, which is freed after its unit has run. "
                        "Make the array from a copy: `weight.detach().clone().numpy()`."
                    )
                if hasattr(storage, "_swap_data_ptr_"):
                    self._spare.append(UntypedStorage(0, device="cpu"))
                    storage._swap_data_ptr_(self._spare[-1])
                else:  # an older torch cannot pass memory on
                    storage.resize_(0)
        while sum(spare.nbytes() for spare in self._spare) > self._room:
            del self._spare[0]

    def release(self) -> None:
        self._spare, self._room = [], 0
        for buffers in (self._passing, *self._gradients):
            buffers.held = []


class Buffers:
    """Hands a buffer out again once no tensor refers to it."""

    def __init__(self) -> None:
        self.held: list[UntypedStorage] = []

    def take(self, size: Sequence[int], dtype: torch.dtype) -> Tensor:
        nbytes = math.prod(size) * dtype.itemsize
        free = [storage for storage in self.held if torch._C._storage_Use_Count(storage._cdata) == 1]
        found = next((storage for storage in free if storage.nbytes() >= nbytes), None)
        if found is None:
            found = UntypedStorage(nbytes, device="cpu")
            self.held = [*(storage for storage in self.held if storage not in free), found][-_MOST_BUFFERS:]
        return torch.empty(0, dtype=dtype, device="cpu").set_(found, 0, size)  # type: ignore[call-overload]


class _AllGather:
    def __init__(self, passing: Buffers) -> None:
        self._passing = passing

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._passing.take(size, dtype)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        """The input is this rank's row of the output."""
        rows = enumerate(output_tensor.view(group.size(), -1))
        works: list[Any] = [dist.broadcast(row, group=group, group_src=rank, async_op=True) for rank, row in rows]
        for work in works:
            work.wait()


class _ReduceScatter:
    """FSDP allocates the input, which is soon free, and then the output, which becomes the gradient."""

    def __init__(self, passing: Buffers, gradients: Buffers) -> None:
        self._sources = [passing, gradients]

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        self._sources.reverse()
        return self._sources[-1].take(size, dtype)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        rank, size = group.rank(), group.size()
        rows = input_tensor.view(size, -1)
        for distance in range(1, size):
            sending: Any = dist.isend(rows[(rank + distance) % size], group=group, group_dst=(rank + distance) % size)
            dist.recv(output_tensor, group=group, group_src=(rank - distance) % size)
            sending.wait()
            if distance < size - 1:
                rows[rank].add_(output_tensor)
        if size == 1:  # nothing was received; torch 2.9 calls this for a group of one too
            output_tensor.copy_(rows[rank])
        else:
            output_tensor.add_(rows[rank])
        if op == dist.ReduceOp.AVG:
            output_tensor.div_(size)
