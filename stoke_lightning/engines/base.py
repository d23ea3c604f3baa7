"""The questions that an engine answers. The defaults describe a module that every rank holds whole."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from itertools import chain
from typing import Any, ClassVar
from weakref import WeakMethod, WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stoke_lightning.distributed.agreement import Agreement
from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.distributed.turns import Post, Turns, mismatch_error
from stoke_lightning.engines.buffers import Named, alike_on_all_ranks
from stoke_lightning.engines.embeddings import follow_max_norms
from stoke_lightning.modules.casting import HALF_TYPES, Casting, CastModule
from stoke_lightning.modules.names import plain_parameters
from stoke_lightning.modules.quantized import named_scales, prepare_quantized
from stoke_lightning.modules.staging import FreedMemory, return_freed_memory
from stoke_lightning.sharding.closing import gather_kept_tensors, release_views, state_values
from stoke_lightning.sharding.layout import Replicated
from stoke_lightning.sharding.ledger import Ledger
from stoke_lightning.sharding.server import MissingShard
from stoke_lightning.sharding.shards import Shard, ShardView
from stoke_lightning.sharding.tensor import ShardedTensor, make_plain, prepare_torch


class Engine:
    """One run of one module: from `wrap` to `unwrap`."""

    # Each stage names a `wrap_<stage>` method.
    wrap_order: ClassVar[tuple[str, ...]] = ("cast", "optimizer")
    broadcast_at_start = True
    broadcast_buffers = False
    # Whether it has collectives of its own during a run, which ranks may have to agree on.
    communicates = False

    module: nn.Module
    # What to call for a training forward.
    model: nn.Module
    view: ShardView
    cast: CastModule
    turns: Turns
    ledger: Ledger

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.wrapped = False
        # Whether the module has other, whole parameters for a while, which forward must use as they are.
        self.has_full_weights = False
        # Whether the user's training step is running.
        self.in_forward = False
        # Whether the coming batch's rank agreement has shown that the buffers have the same shapes on all ranks.
        self.buffers_are_alike = False
        # As in DDP, they are broadcast after each batch that is not held back for accumulation.
        self._buffers_changed = False
        # Closed when the engine lets go of the module, with no collective. Also after half a `wrap`.
        self.until_release = ExitStack()

    # How to wrap and unwrap

    def wrap(self, module: nn.Module, optimizers: Sequence[Optimizer], casting: Casting) -> None:
        """Take a plain module that is on its device, and the optimizers that were made for it."""
        self.module = self.model = module
        self.optimizers = optimizers
        optimized = {param for optimizer in optimizers for group in optimizer.param_groups for param in group["params"]}
        self.casting = replace(casting, not_optimized={*module.parameters()} - optimized) if optimized else casting
        if lazy := [name for name, param in module.named_parameters() if nn.parameter.is_lazy(param)]:
            raise ValueError(f"The parameters {lazy} have no shape yet. Run one forward pass before training.")
        prepare_quantized(module, self.ranks.device, self.until_release)
        dense = [param for param in module.parameters() if param.layout == torch.strided]
        self._strides = {param: torch.empty_like(param, device="meta").stride() for param in dense}
        if self.broadcast_at_start:
            # Before the cast: afterwards ranks would agree on the rounded weights and differ in their masters.
            self.ranks.broadcast(self.starting_state(module.named_parameters()))
        self.cast = CastModule(module, Casting())
        self._connect(self.ranks.agreement if self.communicates else None)
        try:
            for stage in self.wrap_order:
                getattr(self, f"wrap_{stage}")()
        except BaseException:
            self.until_release.close()
            self._disconnect()
            for param, original in self.cast.originals.items():
                param.data = original
            self.cast.undo()
            raise
        self.view = self.build_view()
        self.view.take_edits = self.take_edits
        self.cast.originals.clear()
        self._frozen = [shard for shard in self.view if not shard.trains]
        for shard in self._frozen:
            if shard.master is not None and shard.has_own_master:
                shard.master.data = shard.master.data.cpu()  # only checkpoints and `unwrap` read it
        if self.view.sharded:
            prepare_torch()
            self.ledger.after_write()
        self._max_norms = follow_max_norms(self, self.until_release) if self.turns.agreement is not None else []
        self.wrapped = True
        RUNNING.add(self)

    def _connect(self, agreement: Agreement | None) -> None:
        self.turns = Turns(agreement)
        self.ledger = Ledger(self.ranks, self.turns, WeakMethod(self.mark))
        self._stop_listening = (lambda: None) if agreement is None else agreement.listen(self.ledger)

    def _disconnect(self) -> None:
        self._stop_listening()
        self.turns.close()
        self.ledger.close()

    def describe(self, module: nn.Module) -> None:
        """In place of `wrap`: only build the view of a plain module, which something else runs."""
        self.module = self.model = module
        self.casting = Casting()
        self.cast = CastModule(module, self.casting)
        self._connect(None)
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
        failed, together = not together, together or (self.view.sharded and self.ranks.all_failed())
        self.wrapped = False
        RUNNING.discard(self)
        with self.ledger.reading_in_background:
            try:
                if self.view.sharded and together:
                    # After a failure, the error that has ended the run matters more than one about these.
                    with suppress(MissingShard) if failed else nullcontext():
                        self._gather_users_tensors()
            except BaseException:
                together = self.ranks.all_failed()
                raise
            finally:
                self._disconnect()
                self._restore_module(together)

    def _gather_users_tensors(self) -> None:
        self.ledger.on_agreement = lambda: None  # a step that has failed is over too
        self.take_edits()
        for shard in self.view:
            shard.param.grad = None
        weights = {shard.param.value for shard in self.view if shard.is_sharded}  # type: ignore[attr-defined]
        gather_kept_tensors(self.ledger, weights | state_values(self.optimizers), self.lasting_tensor)

    def _restore_module(self, together: bool) -> None:
        self.release()
        self.model = self.module
        self.view.read_weights(self.view)
        self.view.take_edits = lambda: None
        for shard in self.view:
            shard.param.grad = None
        if self.view.sharded:
            return_freed_memory()  # before the whole weights come
        freed = FreedMemory()
        # By owner, so that the flat buffer of one is free before the weights of the next are copied.
        for shard in () if self.view.plain else sorted(self.view, key=lambda s: s.spans[0].rank if s.spans else 0):
            # From now on the master only tells the shape of this rank's optimizer state.
            outline = None if shard.master is None else torch.empty_like(shard.master, device="meta")
            self.restore(shard, together)
            shard.weight, shard.master = shard.param, outline
            freed.note(2 * shard.param.nbytes)
        self.cast.undo()
        if not together:
            self.after_lone_unwrap()

    def after_lone_unwrap(self) -> None:
        """Called at the end of an `unwrap` that had to do without the other ranks."""

    def restore(self, shard: Shard, together: bool) -> None:
        if together:
            value = self.view.gather(shard, shard.master, shard.dtype)
        else:
            value = shard.param.to(shard.dtype, copy=True, memory_format=torch.contiguous_format)
            if shard.master is not None:
                shard.take(value).copy_(shard.master)
        # New storage, as the weight may be a view of an engine's flat buffer.
        like = torch.empty_strided(shard.shape, self._strides[shard.param], dtype=shard.dtype, device="meta")
        whole = self.lasting_weight(shard, like, value)
        if shard.is_sharded:
            aliased = shard.param.value  # type: ignore[attr-defined]
            release_views(aliased, whole if whole.dtype == aliased.local.dtype else whole.to(aliased.local.dtype))
        make_plain(shard.param, whole)

    def lasting_weight(self, shard: Shard, like: Tensor, value: Tensor) -> Tensor:
        return self.lasting_tensor(like, shard.param.device).copy_(value)

    def lasting_tensor(self, like: Tensor, device: torch.device | None = None) -> Tensor:
        """Room for a whole tensor that outlives the run."""
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device or like.device)

    def host_tensor(self, like: Tensor) -> Tensor:
        """Room for something as large as a whole weight, off the device. Under XLA, `empty_like` has no storage."""
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")

    # What this rank holds

    def build_view(self) -> ShardView:
        return ShardView(self.whole_shards(), self.ledger, self.cast, whole_gradients=True)

    def whole_shards(self) -> list[Shard]:
        shards = []
        for name, param in plain_parameters(self.module).items():
            original = self.cast.originals.get(param)
            layout = Replicated(param.numel())
            shard = Shard(name, param.shape, param.dtype, param, param, param, layout, trains=param.requires_grad)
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
            if shard.dtype in HALF_TYPES and self.casting.masters:
                self.view.add_master(shard)
            if shard.master is not None and shard.has_own_master:
                shard.master.data = shard.master.data.to(shard.weight.device)
        self.on_unfreeze(unfrozen)

    def on_unfreeze(self, shards: Sequence[Shard]) -> None:
        """These shards are trained from now on. Called before their first backward."""

    # Agreement on the hosts

    def mark(self, label: str, note: Any = None) -> list[Post] | None:
        """Pass a point that every rank reaches. With a `note`, wait for the others, and return what each has noted."""
        posts = self.turns.mark(label, note)
        if posts is not None and any(post.label != label for post in posts):
            raise mismatch_error(posts)
        return posts

    def drop_unused_gradients(self, missed: Collection[Tensor]) -> None:
        """This rank has sent zeros for these. As in one process, a parameter that no rank has used has no gradient."""
        posts = self.mark("the end of backward", [self.view[param].name for param in missed] or None)
        unused = set.intersection(*(set(post.note or ()) for post in posts)) if posts and missed else set()
        for param in missed:
            if self.view[param].name in unused:
                param.grad = None

    # When gradients are reduced

    def refresh_wrapper(self) -> None:
        """May replace `model`. Called before each training forward, and before `no_sync` is entered."""

    def before_forward(self) -> None:
        """Called once before each training step of the user's."""
        self.in_forward = True
        if self._buffers_changed:
            self.sync_buffers()
        self._buffers_changed = self.buffers_are_alike = False

    @property
    def awaits_forward(self) -> bool:
        """Within a training step, whether it has yet to call the module, which needs the other ranks."""
        return False

    def random_digest(self) -> int:
        """Of the random states from which split blocks have drawn. Ranks that share a batch must have the same."""
        return 0

    def after_forward(self, backward_follows: bool) -> None:
        """Called when the user's training step has returned."""
        self.in_forward = False

    def no_sync(self) -> AbstractContextManager[None]:
        """Around forward and backward: gradients may stay on this rank."""
        return nullcontext()

    def expect_backward(self, loss: Tensor) -> None:
        """Called by a loop in which a backward pass need not follow its own forward pass directly."""

    def backward(self, run: Callable[[], None]) -> None:
        run()

    def on_failed_backward(self) -> None:
        """Within `backward`: `run` has raised on all ranks, and returns as if its remaining gradients were missing."""

    def watch_loss(self, loss: Tensor) -> AbstractContextManager[Any]:
        """Around the backward pass from this loss."""
        return nullcontext()

    def is_needed_by(self, loss: Tensor) -> bool:
        """Whether another engine's backward must run within this one's, as a generator's may in a GAN."""
        return False

    @property
    def would_reduce_again(self) -> bool:
        """Whether the gradients are reduced, and a backward pass would send them along with its own."""
        return False

    def finish_reduction(self) -> None:
        """Leave the gradients averaged over ranks, whatever came before."""

    # How updated weights reach every rank

    def sync_weights(self, shards: Sequence[Shard]) -> None:
        """From the masters to the weights that forward uses, on every rank."""
        self.view.write_weights(shards)

    def after_step(self) -> None:
        """Called after each optimizer step, taken or skipped."""

    def buffers_to_sync(self) -> Named:
        return self._synced_of(self.module.named_buffers()) if self.broadcast_buffers else []

    def sync_buffers(self) -> None:
        """Give every rank the buffers of rank 0, which are those that a checkpoint holds."""
        if self.broadcast_buffers:
            agreement = None if self.buffers_are_alike else self.ranks.agreement
            self.ranks.broadcast(alike_on_all_ranks(self.buffers_to_sync(), agreement))

    # Using the module outside training

    def after_evaluation(self) -> None:
        """Called on every rank when a validation, test or prediction loop has ended without an error."""
        if self._max_norms:
            self.ledger.agree_on("the end of an evaluation")
        for max_norm in self._max_norms:
            max_norm.settle()

    def take_edits(self) -> None:
        """Bring into the shards what the user has written elsewhere, as to a gathered copy of a weight."""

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

    def bypassed(self) -> AbstractContextManager[None]:
        """Around the time that `has_full_weights` is set."""
        return self.cast.paused()

    def starting_state(self, params: Iterable[tuple[str, Tensor]]) -> list[Tensor]:
        """What rank 0 broadcasts at the start, if it sends these parameters. Every rank must call it."""
        weights = [tensor for _, tensor in self._synced_of(chain(params, named_scales(self.module)))]
        return weights + alike_on_all_ranks(self._synced_of(self.module.named_buffers()), self.ranks.agreement)

    def _synced_of(self, named: Iterable[tuple[str, Tensor]]) -> Named:
        ignored = getattr(self.module, "_ddp_params_and_buffers_to_ignore", ())
        return [(name, each) for name, each in named if name not in ignored and not isinstance(each, ShardedTensor)]


# The engines that have a module wrapped.
RUNNING: WeakSet[Engine] = WeakSet()


def engine_running(module: nn.Module) -> Engine | None:
    """The engine that has wrapped this module, or one that holds it."""
    return next((engine for engine in RUNNING if any(inner is module for inner in engine.module.modules())), None)
