"""Training and evaluating a module whose weights are cut up. A subclass supplies the holders."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from stoke_lightning.core.engine import unused_parameters_error
from stoke_lightning.core.ranks import Ranks
from stoke_lightning.core.shards import Shard, put_grad
from stoke_lightning.core.staging import page_out
from stoke_lightning.strategies.pieces import GradientPieces
from stoke_lightning.strategies.units.cutting import CuttingEngine, UnitOptions
from stoke_lightning.strategies.units.evaluation import Evaluation, UnitByUnit
from stoke_lightning.strategies.units.graphs import gather_where_bypassed, leads_through
from stoke_lightning.strategies.units.shown_gradients import ShownGradients
from stoke_lightning.strategies.units.turns import Turns
from stoke_lightning.strategies.units.unit import Holder


class UnitEngine(CuttingEngine):
    # Whether `Holder.collect` gives views of a buffer that the next backward overwrites.
    lends_gradients = False

    def __init__(self, ranks: Ranks, options: UnitOptions, **kwargs: Any) -> None:
        super().__init__(ranks, options, **kwargs)
        self._gradients = GradientPieces(borrowed=self.lends_gradients, kept_by_user=options.manual)
        self._shown = ShownGradients()
        self._unchecked = False
        # Parameters whose `.grad` is this rank's whole gradient, and not yet a reduced piece.
        self._held_back: set[Tensor] = set()

    # What a subclass supplies, besides `hold` and `start`

    def begin_forward(self) -> None:
        """Called before the root is gathered for a training step."""

    def end_forward(self) -> None:
        """Called before backward, or in place of it."""

    def settle(self) -> None:
        """Wait for all reductions, and free all gathered weights."""

    def gather_as(self, holder: Holder, dtypes: Mapping[int, torch.dtype]) -> None:
        """Between steps: the type that is enough for these weights from now on. It may go on with a wider one."""

    # Training. The root stays gathered from its first use in a step to the end of backward.

    def before_forward(self) -> None:
        super().before_forward()
        self._rest()
        self._pass.calls = []
        self._calls.open_root = self._open_root

    def after_forward(self, backward_follows: bool) -> None:
        super().after_forward(backward_follows)
        self._calls.open_root = None
        if backward_follows:
            self._shown.show(self.units[0].placed or {})
        else:
            self._rest()

    @property
    def awaits_forward(self) -> bool:
        return self.units[0].placed is None

    def _open_root(self) -> None:
        root = self.units[0]
        self._places.put_back()
        with torch.inference_mode(False), torch.enable_grad():
            self._server.offer()
            self.begin_forward()
            root.open([param for param in root.slots if self._shards[param].trains or param.requires_grad])
        self._audit.remember(root.placed or {})

    def _rest(self) -> None:
        """Leave a forward pass that no backward follows."""
        self._shown.take_back()
        if self.units[0].placed is not None:
            self._audit.check_remembered()
            self.end_forward()
            self._finish_units()

    def _finish_units(self) -> None:
        for unit in reversed(self.units):
            unit.finish()
        self.settle()

    def backward(self, run: Callable[[], None]) -> None:
        self._shown.take_back()
        root = self.units[0]
        if root.placed is None:
            self._open_root()
        assert root.placed is not None
        self._audit.check_remembered()
        self.end_forward()
        root.enter_backward(root.placed)
        # A `.grad` cannot be both a reduced piece and a whole one.
        reduced = any(s.grad is not None and s.param not in self._held_back for s in self.view)
        self._reduce(run, reduces=reduced or not self.holds_back)

    def watch_loss(self, loss: Tensor) -> AbstractContextManager[Any]:
        if not loss.requires_grad:
            return nullcontext()
        return loss.register_hook(lambda _: gather_where_bypassed(loss, self._pass.calls))

    def is_needed_by(self, loss: Tensor) -> bool:
        return leads_through(loss, self.units)

    def _reduce(self, run: Callable[[], None], reduces: bool) -> None:
        self._gradients.before_backward()
        self._pass.used = {param for param in self._pass.used if param.grad is not None}
        for unit in self.units:
            for param in self._held_back.intersection(unit.slots):
                if param.grad is not None:
                    unit.pending[param], param.grad = param.grad, None
        self._held_back = set()
        self._pass.start(reduces)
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
            self._rest()
            self._reduce(lambda: None, reduces=True)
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
        self.weights_changed()

    def weights_changed(self) -> None:
        if self._calls.evaluation is None:
            self._rest()
        else:
            self._calls.evaluation.start()

    def after_step(self) -> None:
        if self._audit.due and self.units[0].placed is None:
            in_use = {param for unit in self.units if unit.awaits_backward for param in unit.slots}
            chosen = self._autocast.agree(self.ranks, in_use)
            for holder, params in self._holders():
                self.gather_as(holder, {index: chosen[p] for index, p in enumerate(params) if p in chosen})
        self._audit.after_step()

    # Outside training

    def check_ranks(self) -> None:
        self._audit.check_calls()

    @property
    def evaluates_together(self) -> bool:
        return not self.options.fits_on_device

    @contextmanager
    def evaluating(self, *, in_steps: bool = True) -> Iterator[None]:
        self._rest()
        if self.options.fits_on_device or (self.options.fits_on_host and not in_steps):
            evaluation = Evaluation(self.units, self.view)
        else:
            snapshot = self._snapshot if self.options.fits_on_host else None
            evaluation = UnitByUnit(self.units, self.view, self._turns, self._server, snapshot)
        self._calls.evaluation = evaluation
        self._audit.due_in_evaluation = True
        try:
            evaluation.start()
            with self._calls.reading_blocks():
                yield
        finally:
            evaluation.stop()
            self._calls.evaluation = self._audit.due_in_evaluation = None

    @cached_property
    def _turns(self) -> Turns:
        return Turns(self._server.store, self.ranks.size)

    def _snapshot(self, param: Tensor) -> Tensor:
        """Off the device, which for CPU ranks means in a file."""
        copy = self.options.staging.empty(param) if self.ranks.device.type == "cpu" else self.host_tensor(param)
        page_out(copy.copy_(param.detach()))
        return copy

    @contextmanager
    def evaluation_step(self) -> Iterator[None]:
        assert self._calls.evaluation is not None
        with self._calls.evaluation.step():
            yield
        self._audit.due_in_evaluation = False

    @contextmanager
    def standing_aside(self) -> Iterator[None]:
        with super().standing_aside(), self._calls.paused():
            yield
