"""Training and evaluating a module whose weights are sharded. A subclass supplies the flat parameters."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from stoke_lightning.distributed.turns import AGREEMENT, Post
from stoke_lightning.engines.mesh.splitting import refuse_idle_context, refuse_partial_loss
from stoke_lightning.engines.reduction import ReducedGradients
from stoke_lightning.engines.units.calls import lone_call_error
from stoke_lightning.engines.units.schedule import END
from stoke_lightning.engines.units.unit import Call, FlatParam, Unit
from stoke_lightning.engines.units.wrapping import WrappingEngine
from stoke_lightning.modules.graphs import nodes_of
from stoke_lightning.sharding.shards import Shard, ShardView

# Ranks pool what they have seen of autocast after optimizer steps 1, 2, 4 and so on, and then this often.
_POOLING_PERIOD = 128


class UnitEngine(WrappingEngine):
    # Whether `FlatParam.collect` gives views of a buffer that the next backward overwrites.
    reuses_gradient_buffer = False
    _steps_taken = 0
    # Whether some `.grad` may be this rank's own, and not yet reduced.
    _unreduced = False
    # During an evaluation: how many units stay gathered, and whether all ranks enter each of its steps.
    _evaluated: int | None = None
    _in_steps = False

    def build_view(self) -> ShardView:
        view = super().build_view()
        self._gradients = ReducedGradients(view, reuses_buffer=self.reuses_gradient_buffer)
        self.ledger.on_agreement = self._before_agreement
        return view

    # What a subclass supplies, besides `shard_flat` and `start`

    def begin_forward(self) -> None:
        """Called before the root is gathered for a training step."""

    def settle(self) -> None:
        """Wait for all reductions, and free all gathered weights."""

    def gather_as(self, flat_param: FlatParam, dtypes: Mapping[int, torch.dtype]) -> None:
        """Between steps: the type that is enough for these weights from now on. It may go on with a wider one."""

    # Agreement on the hosts

    def mark(self, label: str, note: Any = None) -> list[Post] | None:
        return self._schedule.mark(label, note)

    def _before_agreement(self) -> None:
        self.take_edits()
        self._on_demand.forget()
        if self._calls.open_root is not None:  # another rank may be about to call a unit
            self.mark(AGREEMENT)

    def _join_call(self, name: str) -> None:
        unit = next(unit for unit in self.units if unit.label == name)
        if unit.split:
            raise lone_call_error(unit)
        if unit.root:
            self._open_root()
        else:
            unit.open([])
            unit.close(None)

    # Training. The root stays gathered from its first use in a step to the end of backward.

    def before_forward(self) -> None:
        super().before_forward()
        self._rest()
        self._pass.calls = []
        self._calls.open_root = self._open_root

    def after_forward(self, backward_follows: bool) -> None:
        super().after_forward(backward_follows)
        if not backward_follows:
            self.mark(END)
            self._rest()
        self._calls.open_root = None

    @property
    def awaits_forward(self) -> bool:
        return not self.units[0].is_open

    def random_digest(self) -> int:
        return hash(tuple(calls.drawn_from for calls in self._split_calls)) % 2**62

    def _open_root(self) -> None:
        root = self.units[0]
        with torch.inference_mode(False), torch.enable_grad():
            self.ledger.unpin()
            for unit in self.units:
                unit.round_shards()
                if unit.has_changed:
                    unit.note_contents()
            self.begin_forward()
            root.open([param for param in root.slots if self._shards[param].trains or param.requires_grad])

    def _rest(self) -> None:
        """Leave a forward pass that no backward follows."""
        if self.units[0].is_open:
            self._finish_units()

    def _finish_units(self) -> None:
        for unit in reversed(self.units):
            unit.finish()
        self.settle()

    def backward(self, run: Callable[[], None]) -> None:
        root = self.units[0]
        if self.options.splitting is not None and not self._steps_taken:
            refuse_idle_context(self._split_calls, self.options.splitting.mesh.context.size)
        if not root.is_open:
            self.mark("a backward pass without a forward pass")
            self._open_root()
        assert root.placed is not None
        root.take_edits()
        root.enter_backward(root.placed)
        self._reduce(run, skips_reduction=self.skips_reduction)
        if self._calls.open_root is None:
            self.mark(END)

    def watch_loss(self, loss: Tensor) -> AbstractContextManager[Any]:
        if not loss.requires_grad:
            return nullcontext()
        if self.options.splitting is not None:
            refuse_partial_loss(loss, self.options.splitting.mesh)
        return loss.register_hook(lambda _: gather_where_bypassed(loss, self._pass.calls))

    def is_needed_by(self, loss: Tensor) -> bool:
        return leads_through(loss, self.units)

    def _reduce(self, run: Callable[[], None], skips_reduction: bool) -> None:
        with self._gradients.stashing() as earlier:
            # A `.grad` cannot be both a reduced one and this rank's own.
            self._unreduced = skips_reduction and not earlier
            self._pass.start(reduces=not self._unreduced)
            try:
                run()
                self._finish_units()
            finally:
                self._pass.running = False
            for flat_param, params in self._flat_params():
                for param, local in zip(params, flat_param.collect(), strict=True):
                    if local is not None and param in self._pass.sent:
                        shard = self._shards[param]
                        stays_wide = self.view.sums_in_fp32 and local.itemsize > param.itemsize
                        self._gradients.add(shard, local.to(shard.state_device, None if stays_wide else param.dtype))
            missed = self._pass.sent.difference(self._pass.used, earlier)
            self.drop_unused_gradients(missed)

    def finish_reduction(self) -> None:
        if self._unreduced:
            self._rest()
            self._reduce(self._fill_in_gradients, skips_reduction=False)

    def _fill_in_gradients(self) -> None:
        """A unit that has a gradient on some rank is reduced on all."""
        posts = self.mark("the end of accumulation", [unit.label for unit in self.units if unit.has_gradients])
        wanted = {name for post in posts or () for name in post.note}
        for unit in reversed(self.units):
            if unit.label in wanted:
                unit.leave_backward()

    def sync_weights(self, shards: Sequence[Shard]) -> None:
        super().sync_weights(shards)
        self.weights_changed()

    def weights_changed(self) -> None:
        if self._evaluated is None:
            self._rest()
        else:
            self._gather_for_evaluation()

    def take_edits(self) -> None:
        for unit in self.units:
            unit.take_edits()
        self.ledger.unpin()

    def after_step(self) -> None:
        self._steps_taken = steps = self._steps_taken + 1
        if not self.units[0].is_open and (steps.bit_count() == 1 or steps % _POOLING_PERIOD == 0):
            in_use = {param for unit in self.units if unit.awaits_backward for param in unit.slots}
            chosen = self._autocast.agree(self.ranks, in_use)
            for flat_param, params in self._flat_params():
                self.gather_as(flat_param, {index: chosen[p] for index, p in enumerate(params) if p in chosen})

    # Outside training

    @property
    def evaluates_together(self) -> bool:
        return not self.options.fits_on_device

    @contextmanager
    def evaluating(self, *, in_steps: bool = True) -> Iterator[None]:
        self._rest()
        holds_all = self.options.fits_on_device or (self.options.fits_on_host and not in_steps)
        self._evaluated, self._in_steps = len(self.units) if holds_all else 1, in_steps and not holds_all
        try:
            self._gather_for_evaluation()
            yield
        finally:
            self._evaluated = None
            for unit in self.units:
                unit.unplace()

    @torch.no_grad()
    def _gather_for_evaluation(self) -> None:
        for unit in self.units[: self._evaluated]:
            unit.unplace()
            self._on_demand.place(unit, self._on_demand.ask(unit))

    def evaluation_step(self) -> AbstractContextManager[None]:
        return self._on_demand.helping_afterwards() if self._in_steps else nullcontext()

    @contextmanager
    def bypassed(self) -> Iterator[None]:
        with super().bypassed(), self._calls.paused():
            yield


def leads_through(loss: Tensor, units: Sequence[Unit]) -> bool:
    """Whether a backward pass from the loss needs one of these units."""
    return any(getattr(node, "unit", None) in units for node in nodes_of(loss))  # a unit's own two nodes have one


def gather_where_bypassed(loss: Tensor, calls: Sequence[Call]) -> None:
    """As backward starts. A loss may depend on a block's insides and not on its result, as a perceptual loss does."""
    bypassed = [call for call in calls if not ((node := call.result()) and torch._C._will_engine_execute_node(node))]
    for node in nodes_of(loss) if bypassed else ():
        for call in bypassed:
            if call.first < node._sequence_nr() < call.last:
                node.register_prehook(lambda _, call=call: call.unit.enter_backward(call.weights))
