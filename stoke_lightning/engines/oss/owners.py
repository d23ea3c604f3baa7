"""FairScale's OSS, as the part that gives each parameter an owner and sends the owner's result to all ranks."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from fairscale.optim import OSS
from torch import Tensor


@contextmanager
def as_trainable(params: Iterable[Tensor]) -> Iterator[None]:
    """FairScale lays out what requires a gradient right now, which `toggle_optimizer` changes within every batch."""
    frozen = [param for param in params if not param.requires_grad]
    for param in frozen:
        param.requires_grad_(True)
    try:
        yield
    finally:
        for param in frozen:
            param.requires_grad_(False)


class Owners(OSS):
    """Parameters of one type, since OSS's flat buffers refuse a mix. The user's optimizer does the stepping."""

    def __init__(self, params: list[Tensor], broadcast_fp16: bool, group: dist.ProcessGroup | None) -> None:
        # What lies in the flat buffers: all that has been trainable, each with its place there.
        self._places: dict[Tensor, Tensor] = {}
        self._wanted: set[Tensor] = set()
        # OSS hands each parameter to the least loaded rank, so the largest go first. Frozen ones count at their full
        # size too, or a backbone that is unfrozen later would all lie on one rank.
        ordered = sorted(params, key=lambda param: (not param.requires_grad, -param.numel()))
        with as_trainable(p for p in params if p.is_floating_point() or p.is_complex()):
            super().__init__(ordered, optim=torch.optim.SGD, broadcast_fp16=broadcast_fp16, lr=0.0)
        self.group = group  # given any but the default one, its constructor calls a deprecated function
        self.include(param for param in params if param.requires_grad)

    def owner(self, param: Tensor) -> int:
        return self._param_to_rank[param]

    def forget_buffers(self) -> None:
        """A torch optimizer refers to itself, and would keep them until the garbage collector runs."""
        self.buckets.clear()
        self._places = {}

    def include(self, params: Iterable[Tensor]) -> None:
        """Broadcast these parameters too, from now on."""
        self._wanted.update(param for param in params if param in self._param_to_rank)
        self._setup_flat_buffers()

    @torch.no_grad()
    def _setup_flat_buffers(self) -> None:
        if len(self._wanted) == len(self._places):
            return
        layouts = {param: torch.empty_like(param, device="meta").stride() for param in self._wanted}
        with as_trainable(self._wanted):
            super()._setup_flat_buffers()
        for param, strides in layouts.items():
            # OSS makes every parameter contiguous. Gradients and fused kernels go on assuming, say, channels-last.
            if param.stride() != strides:
                values = param.detach().clone()
                param.data = param.data.as_strided(param.shape, strides).copy_(values)
        self._places = {param: param.data for param in self._wanted}

    @torch.no_grad()
    def sync_weights(self) -> None:
        """As OSS's own broadcast, which waits for the whole device on CUDA."""
        # `RNN.flatten_parameters` and assignments to `.data` move a weight out of its buffer.
        moved = [(param, place) for param, place in self._places.items() if param.data_ptr() != place.data_ptr()]
        kept = [place.clone() for _, place in moved]  # the user may have that memory still
        for param, place in moved:
            place.copy_(param)
        buffers = [(rank, bucket.buffer) for buckets in self.buckets.values() for rank, bucket in buckets.items()]
        sent = [buffer.half() if self.broadcast_fp16 else buffer for _, buffer in buffers]
        works = [dist.broadcast(its, rank, self.group, True) for (rank, _), its in zip(buffers, sent, strict=True)]
        for work, tensor, (_, buffer) in zip(works, sent, buffers, strict=True):
            assert work is not None
            work.wait()
            if tensor is not buffer:
                buffer.copy_(tensor)
        for (param, place), before in zip(moved, kept, strict=True):
            param.copy_(place)
            place.copy_(before)
