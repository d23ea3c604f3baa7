"""What the engines share whose ranks hold shards of the gradients."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch
from torch import Tensor

from stoke_lightning.sharding.shards import Shard, ShardView, is_reduced, put_back_grad
from stoke_lightning.sharding.tensor import ShardedTensor
from stoke_lightning.sharding.values import Value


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
