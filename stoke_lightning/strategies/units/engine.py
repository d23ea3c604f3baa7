"""The engine of a module whose weights are cut up. A subclass supplies the holders."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from stoke_lightning.core.casting import CastModule, refuse_overlapping_parameters
from stoke_lightning.core.engine import unused_parameters_error
from stoke_lightning.core.meta import replace_tensors
from stoke_lightning.core.ranks import Ranks
from stoke_lightning.core.shards import Shard, ShardView, put_grad
from stoke_lightning.core.staging import Staging, page_out
from stoke_lightning.strategies.pieces import GradientPieces, Places
from stoke_lightning.strategies.reduction import WindowEngine
from stoke_lightning.strategies.units import guards
from stoke_lightning.strategies.units.calls import Calls
from stoke_lightning.strategies.units.choice import assign_parameters
from stoke_lightning.strategies.units.evaluation import Evaluation
from stoke_lightning.strategies.units.unit import Holder, Pass, Unit


@dataclass(frozen=True)
class UnitOptions:
    blocks: Sequence[nn.Module]
    # Where whole weights go after the run, if a rank may not hold them in memory.
    staging: Staging | None
    manual: bool
    compute_dtype: torch.dtype | None = None
    buffer_dtype: torch.dtype | None = None


class UnitEngine(WindowEngine):
    wrap_order: ClassVar[tuple[str, ...]] = ("model", "optimizer")
    # Unit by unit, in `wrap_model`, since the device may have no room for the whole.
    broadcast_at_start = False
    # Whether `Holder.collect` gives views of a buffer that the next backward overwrites.
    lends_gradients = False

    def __init__(self, ranks: Ranks, options: UnitOptions, **kwargs: Any) -> None:
        super().__init__(ranks, **kwargs)
        self.options = options
        self.units: list[Unit] = []
        self._pass = Pass()
        self._order = guards.CallOrder(ranks)
        self._gradients = GradientPieces(borrowed=self.lends_gradients, kept_by_user=options.manual)
        self._in_step = self._unchecked = self._own_state_dict = False
        # Parameters whose `.grad` is this rank's whole gradient, and not yet a reduced piece.
        self._held_back: set[Tensor] = set()

    # What a subclass supplies

    def hold(self, weights: list[Tensor], *, trains: bool, root: bool) -> Holder:
        """Shard flat, whole weights of one type, which are on the device and the same on all ranks."""
        raise NotImplementedError

    def start(self) -> None:
        """Called once all holders are made."""

    def begin_forward(self) -> None:
        """Called before the root is gathered for a training step."""

    def end_forward(self) -> None:
        """Called before backward, or in place of it."""

    def settle(self) -> None:
        """Wait for all reductions, and free all gathered weights."""

    def master_for(self, holder: Holder, index: int, exact: Tensor) -> Tensor | None:
        """The master of a piece, if it is not the piece itself. `exact` is the piece before the cast."""
        piece = holder.pieces()[index]
        return exact.to(piece.device) if self.casting.masters and exact.dtype != piece.dtype else None

    # Wrapping and unwrapping

    @torch.no_grad()
    def wrap_model(self) -> None:
        module, options = self.module, self.options
        refuse_overlapping_parameters(module, "sharding")
        if names := [name for name, param in module.named_parameters() if param.is_complex() and param.requires_grad]:
            raise ValueError(f"The complex parameters {names} cannot be cut up. Use strategy='stoke_oss_sddp'.")
        if options.compute_dtype is not None:
            self.casting = replace(
                self.casting, weights=options.compute_dtype, masters=True, keep_batchnorm=True, outputs=torch.float32
            )
        self.casting = replace(self.casting, buffers=options.buffer_dtype)

        assigned = assign_parameters(module, options.blocks)
        cut = {param for slots in assigned.values() for param in slots}
        module._apply(lambda tensor: tensor if tensor in cut else tensor.to(self.ranks.device))
        whole = [(name, param) for name, param in module.named_parameters() if param not in cut]
        self.ranks.broadcast(self.synced([*whole, *module.named_buffers()]))
        self.cast = CastModule(module, self.casting, leave_parameters=True)

        self._shards = {shard.param: shard for shard in self.whole_shards()}
        block_names = {block: name for name, block in module.named_modules()}
        exact: dict[Tensor, Tensor] = {}
        for block, slots in assigned.items():
            unit = Unit(block_names[block], slots, self._pass)
            unit.names = {param: self._shards[param].name for param in slots}
            self.units.append(unit)
            self._cut(unit, exact, root=block is module)
        self.start()
        for holder, params in self._holders():
            for index, (param, piece) in enumerate(zip(params, holder.pieces(), strict=True)):
                shard = self._shards[param]
                self.cast.originals[param] = param.data  # `wrap` puts them back after a failure
                param.grad, param.data = None, piece if piece.numel() else piece.new_empty(0)
                shard.spans, shard.offset = tuple(holder.spans[index]), holder.own[index].start
                if (master := self.master_for(holder, index, exact.pop(param, piece))) is not None:
                    shard.master = nn.Parameter(master)
        self._places = Places(cut)
        self._calls = Calls(dict(zip(assigned, self.units, strict=True)), self._pass, self._order, self.until_release)
        self._guard(cut)

    def _cut(self, unit: Unit, exact: dict[Tensor, Tensor], root: bool) -> None:
        kinds: dict[tuple[torch.dtype, bool], list[Tensor]] = {}
        for param in unit.slots:
            kinds.setdefault((self.cast.types.get(param, param.dtype), param.requires_grad), []).append(param)
        for (dtype, trains), params in kinds.items():
            weights = [param.detach().to(self.ranks.device, copy=True).reshape(-1) for param in params]
            for param in params:
                page_out(param)
            self.ranks.broadcast(weights)
            holder = self.hold([weight.to(dtype) for weight in weights], trains=trains, root=root)
            unit.holders.append((holder, params))
            for param, weight, span in zip(params, weights, holder.own, strict=True):
                if weight.dtype != dtype and self.casting.masters:
                    exact[param] = weight[span.start : span.stop].to("cpu", copy=True)

    def _guard(self, cut: set[Tensor]) -> None:
        guards.guard_gradients(map(self._shards.__getitem__, cut), self.until_release)
        for module in self.module.modules():
            own = module.named_parameters(recurse=False, remove_duplicate=False)
            if shards := {name: self._shards[param] for name, param in own if param in cut}:
                guards.guard_state_dict(module, shards, lambda: self.aside or self._own_state_dict, self.until_release)

    def _holders(self) -> Iterator[tuple[Holder, list[Tensor]]]:
        return (pair for unit in self.units for pair in unit.holders)

    def build_view(self) -> ShardView:
        return ShardView(self._shards.values(), self.ranks, self.casting, whole_gradients=False, pieces=True)

    def release(self) -> None:
        for unit in self.units:
            unit.unplace()
            unit.holders, unit.pending = [], {}
        super().release()
        self._places = Places(())

    def unwrap(self, *, together: bool = True) -> None:
        if not self.wrapped:
            return
        together = together or self.ranks.all_failed()
        super().unwrap(together=together)
        if not together:
            warnings.warn(
                "Other ranks did not stop with this one, so its module could not be made whole, and is left on the "
                "meta device. Resume from a checkpoint.",
                stacklevel=2,
            )
            hollow: dict[Tensor, Tensor] = {
                s.param: torch.empty(s.shape, dtype=s.dtype, device="meta") for s in self.view if s.spans
            }
            replace_tensors(self.module, hollow.get)

    def restore(self, shard: Shard, together: bool) -> None:
        if together:
            super().restore(shard, together)
            page_out(shard.param)

    def new_storage(self, shard: Shard, strides: tuple[int, ...]) -> Tensor:
        like = torch.empty_strided(shard.shape, strides, dtype=shard.dtype, device="meta")
        staging = self.options.staging
        return torch.empty_like(like, device="cpu") if staging is None else staging.empty(like)

    # Training. The root stays gathered from the start of a step to the end of its backward.

    def before_forward(self) -> None:
        super().before_forward()
        self.refresh()
        self._in_step = True
        self._open_root()

    def after_forward(self, backward_follows: bool) -> None:
        super().after_forward(backward_follows)
        self._in_step = False
        if not backward_follows:
            self._rest()

    def _open_root(self) -> None:
        self._rest()
        self._places.put_back()
        self.begin_forward()
        with torch.enable_grad():
            self.units[0].open([p for p in self.units[0].slots if self._shards[p].trains or p.requires_grad])

    def _rest(self) -> None:
        """Leave a forward pass that no backward follows."""
        if self.units[0].placed is not None:
            self.units[0].after_forward()
            self.end_forward()
            self._finish_units()

    def _finish_units(self) -> None:
        for unit in reversed(self.units):
            unit.finish()
        self.settle()

    def backward(self, run: Callable[[], None]) -> None:
        root = self.units[0]
        if root.placed is None:
            self._open_root()
        assert root.placed is not None
        root.after_forward()
        self.end_forward()
        root.enter_backward(root.placed)
        # A `.grad` cannot be both a reduced piece and a whole one.
        reduced = any(s.grad is not None and s.param not in self._held_back for s in self.view)
        self._reduce(run, reduces=reduced or not self.holds_back)
        if self._in_step:  # manual optimization
            self._open_root()

    def _reduce(self, run: Callable[[], None], reduces: bool) -> None:
        self._gradients.before_backward()
        self._pass.used = {param for param in self._pass.used if param.grad is not None}
        for unit in self.units:
            for param in self._held_back.intersection(unit.slots):
                if param.grad is not None:
                    unit.pending[param], param.grad = param.grad, None
        self._held_back = set()
        self._pass.running, self._pass.reduces, self._pass.sent = True, reduces, set()
        try:
            run()
            self._finish_units()
        finally:
            self._pass.running = False
        self._unchecked = True
        with torch.no_grad():
            for holder, params in self._holders():
                for param, piece in zip(params, holder.collect(), strict=True):
                    if piece is not None and param in self._pass.sent:
                        self._gradients.add(param, piece.to(self._shards[param].state_device, param.dtype))
            for unit in self.units:
                while unit.pending:
                    param, grad = unit.pending.popitem()
                    # Autograd may have given one tensor to several weights, and this one is edited in place.
                    put_grad(param, grad.clone(memory_format=torch.contiguous_format))
                    self._held_back.add(param)

    def finish_reduction(self) -> None:
        if self._held_back:
            was_open = self.units[0].placed is not None
            self._rest()
            self._reduce(lambda: None, reduces=True)
            if was_open:
                self._open_root()
        if not self._unchecked:
            return
        self._unchecked = False
        with_grad = [shard for shard in self.view if shard.grad is not None]
        used = [shard.param in self._pass.used for shard in with_grad]
        if self.find_unused:
            for shard, is_used in zip(with_grad, self.ranks.any(used), strict=True):
                if is_used:
                    self._pass.used.add(shard.param)
                else:
                    shard.param.grad = None
        elif not all(used):
            raise unused_parameters_error([shard.name for shard in with_grad if shard.param not in self._pass.used])

    def publish(self, shards: Sequence[Shard]) -> None:
        super().publish(shards)
        if self._in_step:
            self._open_root()

    def after_step(self) -> None:
        self._order.after_step()

    # Outside training

    def check_ranks(self) -> None:
        self._order.check()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self._rest()
        self._calls.evaluation = evaluation = Evaluation(self.units, self.view, self.options.staging is None)
        try:
            evaluation.start()
            yield
        finally:
            evaluation.stop()
            self._calls.evaluation = None

    def after_evaluation_step(self) -> None:
        if self._calls.evaluation is not None:
            self._calls.evaluation.end_step()

    @contextmanager
    def standing_aside(self) -> Iterator[None]:
        with super().standing_aside(), self._calls.paused():
            yield

    def state_dict(self) -> dict[str, Any]:
        self._own_state_dict = True
        try:
            return super().state_dict()
        finally:
            self._own_state_dict = False
