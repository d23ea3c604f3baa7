"""The two FairScale engines: what a rank holds, and how updated weights reach every rank."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.base import Engine
from stoke_lightning.engines.ddp import DDPEngine
from stoke_lightning.engines.oss.owners import Owners
from stoke_lightning.engines.oss.sharded_ddp import OrderedSDDP
from stoke_lightning.engines.reduction import ReducedGradients, WindowEngine
from stoke_lightning.modules.casting import refuse_overlapping_parameters
from stoke_lightning.sharding.layout import Owned
from stoke_lightning.sharding.shards import Shard, ShardView

# A collective of its own for such a gradient is nearly all latency. Every rank keeps a bucket for each owner.
_SMALL_NUMEL, _MOST_BUCKET_NUMEL = 2**14, 2**20


class _OwnedParameters(Engine):
    """Every rank has all weights. Each parameter's master and optimizer state lie, whole, with its owner."""

    whole_gradients: bool

    def __init__(self, ranks: Ranks, *, broadcast_fp16: bool, **kwargs: Any) -> None:
        super().__init__(ranks, **kwargs)
        self._broadcast_fp16 = broadcast_fp16

    def wrap_optimizer(self) -> None:
        refuse_overlapping_parameters(self.module, "sharding")
        by_type: dict[torch.dtype, list[Tensor]] = {}
        for param in self.module.parameters():
            by_type.setdefault(param.dtype, []).append(param)
        self.owners = {dtype: Owners(its, self._rounds(dtype), self.ranks.group) for dtype, its in by_type.items()}

    def _rounds(self, dtype: torch.dtype) -> bool:
        return self._broadcast_fp16 and dtype in (torch.float32, torch.float64)

    def build_view(self) -> ShardView:
        shards = self.whole_shards()
        for shard in shards:
            owner = self.owners[shard.weight.dtype].owner(shard.param)
            shard.layout = Owned(shard.shape.numel(), owner, self.ranks.rank)
            if owner != self.ranks.rank:
                shard.master = None
            elif self._rounds(shard.weight.dtype):
                # FairScale would round the owner's copy too, and lose every update below fp16's resolution.
                shard.master, shard.rounding = nn.Parameter(shard.weight.detach().clone()), torch.float16
        return ShardView(shards, self.ledger, self.cast, whole_gradients=self.whole_gradients)

    def on_unfreeze(self, shards: Sequence[Shard]) -> None:
        for owners in self.owners.values():
            owners.include(shard.param for shard in shards)

    def sync_weights(self, shards: Sequence[Shard]) -> None:
        super().sync_weights(shards)
        for owners in self.owners.values():
            owners.sync_weights()

    def release(self) -> None:
        super().release()
        for owners in self.owners.values():
            owners.forget_buffers()
        self.owners = {}


class OSSEngine(_OwnedParameters, DDPEngine):
    whole_gradients = True


class SDDPEngine(_OwnedParameters, WindowEngine):
    wrap_order = ("cast", "optimizer", "model")
    whole_gradients = False
    model: OrderedSDDP

    def __init__(
        self,
        ranks: Ranks,
        *,
        broadcast_fp16: bool,
        broadcast_at_start: bool,
        allow_unfreezing: bool,
        warn_on_unfreezing: bool,
        arguments: dict[str, Any],
        **window: Any,
    ) -> None:
        super().__init__(ranks, broadcast_fp16=broadcast_fp16, **window)
        self.broadcast_at_start = broadcast_at_start
        self._allow_unfreezing = allow_unfreezing
        self._warn_on_unfreezing = warn_on_unfreezing
        self._arguments = arguments

    def wrap_model(self) -> None:
        types = sorted({str(param.dtype) for param in self.module.parameters() if param.requires_grad})
        if self._arguments["reduce_buffer_size"] and len(types) > 1:
            raise ValueError(
                f"reduce_buffer_size={self._arguments['reduce_buffer_size']} needs parameters of one type, and these "
                f"are {' and '.join(types)} (O2 keeps BatchNorm in fp32). Pass reduce_buffer_size=0."
            )
        owners = list(self.owners.values())
        if self._arguments["reduce_buffer_size"] is None:
            self._arguments["reduce_buffer_size"] = 0 if self._arguments["reduce_fp16"] else self._small_gradients()
        # FairScale would broadcast the buffers one at a time.
        self.model = OrderedSDDP(
            self.module, owners, self.ranks, self.find_unused, broadcast_buffers=False, **self._arguments
        )

    def _small_gradients(self) -> int:
        """The most elements of them that one rank owns. FairScale fills each owner's bucket from the smallest up."""
        owned = [0] * self.ranks.size
        for param in self.module.parameters():
            if param.requires_grad and param.numel() <= _SMALL_NUMEL:
                owned[self.owners[param.dtype].owner(param)] += param.numel()
        return min(max(owned) + 1, _MOST_BUCKET_NUMEL) if any(owned) else 0  # it leaves the last element unused

    def release(self) -> None:
        if isinstance(self.model, OrderedSDDP):
            self.model.remove_hooks()
        super().release()

    def on_unfreeze(self, shards: Sequence[Shard]) -> None:
        names = [shard.name for shard in shards]
        if not self._allow_unfreezing:
            raise RuntimeError(
                f"{names} were unfrozen during the run, and their gradients would not be averaged. Pass "
                "auto_refresh_trainable=True."
            )
        if self._warn_on_unfreezing:
            warnings.warn(f"{len(names)} parameters were unfrozen, and are trained from now on.", stacklevel=2)
        super().on_unfreeze(shards)
        self.model.refresh_trainable()

    def build_view(self) -> ShardView:
        view = super().build_view()
        self._gradients = ReducedGradients(view, reuses_buffer=False)
        return view

    def watch_loss(self, loss: Tensor) -> AbstractContextManager[Any]:
        self.model.queue.look_at(loss)
        return super().watch_loss(loss)

    def backward(self, run: Callable[[], None]) -> None:
        with self._gradients.stashing() as earlier:
            # A `.grad` cannot be both a reduced one and this rank's own.
            skips_reduction = self.skips_reduction and not earlier
            with self.model.no_sync() if skips_reduction else nullcontext():
                missed = self.model.run_backward(run, earlier)
            self._collect()
            if not skips_reduction and not self.find_unused:
                self.drop_unused_gradients(missed)

    def finish_reduction(self) -> None:
        if self.model.has_unreduced:
            with self._gradients.stashing():
                self.model.finish_reduction()
                self._collect()

    def _collect(self) -> None:
        for param in self.model.take_reduced():
            local, param.grad = param.grad, None
            self._gradients.add(self.view[param], param.new_empty(0) if local is None else local)
