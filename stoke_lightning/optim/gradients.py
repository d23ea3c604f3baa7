"""Gradients that reach a parameter past the engine: by assignment, or from a plain `loss.backward()`.

A plain `.grad` is this rank's own, and the gradient is its mean over ranks. A sharded one is reduced already.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from weakref import ref

import torch
from torch import Tensor

from stoke_lightning.distributed.places import by_rank, users_place
from stoke_lightning.distributed.shared_memory import collectives_so_far
from stoke_lightning.engines.base import Engine
from stoke_lightning.sharding.shards import Shard, is_reduced, put_grad
from stoke_lightning.sharding.tensor import ShardedTensor


class UsersGradients:
    """Averages them, and shards them where the engine does."""

    def __init__(self, engine: Engine, *, by_hand: bool, scaled: bool) -> None:
        self._engine, self._view, self._scaled = engine, engine.view, scaled
        # Where every rank has whole gradients, hooks that assign one have computed it from the averaged ones.
        self._follows_assignments = by_hand and engine.ranks.size > 1
        self._in_backward = False
        # Whether all ranks run the code that is running, so that a plain backward pass can be averaged at its end.
        self._in_step = False
        self._watched: set[Shard] = set()
        self._plain: dict[Shard, ref[Tensor]] = {}
        self._averaged: dict[Shard, ref[Tensor]] = {}
        self._graph_task = -1

    def watch(self) -> None:
        """The parameters that train by now."""
        for shard in self._view:
            if shard not in self._watched and shard.param.requires_grad:
                self._watched.add(shard)
                hook = shard.param.register_post_accumulate_grad_hook(self._on_gradient)
                self._engine.until_release.enter_context(hook)

    def _on_gradient(self, param: Tensor) -> None:
        if self._in_backward or param.grad is None:
            return
        self._plain[self._view[param]] = ref(param.grad)
        if self._in_step and not self._scaled and self._graph_task != torch._C._current_graph_task_id():
            self._graph_task = torch._C._current_graph_task_id()
            torch.autograd.Variable._execution_engine.queue_callback(lambda: self.average(list(self._view)))

    @contextmanager
    def during_step(self) -> Iterator[None]:
        before, self._in_step = self._in_step, True
        try:
            yield
        finally:
            self._in_step = before

    @contextmanager
    def during_backward(self) -> Iterator[None]:
        """The engine averages what is there already along with the new gradients."""
        before, self._in_backward = self._in_backward, True
        try:
            yield
        finally:
            self._in_backward = before
        if not self._scaled:
            self._plain.clear()
        self.note_averaged()

    def finish_reduction(self) -> None:
        """The engine's, which may give a parameter a gradient that only other ranks had."""
        before = collectives_so_far() if self._follows_assignments else 0
        self._engine.finish_reduction()
        if self._follows_assignments and collectives_so_far() != before:
            self.note_averaged()

    def note_averaged(self, shards: Sequence[Shard] | None = None) -> None:
        """By default of all parameters."""
        if self._follows_assignments and self._view.whole_gradients:
            self._averaged |= {s: ref(s.param.grad) for s in shards or self._view if s.param.grad is not None}

    def _is_users(self, shard: Shard) -> bool:
        if (grad := shard.param.grad) is None:
            return False
        if shard in self._plain and self._plain[shard]() is grad:
            if self._scaled:
                raise plain_backward_error()
            return True
        if not self._view.whole_gradients and shard.spans:
            return not (is_reduced(shard, grad) and grad.value.held)  # type: ignore[attr-defined]
        return self._follows_assignments and not (shard in self._averaged and self._averaged[shard]() is grad)

    @torch.no_grad()
    def average(self, shards: Sequence[Shard]) -> None:
        """Every rank must call it. It costs nothing unless there is such a gradient."""
        view, ranks = self._view, self._view.ranks
        self.finish_reduction()
        posts = self._engine.mark("a check of the gradients", any(map(self._is_users, shards)) or None)
        if posts is None or not any(post.note for post in posts):
            return
        if not all(post.note for post in posts):
            states = {post.rank: f"has some at {post.place}" if post.note else "has none" for post in posts}
            raise RuntimeError(
                f"Only some ranks assigned gradients or ran a plain backward pass before {users_place()}. "
                f"{by_rank(states)} Every rank must do so."
            )
        view.ledger.agree_on("the averaging of assigned gradients")
        own = {index: _kind(shard) for index, shard in enumerate(shards) if self._is_users(shard)}
        everyone = [own] if ranks.agreement is None else ranks.agreement.gather(own)
        for index in sorted({index for its in everyone for index in its}):
            shard, kinds = shards[index], {its.get(index) for its in everyone}
            if kinds == {"reduced"}:
                view.ledger.share(shard.param.grad.value)  # type: ignore[union-attr]
            else:
                self._average(shard, sparse="sparse" in kinds)
            self._plain.pop(shard, None)
        view.ledger.after_write()

    def _average(self, shard: Shard, sparse: bool) -> None:
        view, param, grad = self._view, shard.param, shard.param.grad
        if grad is None:
            grad = torch.zeros(shard.shape, dtype=param.dtype, device=param.device)
        grad = grad.plain() if isinstance(grad, ShardedTensor) else grad
        grad = grad.to_sparse(1) if sparse and view.whole_gradients and not grad.is_sparse else grad
        mean = view.ranks.all_reduce(grad / view.ranks.size if grad.is_sparse else grad.contiguous() / view.ranks.size)
        if view.whole_gradients or not shard.spans:
            put_grad(param, mean)
            self._averaged[shard] = ref(param.grad)  # type: ignore[arg-type]
        else:
            shard.put_reduced_grad(view.ledger, shard.layout.take(mean.to_dense()).to(shard.state_device, copy=True))


def _kind(shard: Shard) -> str:
    grad = shard.param.grad
    return "reduced" if is_reduced(shard, grad) else "sparse" if grad is not None and grad.is_sparse else "whole"


def plain_backward_error() -> RuntimeError:
    return RuntimeError(
        "These gradients come from a plain `loss.backward()`, so they do not have the loss scale. "
        "Call `self.manual_backward(loss)`."
    )
