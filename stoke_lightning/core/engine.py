"""The questions that an engine answers. The defaults describe a module that every rank holds whole."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import chain
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stoke_lightning.core.casting import Casting, CastModule
from stoke_lightning.core.ranks import Ranks
from stoke_lightning.core.shards import Shard, ShardView


def unused_parameters_error(names: Sequence[str]) -> RuntimeError:
    which = f"the parameters {list(names)}" if names else "some parameters"
    return RuntimeError(
        f"The backward pass did not reach {which} on this rank. If that is intended, pass find_unused_parameters=True "
        "to the strategy's class, or freeze them."
    )


class Engine:
    """One run of one module: from `wrap` to `unwrap`."""

    # Each stage names a `wrap_<stage>` method.
    wrap_order: ClassVar[tuple[str, ...]] = ("cast", "optimizer")
    broadcast_at_start = True
    broadcast_buffers = False

    module: nn.Module
    # What to call for a training forward.
    model: nn.Module
    view: ShardView
    cast: CastModule

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.wrapped = False

    # How to wrap and unwrap

    def wrap(self, module: nn.Module, optimizers: Sequence[Optimizer], casting: Casting) -> None:
        """Take a plain module that is on its device, and the optimizers that were made for it."""
        self.module = self.model = module
        self.optimizers = optimizers
        self.casting = casting
        if lazy := [name for name, param in module.named_parameters() if nn.parameter.is_lazy(param)]:
            raise ValueError(f"The parameters {lazy} have no shape yet. Run one forward pass before training.")
        if self.broadcast_at_start:
            # Before the cast: afterwards ranks would agree on the rounded weights and differ in their masters.
            self.ranks.broadcast(self._synced(chain(module.named_parameters(), module.named_buffers())))
        self.cast = CastModule(module, Casting())
        try:
            for stage in self.wrap_order:
                getattr(self, f"wrap_{stage}")()
        except BaseException:
            for param, original in self.cast.originals.items():
                param.data = original
            self.cast.undo()
            raise
        self.view = self.build_view()
        self.cast.originals.clear()
        self._frozen = [shard for shard in self.view if not shard.trains]
        for shard in self._frozen:
            if shard.master is not None and shard.has_own_master:
                shard.master.data = shard.master.data.cpu()  # only checkpoints and `unwrap` read it
        self.wrapped = True

    def wrap_cast(self) -> None:
        self.cast = CastModule(self.module, self.casting)

    def wrap_optimizer(self) -> None:
        """The user's optimizers need no wrapper: the step points them at the masters."""

    def release(self) -> None:
        """Take the engine's hooks off the module, with no collective."""

    @torch.no_grad()
    def unwrap(self, *, together: bool = True) -> None:
        """Leave the module plain, holding the masters.

        After a failure other ranks may be gone: with `together=False` a rank keeps the masters that it holds, and its
        copy of the other weights. The view outlives this, since it still tells where the optimizer state lies.
        """
        if not self.wrapped:
            return
        self.wrapped = False
        self.release()
        self.model = self.module
        self.view.read_weights(self.view)
        for shard in self.view:
            shard.weight.grad = None
            if not self.view.plain:
                self._restore(shard, together)
        self.cast.undo()

    def _restore(self, shard: Shard, together: bool) -> None:
        if together:
            value = self.view.gather(shard, shard.master, shard.dtype)
        else:
            value = shard.weight if shard.master is None else shard.master
        # New storage, as the weight may be a view of an engine's flat buffer.
        shard.param.data = torch.empty_like(shard.param, dtype=shard.dtype).copy_(value)
        if shard.master is not None:
            shard.master = shard.param

    # What this rank holds

    def build_view(self) -> ShardView:
        return ShardView(self.whole_shards(), self.ranks, self.casting, whole_gradients=True)

    def whole_shards(self) -> list[Shard]:
        shards = []
        for name, param in self.module.named_parameters():
            original = self.cast.originals.get(param)
            shard = Shard(name, param.shape, param.dtype, param, weight=param, master=param, trains=param.requires_grad)
            if original is not None:
                master = nn.Parameter(original) if self.casting.masters else param
                shard = replace(shard, dtype=original.dtype, master=master)
            shards.append(shard)
        return shards

    def refresh(self) -> None:
        """Take in the parameters that were unfrozen since the last call."""
        unfrozen = [shard for shard in self._frozen if shard.param.requires_grad]
        if not unfrozen:
            return
        self._frozen = [shard for shard in self._frozen if not shard.param.requires_grad]
        for shard in unfrozen:
            shard.trains = True
            if shard.master is not None and shard.has_own_master:
                shard.master.data = shard.master.data.to(shard.weight.device)
        self.on_unfreeze(unfrozen)

    def on_unfreeze(self, shards: Sequence[Shard]) -> None:
        """These shards are trained from now on. Called before their first backward."""

    # When gradients travel

    def before_forward(self) -> None:
        """Called before each training forward."""

    def no_sync(self) -> AbstractContextManager[None]:
        """Around forward and backward: gradients may stay on this rank."""
        return nullcontext()

    def backward(self, run: Callable[[], None]) -> None:
        run()

    def finish_reduction(self) -> None:
        """Leave the gradients averaged over ranks, whatever came before."""

    # How an update is published

    def publish(self, shards: Sequence[Shard]) -> None:
        """From the masters to the weights that forward uses, on every rank."""
        self.view.write_weights(shards)

    def sync_buffers(self) -> None:
        """Give every rank the buffers of rank 0, which are those that a checkpoint holds."""
        if self.broadcast_buffers:
            self.ranks.broadcast(self._synced(self.module.named_buffers()))

    def _synced(self, named: Iterable[tuple[str, Tensor]]) -> list[Tensor]:
        ignored = getattr(self.module, "_ddp_params_and_buffers_to_ignore", ())
        return [tensor for name, tensor in named if name not in ignored]
