"""The questions that an engine answers. The defaults describe a module that every rank holds whole."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any, ClassVar
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stoke_lightning.core.casting import Casting, CastModule
from stoke_lightning.core.names import plain_parameters
from stoke_lightning.core.ranks import Ranks
from stoke_lightning.core.shards import Shard, ShardView
from stoke_lightning.core.staging import FreedMemory, return_freed_memory


def unused_parameters_error(names: Sequence[str]) -> RuntimeError:
    which = f"the parameters {list(names)}" if names else "some parameters"
    return RuntimeError(
        f"The backward pass did not reach {which} on this rank. If that is intended, pass find_unused_parameters=True "
        "to the strategy's class, or freeze them."
    )


def plain_backward_error() -> RuntimeError:
    return RuntimeError(
        "These gradients come from a plain `loss.backward()`, so they were not scaled or averaged over ranks. "
        "Call `self.manual_backward(loss)`."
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
        # Whether the module has other, whole parameters for a while, which forward must use as they are.
        self.aside = False
        # Closed when the engine lets go of the module, with no collective. Also after half a `wrap`.
        self.until_release = ExitStack()

    # How to wrap and unwrap

    def wrap(self, module: nn.Module, optimizers: Sequence[Optimizer], casting: Casting) -> None:
        """Take a plain module that is on its device, and the optimizers that were made for it."""
        self.module = self.model = module
        self.optimizers = optimizers
        self.casting = casting
        if lazy := [name for name, param in module.named_parameters() if nn.parameter.is_lazy(param)]:
            raise ValueError(f"The parameters {lazy} have no shape yet. Run one forward pass before training.")
        dense = [param for param in module.parameters() if param.layout == torch.strided]
        self._strides = {param: torch.empty_like(param, device="meta").stride() for param in dense}
        if self.broadcast_at_start:
            # Before the cast: afterwards ranks would agree on the rounded weights and differ in their masters.
            self.ranks.broadcast(self.synced(chain(module.named_parameters(), module.named_buffers())))
        self.cast = CastModule(module, Casting())
        try:
            for stage in self.wrap_order:
                getattr(self, f"wrap_{stage}")()
        except BaseException:
            self.until_release.close()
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
        RUNNING.add(self)

    def describe(self, module: nn.Module) -> None:
        """In place of `wrap`: only build the view of a plain module, which something else runs."""
        self.module = self.model = module
        self.casting = Casting()
        self.cast = CastModule(module, self.casting)
        self.view = self.build_view()

    def wrap_cast(self) -> None:
        self.cast = CastModule(self.module, self.casting)

    def wrap_optimizer(self) -> None:
        """The user's optimizers need no wrapper: the step points them at the masters."""

    def release(self) -> None:
        """Take the engine's hooks off the module, with no collective."""
        self.until_release.close()

    @torch.no_grad()
    def unwrap(self, *, together: bool = True) -> None:
        """Leave the module plain, holding the masters.

        After a failure (`together=False`) other ranks may be gone. Unless all failed alike, a rank keeps the masters
        that it holds, and its copy of the other weights. The view outlives this, since it still tells where the
        optimizer state lies.
        """
        if not self.wrapped:
            return
        together = together or (self.view.sharded and self.ranks.all_failed())
        self.wrapped = False
        RUNNING.discard(self)
        self.release()
        self.model = self.module
        self.view.read_weights(self.view)
        for shard in self.view:
            shard.param.grad = None
        if self.view.sharded:
            return_freed_memory()  # before the whole weights come
        freed = FreedMemory()
        for shard in () if self.view.plain else self.view:
            # From now on the master only tells the shape of this rank's optimizer state.
            outline = None if shard.master is None else torch.empty_like(shard.master, device="meta")
            self.restore(shard, together)
            shard.weight, shard.master = shard.param, outline
            freed.note(2 * shard.param.nbytes)
        self.cast.undo()
        if not together:
            self.left_alone()

    def left_alone(self) -> None:
        """Called at the end of an `unwrap` that had to do without the other ranks."""

    def restore(self, shard: Shard, together: bool) -> None:
        if together:
            value = self.view.gather(shard, shard.master, shard.dtype)
        else:
            value = shard.param.to(shard.dtype, copy=True, memory_format=torch.contiguous_format)
            if shard.master is not None:
                shard.cut(value).copy_(shard.master)
        # New storage, as the weight may be a view of an engine's flat buffer.
        shard.param.data = self.new_storage(shard, self._strides[shard.param]).copy_(value)

    def new_storage(self, shard: Shard, strides: tuple[int, ...]) -> Tensor:
        return torch.empty_strided(shard.shape, strides, dtype=shard.dtype, device=shard.param.device)

    def host_tensor(self, like: Tensor) -> Tensor:
        """Room for something as large as a whole weight, off the device. Under XLA, `empty_like` has no storage."""
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")

    # What this rank holds

    def build_view(self) -> ShardView:
        return ShardView(self.whole_shards(), self.ranks, self.casting, whole_gradients=True)

    def whole_shards(self) -> list[Shard]:
        shards = []
        for name, param in plain_parameters(self.module).items():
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

    def refresh_wrapper(self) -> None:
        """May replace `model`. Called before each training forward, and before `no_sync` is entered."""

    def before_forward(self) -> None:
        """Called once before each training step of the user's."""

    @property
    def awaits_forward(self) -> bool:
        """Within a training step, whether it has yet to call the module, which needs the other ranks."""
        return False

    def after_forward(self, backward_follows: bool) -> None:
        """Called when the user's training step has returned."""

    def no_sync(self) -> AbstractContextManager[None]:
        """Around forward and backward: gradients may stay on this rank."""
        return nullcontext()

    def expect_backward(self, loss: Tensor) -> None:
        """Called by a loop in which a backward pass need not follow its own forward pass directly."""

    def backward(self, run: Callable[[], None]) -> None:
        run()

    def watch_loss(self, loss: Tensor) -> AbstractContextManager[Any]:
        """Around the backward pass from this loss."""
        return nullcontext()

    def is_needed_by(self, loss: Tensor) -> bool:
        """Whether another engine's backward must run within this one's, as a generator's may in a GAN."""
        return False

    def finish_reduction(self) -> None:
        """Leave the gradients averaged over ranks, whatever came before."""

    # How an update is published

    def publish(self, shards: Sequence[Shard]) -> None:
        """From the masters to the weights that forward uses, on every rank."""
        self.view.write_weights(shards)

    def after_step(self) -> None:
        """Called after each optimizer step, taken or skipped."""

    def sync_buffers(self) -> None:
        """Give every rank the buffers of rank 0, which are those that a checkpoint holds."""
        if self.broadcast_buffers:
            self.ranks.broadcast(self.synced(self.module.named_buffers()))

    # Using the module outside training

    def check_ranks(self) -> None:
        """Raise if ranks have come apart. Called on every rank before the weights are evaluated, saved or returned."""

    def evaluating(self, *, in_steps: bool = True) -> AbstractContextManager[None]:
        """Around a validation, test or prediction loop. Unless `in_steps`, ranks differ in their numbers of steps."""
        return nullcontext()

    @property
    def evaluates_together(self) -> bool:
        """Whether every rank must enter each `evaluation_step`, also one that has no batch for it."""
        return False

    def evaluation_step(self) -> AbstractContextManager[None]:
        """Within it, ranks may make different calls to the module."""
        return nullcontext()

    def weights_changed(self) -> None:
        """Called on every rank when the user may have changed them: gathered copies are out of date."""

    def standing_aside(self) -> AbstractContextManager[None]:
        """Around the time that `aside` is set."""
        return self.cast.paused()

    def state_dict(self) -> dict[str, Any]:
        """The module's state dict, with the weights as this rank holds them."""
        return self.module.state_dict()

    def synced(self, named: Iterable[tuple[str, Tensor]]) -> list[Tensor]:
        ignored = getattr(self.module, "_ddp_params_and_buffers_to_ignore", ())
        return [tensor for name, tensor in named if name not in ignored]


# The engines that have a module wrapped.
RUNNING: WeakSet[Engine] = WeakSet()


def engine_running(module: nn.Module) -> Engine | None:
    """The engine that has wrapped this module, or one that holds it."""
    return next((engine for engine in RUNNING if any(inner is module for inner in engine.module.modules())), None)
