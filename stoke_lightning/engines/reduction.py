"""Reducing gradients, for the engines that are told when to and do not decide it themselves."""

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.base import Engine
from stoke_lightning.modules.graphs import has_reentrant_checkpoint
from stoke_lightning.sharding.shards import Shard, ShardView, is_reduced, put_back_grad
from stoke_lightning.sharding.tensor import ShardedTensor
from stoke_lightning.sharding.values import Value


def sparse_gradient_error(name: str) -> RuntimeError:
    return RuntimeError(f"{name!r} has a sparse gradient, which this engine cannot send. Use strategy='stoke_oss'.")


class SendQueue:
    """Sends gradients while backward runs, in an order that all ranks share.

    Sending each one when it appears would make ranks whose graphs differ add up different tensors.
    """

    def __init__(self, module: nn.Module, ranks: Ranks) -> None:
        self.names: dict[Tensor, str] = {param: name for name, param in module.named_parameters()}
        self._ranks = ranks
        self._waiting: deque[Tensor] | None = None
        self._ready: dict[Tensor, None] = {}
        # A parameter gets a gradient from each reentrant checkpoint that uses it. How many there were in this pass, and
        # the most in any.
        self._arrivals: Counter[Tensor] = Counter()
        self._expected: Counter[Tensor] = Counter()
        self._counts_first = False
        self.cover(())

    def cover(self, params: Collection[Tensor]) -> None:
        # A guess until the first backward has shown the real order.
        self.order = [param for param in reversed(self.names) if param in params]
        self._order_known = False

    def look_at(self, loss: Tensor) -> None:
        """Before backward. A first pass that may give a parameter several gradients sends none until it is over."""
        self._counts_first = not self._order_known and has_reentrant_checkpoint(loss)

    def during(
        self,
        run: Callable[[], None],
        params: Collection[Tensor],
        send: Callable[[Tensor], None],
        excused: Collection[Tensor] = (),
    ) -> list[Tensor]:
        """Run backward, and send each of `params` once. Returns those, less the `excused`, that had no gradient."""
        waiting = self._waiting = deque(param for param in self.order if param in params)
        self._ready, self._arrivals, self._send = {}, Counter(), send
        try:
            run()
        finally:
            self._waiting = None
            del self._send
        missed = [param for param in waiting if param.grad is None and param not in excused]
        for param in waiting:
            self._expected[param] = max(self._expected[param], self._arrivals[param])
            send(param)
        return missed

    def gradient_to_send(self, param: Tensor) -> Tensor:
        """Every rank must send one, so a parameter that has none here gets zeros."""
        if param.grad is None:
            param.grad = torch.zeros_like(param)
        if param.grad.is_sparse:
            raise sparse_gradient_error(self.names[param])
        if param.grad.dtype != param.dtype:  # a sum in fp32
            param.grad = param.grad.to(param.dtype)
        return param.grad

    def learn_order(self) -> None:
        if not self._order_known:
            self._order_known = True
            arrival = self._ranks.all_gather_object([self.names[param] for param in self._ready])[0]
            position = {name: index for index, name in enumerate(arrival)}
            self.order.sort(key=lambda param: position.get(self.names[param], len(position)))

    def on_gradient(self, param: Tensor) -> None:
        if self._waiting is None:
            return
        if param in self._ready and not any(param is other for other in self._waiting):
            raise RuntimeError(
                f"{self.names[param]!r} got more gradients in this backward pass than in the first, and was sent "
                "too soon. Checkpoint activations with use_reentrant=False, or pass find_unused_parameters=True."
            )
        if param.grad is not None:
            self._arrivals[param] += 1
            if self._arrivals[param] >= self._expected[param]:
                self._ready.pop(param, None)
                self._ready[param] = None
        while self._waiting and self._waiting[0] in self._ready and not self._counts_first:
            self._send(self._waiting.popleft())


class WindowEngine(Engine):
    """Knows whether more batches of the accumulation window follow, and keeps DDP's rhythm for buffers."""

    communicates = True

    def __init__(self, ranks: Ranks, *, broadcast_buffers: bool, no_sync: bool, find_unused: bool) -> None:
        super().__init__(ranks)
        self.broadcast_buffers = broadcast_buffers
        self.find_unused = find_unused
        self._no_sync = no_sync
        self._mid_window = False

    @property
    def skips_reduction(self) -> bool:
        """Whether this backward pass may leave its gradients on this rank."""
        return self._mid_window and self._no_sync

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._mid_window = self._mid_window, True
        try:
            yield
        finally:
            self._mid_window = before

    def after_forward(self, backward_follows: bool) -> None:
        super().after_forward(backward_follows)
        self._buffers_changed = not self._mid_window


