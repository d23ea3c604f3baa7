"""Summing the gradients of half-precision weights in fp32, over the backward passes of a window.

Autograd adds to a `.grad` in place, in that tensor's type. So a gradient that is there before a pass is widened, and an
engine rounds the sum once, when it reduces it. A sum that is reduced already is not sent again: it is added afterwards.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from stoke_lightning.engines.base import Engine
from stoke_lightning.modules.casting import HALF_TYPES
from stoke_lightning.sharding.shards import allow_wider_gradients, is_reduced, put_grad
from stoke_lightning.sharding.tensor import ShardedTensor


@contextmanager
def summing_in_fp32(engine: Engine) -> Iterator[None]:
    """Around `Engine.backward`."""
    allow_wider_gradients()
    earlier = [shard for shard in engine.view if shard.param.grad is not None and shard.param.dtype in HALF_TYPES]
    for shard in earlier:
        grad = shard.param.grad
        if not isinstance(grad, ShardedTensor) or is_reduced(shard, grad):
            shard.cast_grad(torch.float32)
    reduced = {shard.param: shard.param.grad for shard in earlier} if engine.would_reduce_again else {}
    for param in reduced:
        param.grad = None
    try:
        yield
        if reduced:  # a `.grad` cannot be both a reduced one and this rank's own
            engine.finish_reduction()
    finally:
        for param, total in reduced.items():
            assert total is not None
            if param.grad is not None:
                total = param.grad + total if total.is_sparse or total.requires_grad else total.add_(param.grad)
            put_grad(param, total)
