"""The one optimizer step that every engine and precision takes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stoke_lightning.distributed.weighting import Weighting
from stoke_lightning.engines.base import Engine
from stoke_lightning.modules.hooks import without_users_hooks
from stoke_lightning.modules.unrounded import plain
from stoke_lightning.optim import norms
from stoke_lightning.optim.accumulation import summing_in_fp32
from stoke_lightning.optim.gradients import UsersGradients, plain_backward_error
from stoke_lightning.optim.optimizers import adopt_state, can_fuse, check_optimizer, is_fused, may_read_loss
from stoke_lightning.optim.scaler import LossScaler
from stoke_lightning.optim.update import Update
from stoke_lightning.sharding.shards import Shard, gradients

_NO = torch.zeros((), dtype=torch.bool, device="cpu")


@dataclass(frozen=True)
class StepOptions:
    clip_norm_type: float = 2.0
    fuse_optimizer: bool = False
    # Whether the user's code calls backward and the step, and whether any of it runs between those two.
    by_hand: bool = False
    users_code: bool = False


class _EmptyWindow(Exception):
    """Leaves an optimizer from within its closure."""


class OptimizerStep:
    """Backward, clipping and the update, for any number of optimizers and in any order that plain PyTorch allows.

    A gradient is either *raw* (times the loss scale, so that backward can add to it) or *prepared* (reduced, unscaled,
    in the master's type). Clipping and stepping prepare it; backward makes it raw again.
    """

    def __init__(
        self, engine: Engine, optimizers: Sequence[Optimizer], scaler: LossScaler | None, options: StepOptions
    ) -> None:
        self.engine = engine
        self.view = engine.view
        self.scaler = scaler
        self.options = options
        self.weighting = Weighting(engine.ranks)
        self.backward_count = 0
        self.step_count = 0
        # These two are 0-d tensors that may be on the device, where reading them makes the host wait.
        self.skip_count = torch.zeros((), dtype=torch.int64)
        self.last_skipped = _NO

        self._prepared_shards: set[Shard] = set()
        self._prepared: dict[Optimizer, list[Shard]] = {}
        self._overflow: dict[Optimizer, Tensor] = {}
        # The factor that `weighting` has put on the prepared gradients of these shards.
        self._corrected: tuple[list[Shard], Tensor] | None = None
        self._saw_backward = False
        self.users = UsersGradients(engine, by_hand=options.by_hand, scaled=scaler is not None)
        self._users_code = False
        if options.by_hand or options.users_code:
            self._expect_users_code()

        self._updates: dict[Optimizer, Update] = {}
        for optimizer in optimizers:
            self._admit(optimizer)
        if scaler is not None:
            scaler.to(engine.ranks.device)

    @property
    def _converts(self) -> bool:
        return self.scaler is not None or self.view.masters

    @property
    def _direct(self) -> bool:
        return not self._converts and not self.view.sharded

    def close(self) -> None:
        while self._updates:
            self._updates.popitem()[1].close()

    def _admit(self, optimizer: Optimizer) -> Update:
        """Optimizers may also be replaced in the middle of a run."""
        if optimizer not in self._updates:
            check_optimizer(optimizer, self.view, scaled=self.scaler is not None)
            adopt_state(optimizer, self.view)
            self._updates[optimizer] = Update(self.engine, optimizer, guarded=not self._direct)
        return self._updates[optimizer]

    def _expect_users_code(self) -> None:
        if self.engine.ranks.agreement is not None or self.view.sharded or self.scaler is not None:
            self._users_code = self.view.ledger.users_step_code = True
            self.users.watch()

    @contextmanager
    def _editing(self, shards: Sequence[Shard], call: str) -> Iterator[None]:
        """Around changes to the memory of these gradients, or of the weights."""
        with self.view.writing(call):
            if self._users_code:
                self.users.average(shards)
            yield

    def start_window(self) -> None:
        """The gradients are about to be cleared, whether or not they had their step."""
        self.weighting.start_window()
        self._corrected = None

    def backward(self, loss: Tensor, run: Callable[[Tensor], None], loss_index: int = 0) -> None:
        """Call `run` with the scaled loss. `loss_index` picks the scale when there is one for each loss."""
        self.backward_count += 1
        self._saw_backward = True
        if self._users_code and self.view.sums_in_fp32 and self.engine.would_reduce_again:
            self.users.average(list(self.view))  # since they will be set aside as reduced
        # As in one process, these see the gradient of the whole batch.
        hooked = [shard.param for shard in self.view if shard.param._post_accumulate_grad_hooks]
        tables = [param._post_accumulate_grad_hooks for param in hooked if self.engine.ranks.agreement is not None]
        with without_users_hooks(tables) as hooks, self.view.writing("`backward`"), self.users.during_backward():
            self._backward(plain(loss), run, loss_index)
        if self._users_code or any(hooks):
            self._expect_users_code()
        if any(hooks):
            self.users.finish_reduction()
        for param, its_hooks in zip(hooked, hooks, strict=False):
            for hook in its_hooks if param.grad is not None and param.requires_grad else ():
                with torch.no_grad():
                    hook(param)

    def _backward(self, loss: Tensor, run: Callable[[Tensor], None], loss_index: int) -> None:
        self.engine.refresh()
        scaler = self.scaler
        while scaler is not None and self._overflow:  # the user may have seen an overflow, and left out the step
            self._rescale_raw(scaler.back_off(self._overflow.popitem()[1]))
        if self._corrected is not None:
            (shards, factor), self._corrected = self._corrected, None
            norms.multiply(gradients(shards), 1 / factor)
        self._make_raw(self._prepared_shards)
        self._prepared.clear()
        with (
            self.weighting.muting(shard.param for shard in self.view),
            self.engine.watch_loss(loss),
            self._finishing_after_failure(run) as run,
        ):
            if scaler is None:
                self._accumulate(lambda: run(loss))
            elif not scaler.per_loss:
                self._accumulate(lambda: run(loss * scaler.scale))
            else:
                earlier = gradients(self.view)
                was_finite = 1 - scaler.check(earlier)
                norms.multiply(earlier, scaler.switch(loss_index))
                self._accumulate(lambda: run(loss * scaler.scale))
                scaler.blame(was_finite * scaler.check(gradients(self.view)))

    def _accumulate(self, run: Callable[[], None]) -> None:
        with summing_in_fp32(self.engine) if self.view.sums_in_fp32 else nullcontext():
            self.engine.backward(run)

    @contextmanager
    def _finishing_after_failure(self, run: Callable[[Tensor], None]) -> Iterator[Callable[[Tensor], None]]:
        """The user's code may catch the error and go on, so the engine ends its pass first, if all ranks can."""
        failures: list[Exception] = []

        def guarded(loss: Tensor) -> None:
            try:
                run(loss)
            except Exception as error:
                if not self.engine.ranks.all_failed():
                    raise
                failures.append(error)
                self.engine.on_failed_backward()

        try:
            yield guarded if self.options.by_hand and self.engine.communicates else run
        finally:
            if failures:
                raise failures.pop()

    def step(
        self, optimizer: Optimizer, closure: Callable[[], Any], before_update: Callable[[], None], **kwargs: Any
    ) -> Any:
        """Run `closure` (forward and backward), then `before_update` (hooks and clipping), then update or skip."""

        def evaluate() -> Any:
            loss = closure()
            self.prepare(optimizer)
            before_update()
            if self.weighting.active:
                return self.weighting.mean_loss
            if gets_closure and may_read_loss(optimizer) and isinstance(loss, Tensor):
                # Ranks must take the same decisions, so they must see the same loss.
                loss = self.engine.ranks.all_reduce(loss.detach() / self.engine.ranks.size)
            return loss

        def evaluate_or_leave() -> Any:
            loss = evaluate()
            if self.weighting.active and self.weighting.empty:
                raise _EmptyWindow
            return loss

        def evaluate_again() -> Any:
            loss = evaluate_or_leave()
            self._ready_for_update(optimizer)
            return loss

        update, self.last_skipped = self._admit(optimizer), _NO
        if not self._direct and update.has_users_hooks:
            self._expect_users_code()
        fuse = self.options.fuse_optimizer and can_fuse(optimizer, self.view)
        # With nothing to unscale, an optimizer that may need the closure can call it as often as it likes.
        gets_closure = not self._converts and not fuse and not is_fused(optimizer) and not update.steps_on_shards
        try:
            with self.users.during_step():
                if not gets_closure:
                    loss = evaluate()
                    self._update_or_skip(optimizer, fuse, kwargs)
                elif self._direct:
                    loss = optimizer.step(closure=evaluate_again, **kwargs)
                else:
                    if self.options.by_hand:  # it may use the gradients before it calls the closure
                        self.prepare(optimizer)
                    loss = update.run_with_closure(evaluate_again, kwargs)
        except _EmptyWindow:
            loss, self.last_skipped, self.skip_count = None, ~_NO, self.skip_count + 1
        self.weighting.end_window()
        self._corrected = None
        self._prepared.pop(optimizer, None)
        self.step_count += 1
        self.engine.after_step()
        return loss

    def skip(self, optimizer: Optimizer) -> None:
        """In place of `step`, for a window that overflowed before a resume."""
        self.prepare(optimizer)
        self._prepared.pop(optimizer)
        self._overflow.pop(optimizer, None)
        if self.scaler is not None:
            self._rescale_raw(self.scaler.back_off(torch.ones_like(self.scaler.scale)))
        self.last_skipped, self.skip_count, self.step_count = ~_NO, self.skip_count + 1, self.step_count + 1
        self.engine.after_step()

    def prepare(self, optimizer: Optimizer) -> list[Shard]:
        """Finish the reduction, unscale the optimizer's gradients, and let all ranks agree on an overflow."""
        is_new = optimizer not in self._prepared
        if is_new:
            self._prepared[optimizer] = self.view.of(optimizer)
        shards = self._prepared[optimizer]
        if is_new and not self._saw_backward and self.scaler is not None and gradients(shards):
            raise plain_backward_error()
        self.users.finish_reduction()
        if is_new and (self._converts or self.weighting.active):
            with self._editing(shards, "the unscaling of gradients"):
                self._convert(optimizer, shards)
                self.users.note_averaged(shards)
        elif self._users_code:
            self.users.average(shards)
        return shards

    def _convert(self, optimizer: Optimizer, shards: list[Shard]) -> None:
        if self._converts:
            self._make_raw(self._prepared_shards.intersection(shards))  # those that another optimizer shares
            self._prepared_shards.update(shards)
        if self.view.masters:
            for shard in shards:
                shard.cast_grad(shard.dtype)
        if self.scaler is not None:
            overflow = self.scaler.check(gradients(shards), unscale=True)
            self._overflow[optimizer] = self.engine.ranks.all_reduce(overflow, "max")
        if self.weighting.active:
            self._corrected = shards, self.weighting.correction
            norms.multiply(gradients(shards), self._corrected[1])

    def clip_by_norm(self, optimizer: Optimizer, limit: float) -> None:
        with self._editing(shards := self.prepare(optimizer), "the clipping of gradients"):
            norms.clip_by_norm(self.view, shards, limit, self.options.clip_norm_type)

    def clip_by_value(self, optimizer: Optimizer, limit: float) -> None:
        with self._editing(shards := self.prepare(optimizer), "the clipping of gradients"):
            norms.clip_by_value(shards, limit)
            if optimizer in self._overflow:  # clamping hides infinities, which a check after another backward must find
                norms.multiply(gradients(shards), torch.where(self._overflow[optimizer] > 0, torch.nan, 1.0))

    @torch.no_grad()
    def grad_norm(self, shards: Sequence[Shard], order: float) -> Tensor:
        """The unscaled norm over all ranks, whether the gradients are raw or prepared."""
        norm = self._unscaled_norm(shards, order)
        return norm * self.weighting.correction if self.weighting.active and self._corrected is None else norm

    def _unscaled_norm(self, shards: Sequence[Shard], order: float) -> Tensor:
        self.users.finish_reduction()
        if self._users_code and not self.view.whole_gradients:
            self.users.average(shards)
        raw = [shard for shard in shards if shard.trains and shard not in self._prepared_shards]
        if self.scaler is None or not raw:
            return norms.grad_norm(self.view, shards, order)
        prepared = [shard for shard in shards if shard in self._prepared_shards]
        parts = norms.grad_norm(self.view, raw, order) / self.scaler.scale, norms.grad_norm(self.view, prepared, order)
        return torch.linalg.vector_norm(torch.stack(parts), order)

    def _update_or_skip(self, optimizer: Optimizer, fuse: bool, kwargs: dict[str, Any]) -> None:
        skip = overflow = self._overflow.pop(optimizer, None)
        if self.weighting.active:
            empty = self.weighting.empty.float()
            skip = empty if overflow is None else torch.maximum(overflow, empty)
        if skip is None:
            self._update(optimizer, fuse, kwargs)
            return
        if fuse or is_fused(optimizer):  # the kernel reads the flag, so the host need not wait for it
            self.last_skipped = skip.bool()
            # For masters on the host, torch would start a copy of the flag and read it without waiting.
            offloaded = not skip.is_cpu and any(s.state_device.type == "cpu" for s in self.prepare(optimizer))
            vars(optimizer)["found_inf"] = skip.cpu() if offloaded else skip
            try:
                self._update(optimizer, fuse, kwargs)
            finally:
                del vars(optimizer)["found_inf"]
        else:
            self.last_skipped = skip.bool().cpu()
            if not self.last_skipped:
                self._update(optimizer, fuse, kwargs)
        self.skip_count = self.skip_count + self.last_skipped
        if self.scaler is not None and overflow is not None:
            self._rescale_raw(self.scaler.update(overflow, self.engine.ranks))

    def _rescale_raw(self, change: Tensor) -> None:
        """Another optimizer's gradients may be waiting for their step, at the old scale."""
        norms.multiply(gradients(shard for shard in self.view if shard not in self._prepared_shards), change)

    def _ready_for_update(self, optimizer: Optimizer) -> None:
        """The user's hooks may have assigned gradients since they were prepared."""
        if self._users_code:
            self.users.average(self.view.of(optimizer))

    def _update(self, optimizer: Optimizer, fuse: bool, kwargs: dict[str, Any]) -> None:
        self._updates[optimizer].run(lambda: self._ready_for_update(optimizer), fuse, kwargs)

    def _make_raw(self, shards: Iterable[Shard]) -> None:
        chosen = set(shards)
        shards = [shard for shard in self.view if shard in chosen] if chosen else []  # in the same order on all ranks
        if self.scaler is not None:
            norms.multiply(gradients(shards), self.scaler.scale)
        self._prepared_shards.difference_update(shards)
