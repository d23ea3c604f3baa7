"""FairScale's ShardedDataParallel, with the ways in which it silently gives wrong gradients closed."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from fairscale.nn.data_parallel import ShardedDataParallel
from fairscale.nn.misc import GradBucket
from torch import Tensor, nn

from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.oss.owners import Owners, as_trainable
from stoke_lightning.engines.reduction import SendQueue
from stoke_lightning.sharding.shards import put_back_grad
from stoke_lightning.utils.overrides import overriding_class

_has_room_for = GradBucket.can_add_grad_view


def _fits_into(bucket: GradBucket, param: Tensor) -> bool:
    """A weight that is unfrozen later may have another type, and is then reduced alone."""
    return param.dtype == bucket.buffer.dtype and _has_room_for(bucket, param)


class OrderedSDDP(ShardedDataParallel):
    """Reduces each gradient to its owner, in an order that all ranks share.

    FairScale sends a gradient when it appears, and once for each forward. Ranks whose graphs differ then add up
    different tensors, and a gradient that the window's last batch does not touch is never sent. Here its hooks only
    report that a gradient is ready, and its reduce functions are called from one queue.
    """

    _should_accumulate_grads: bool  # true inside `no_sync`

    def __init__(self, module: nn.Module, owners: list[Owners], ranks: Ranks, find_unused: bool, **kwargs: Any) -> None:
        # The engine synchronises the start and follows unfreezing, for all wrappers alike.
        super().__init__(module, owners, sync_models_at_startup=False, auto_refresh_trainable=False, **kwargs)
        self._ranks, self._process_group = ranks, ranks.group
        self._find_unused = find_unused
        self.queue = SendQueue(module, ranks)
        self._senders: dict[Tensor, Callable[[], None]] = {}
        self._slots: dict[Tensor, Tensor] = {}
        # Parameters whose gradient has a part that was not reduced yet, and those that have just reached their owner.
        self._open: set[Tensor] = set()
        self._reduced: list[Tensor] = []
        self._unwaited_bytes = 0
        self._most_unwaited_bytes = min(sum(param.nbytes for param in module.parameters()) // 8, 2**28)
        self.refresh_trainable()

    def train(self, mode: bool = True) -> "OrderedSDDP":
        """In eval mode FairScale stops reducing, and after validation Lightning restores only the inner module."""
        self.module.train(mode)
        return self

    def refresh_trainable(self) -> None:
        grads = {param: param.grad for param in self._all_params}
        for param in grads:
            param.grad = None
        self._grad_to_be_reduced.clear()
        with as_trainable(self._senders), overriding_class(GradBucket, can_add_grad_view=_fits_into):
            super().refresh_trainable()
        # FairScale makes gradients views of its buckets for good. `zero_grad` would cut that link, and a weight that is
        # never used would get a gradient, and so decay. They are copied in and out instead.
        self._slots = {p: p.grad for bucket in self._bucket_list for p in bucket._params}
        for param, grad in grads.items():
            param.grad = None
            if grad is not None:
                put_back_grad(param, grad)
        self.queue.cover(self._senders)

    def _get_reduce_fn(self, index: int, param: Tensor, dst_rank: int) -> Callable[..., None]:
        self._senders[param] = super()._get_reduce_fn(index, param, dst_rank)
        return lambda *_: self.queue.on_gradient(param)

    def remove_hooks(self) -> None:
        while self._grad_hooks:
            self._grad_hooks.pop().remove()
        # These refer back to the wrapper, and would keep its buffers alive until the garbage collector runs.
        for held in (self._grad_accs, self._manual_reduce, self._senders):
            held.clear()

    def run_backward(self, run: Callable[[], None], excused: Collection[Tensor]) -> list[Tensor]:
        """Returns the parameters, less the `excused`, for which this rank has sent zeros."""
        self._open.update(param for param in self.queue.order if param.requires_grad)
        if self._should_accumulate_grads or self._find_unused:
            run()
            if not self._should_accumulate_grads:
                self.finish_reduction()
            return []
        self._begin()
        missed = self.queue.during(run, self._open, self._send, excused)
        self._end()
        self.queue.learn_order()
        return missed

    @property
    def has_unreduced(self) -> bool:
        return bool(self._open)

    def take_reduced(self) -> list[Tensor]:
        """The parameters whose `.grad` has been reduced since the last call. Only the owner has it."""
        reduced, self._reduced = self._reduced, []
        return reduced

    def finish_reduction(self) -> None:
        """Reduce whatever some rank has a gradient for, with no overlap."""
        if not self._open:
            return
        accumulating, self._should_accumulate_grads = self._should_accumulate_grads, False
        params = self._begin()
        for param, used in zip(params, self._ranks.any([param.grad is not None for param in params]), strict=True):
            if used:
                self._send(param)
            else:
                self._open.remove(param)
        self._end()
        self._should_accumulate_grads = accumulating

    def _begin(self) -> list[Tensor]:
        self._clear_counters()
        self._bucket_flush_callback_set = True  # `_end` flushes, also outside a backward pass
        return [param for param in self.queue.order if param in self._open]

    @torch.no_grad()
    def _send(self, param: Tensor) -> None:
        grad = self.queue.gradient_to_send(param)
        if param in self._slots:
            param.grad = self._slots[param].copy_(grad)
        self._senders[param]()
        self._unwaited_bytes += grad.nbytes
        # FairScale frees a gradient once it sees its reduction completed, and a host that runs ahead never does.
        if not grad.is_cpu and self._unwaited_bytes > self._most_unwaited_bytes and self._work_handles:
            latest, self._unwaited_bytes = self._work_handles.pop(), 0
            self._consume_work_handles()  # the stream waits, not the host
            self._work_handles.append(latest)

    @torch.no_grad()
    def _end(self) -> None:
        self._flush_reduce_calls()
        for param in self._open.intersection(self._slots):
            owned = self._trainable_param_to_rank[param] == self._ranks.rank
            param.grad = torch.empty_like(param).copy_(self._slots[param]) if owned else None
        self._reduced += [param for param in self.queue.order if param in self._open]
        self._open = set()
