"""Hooks hand each gradient to Horovod as backward produces it.

Horovod's `DistributedOptimizer` is not used: it reduces before Lightning's closure has run, drops the optimizer's
state, and ignores parameters that are unfrozen later.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any

import horovod.torch as hvd
import torch
import torch.distributed as dist
from torch import Tensor

from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.reduction import HookedEngine

# Horovod's own wait spins, and takes the core from the thread that it waits for.
_POLL_SECONDS = 1e-4


def _flat(tensor: Tensor) -> Tensor:
    """Horovod takes contiguous, real tensors with a dimension. It is a view if the tensor has no gaps."""
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(by_stride).reshape(-1)


class HorovodEngine(HookedEngine):
    wrap_order = ("cast", "optimizer", "broadcast")
    broadcast_at_start = False

    def __init__(
        self,
        ranks: Ranks,
        session: AbstractContextManager[None],
        *,
        compression: bool,
        average: bool,
        predivide: float | None,
        timeout: timedelta | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(ranks, **kwargs)
        self._session = session
        self._timeout = (timeout or dist.default_pg_timeout).total_seconds()
        self._compression, self._average = compression, average
        # Adding fp16 gradients up first could overflow.
        self._predivide = (predivide or ranks.size) if average else 1
        self._in_flight: dict[Tensor, tuple[int, Tensor]] = {}
        self._summed: set[Tensor] = set()

    def wrap_optimizer(self) -> None:
        # Its backward runs torch's NCCL collectives, which may deadlock with Horovod's if ranks order them differently.
        self.overlaps = not any(isinstance(module, torch.nn.SyncBatchNorm) for module in self.module.modules())
        self.watch_gradients()

    @torch.no_grad()
    def wrap_broadcast(self) -> None:
        self.until_release.enter_context(self._session)
        module = self.module
        tensors = self.starting_state(module.named_parameters())
        # What the cast rounded too, or ranks would agree on the weights and differ in their masters.
        originals = self.cast.originals | self.cast.original_buffers()
        tensors = [t for t in (*tensors, *(originals[t] for t in tensors if t in originals)) if t.numel()]
        copies = [tensor.detach().contiguous() for tensor in tensors]
        as_bytes = [_flat(values).view(torch.uint8) for values in copies]  # it has no bf16 or bool
        handles = [hvd.broadcast_async_(values, 0, name=f"start {number}") for number, values in enumerate(as_bytes)]
        for tensor, values, handle in zip(tensors, copies, handles, strict=True):
            hvd.synchronize(handle)
            if values.data_ptr() != tensor.data_ptr():
                tensor.copy_(values)

    def unwrap(self, *, together: bool = True) -> None:
        if self.wrapped and not together:
            # Stopping Horovod fails the other ranks too, and would hide the errors that they are about to raise.
            self.ranks.all_failed()
        super().unwrap(together=together)

    @contextmanager
    def stashing(self, params: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
        # Every rank has an earlier sum, and it is about to be added up again.
        if summed := [param.grad for param in params if param in self._summed and param.grad is not None]:
            torch._foreach_div_(summed, self.ranks.size)
        self._summed.difference_update(params)
        yield ()

    def send(self, param: Tensor) -> None:
        assert param.grad is not None
        if param.grad.stride() != param.stride():  # all ranks must lay it out alike
            param.grad = torch.empty_like(param).copy_(param.grad)
        if not param.numel():
            return
        grad = _flat(param.grad)
        if self._predivide != 1:
            grad.div_(self._predivide)
        sent = grad.half() if self._compression else grad.float() if grad.dtype == torch.bfloat16 else grad
        # By name: Horovod matches tensors across ranks by it.
        handle = hvd.allreduce_async_(sent, name=self._queue.names[param], op=hvd.Sum)
        self._in_flight[param] = handle, grad

    def receive(self, params: Sequence[Tensor]) -> None:
        in_flight, self._in_flight = self._in_flight, {}
        # Horovod's own check does not end a stall on tensors that it has reduced before.
        deadline = time.monotonic() + self._timeout
        for handle, grad in in_flight.values():
            while not hvd.poll(handle):
                if time.monotonic() > deadline:
                    raise dist.DistError(f"Horovod waited {self._timeout:g} s for the gradients of other ranks.")
                time.sleep(_POLL_SECONDS)
            if (result := hvd.synchronize(handle)) is not grad:
                grad.copy_(result)
            if self._average and self._predivide != self.ranks.size:
                grad.mul_(self._predivide / self.ranks.size)
        if not self._average:
            self._summed.update(params)