class HookedEngine(WindowEngine):
    """Every rank has all weights, and hooks hand each gradient to `send`."""

    # Whether gradients are sent while backward runs, or after it.
    overlaps = True

    def watch_gradients(self) -> None:
        self._queue = SendQueue(self.module, self.ranks)
        # Parameters whose gradient has a part that was not reduced yet.
        self._open: set[Tensor] = set()
        self._watch([param for param in self.module.parameters() if param.requires_grad])

    def on_unfreeze(self, shards: Sequence[Shard]) -> None:
        self._watch([shard.param for shard in shards])

    def _watch(self, params: Sequence[Tensor]) -> None:
        self._queue.cover({*self._queue.order, *params})
        for param in params if self.overlaps else ():
            self.until_release.enter_context(param.register_post_accumulate_grad_hook(self._queue.on_gradient))

    def send(self, param: Tensor) -> None:
        """Start averaging this dense gradient."""
        raise NotImplementedError

    def receive(self, params: Sequence[Tensor]) -> None:
        """Wait for all that was sent, and leave the results on the parameters."""
        raise NotImplementedError

    def stashing(self, params: Sequence[Tensor]) -> AbstractContextManager[Collection[Tensor]]:
        """Around backward. Yields those whose earlier, reduced gradient was taken away, and is added at the end."""
        return nullcontext(())

    def watch_loss(self, loss: Tensor) -> AbstractContextManager[Any]:
        self._queue.look_at(loss)
        return super().watch_loss(loss)

    def backward(self, run: Callable[[], None]) -> None:
        taking_part = [param for param in self._queue.order if param.requires_grad]
        self._open.update(taking_part)
        with self.stashing(taking_part) as earlier:
            if self.skips_reduction and not earlier:
                run()
            elif self.find_unused or self.skips_reduction:
                run()
                self._reduce_what_is_open()
            else:
                missed = self._queue.during(run, self._open, self._send, earlier)
                self._receive([param for param in self._queue.order if param in self._open])
                self.drop_unused_gradients(missed)
                self._queue.learn_order()

    @property
    def would_reduce_again(self) -> bool:
        return self.view.whole_gradients and not self._open

    def finish_reduction(self) -> None:
        if self._open:
            with self.stashing(()):
                self._reduce_what_is_open()

    def _reduce_what_is_open(self) -> None:
        params = [param for param in self._queue.order if param in self._open]
        used = self.ranks.any([param.grad is not None for param in params])
        params = [param for param, is_used in zip(params, used, strict=True) if is_used]
        for param in params:
            self._send(param)
        self._receive(params)

    @torch.no_grad()
    def _send(self, param: Tensor) -> None:
        self._queue.gradient_to_send(param)
        self.send(param)

    @torch.no_grad()
    def _receive(self, params: Sequence[Tensor]) -> None:
        self._open = set()
        if params:
            self.receive(params)


class ReducedGradients:
    """Puts reduced shards on the user's parameters. During backward, `.grad` is this rank's own, whole gradient.

    Some engines hand out views of a buffer that the next backward overwrites. Copying them right away would double
    the gradients' memory, so that is done only for those that something still refers to by then.
    """

    def __init__(self, view: ShardView, *, reuses_buffer: bool) -> None:
        self._view, self._reuses_buffer = view, reuses_buffer
        self._views: WeakSet[Value] = WeakSet()
        self._earlier: dict[Shard, ShardedTensor] = {}

    @contextmanager
    def stashing(self) -> Iterator[set[Tensor]]:
        """Around a backward pass or a reduction. Yields the parameters that have a reduced gradient from before."""
        for value in self._views:
            value.local = value.local.clone()
        self._views.clear()
        for shard in self._view:
            if isinstance(grad := shard.param.grad, ShardedTensor):
                reduced = is_reduced(shard, grad)
                shard.param.grad = None if reduced else grad.plain()
                if reduced:
                    self._earlier[shard] = grad
        try:
            yield {shard.param for shard in self._earlier}
        finally:
            while self._earlier:
                self._put_back(*self._earlier.popitem())
            self._view.ledger.after_write()

    def _put_back(self, shard: Shard, grad: ShardedTensor) -> None:
        if not grad.value.held:
            self._view.ledger.share(grad.value)
        put_back_grad(shard.param, grad)

    @torch.no_grad()
    def add(self, shard: Shard, local: Tensor) -> None:
        """Every rank must call it, also with an empty shard."""
        if (earlier := self._earlier.pop(shard, None)) is not None:
            earlier.value.local.add_(local.reshape(-1).to(earlier.value.local.device))
            self._put_back(shard, earlier)
            return
        shard.put_reduced_grad(self._view.ledger, local.detach())
        if self._reuses_buffer:
            self._views.add(shard.param.grad.value)  # type: ignore[union-attr]
