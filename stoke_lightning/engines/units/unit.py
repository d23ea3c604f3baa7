"""One unit: its whole weights appear while it runs, and its gradients leave when its part of backward is over."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from stoke_lightning.engines.reduction import sparse_gradient_error
from stoke_lightning.engines.units.autocast import Autocast, AutocastWeight, as_gathered
from stoke_lightning.engines.units.choice import Slots
from stoke_lightning.engines.units.placement import Placement
from stoke_lightning.engines.units.rebinding import keep_old_values, restore_old_values
from stoke_lightning.engines.units.schedule import Schedule
from stoke_lightning.engines.units.slices import SplitGradients
from stoke_lightning.modules.casting import HALF_TYPES
from stoke_lightning.modules.staging import FreedMemory
from stoke_lightning.sharding.layout import Flat
from stoke_lightning.sharding.tensor import ShardedTensor


class FlatParam(Protocol):
    """An engine's copy of some weights of one unit, all of one type. Every tensor here is flat."""

    # Which span of each weight every rank holds. `sharding.layout.even_spans` makes them.
    layouts: list[Flat]

    def shards(self) -> list[Tensor]:
        """This rank's shard of each weight, in the memory that the engine gathers from."""

    def before_forward(self) -> list[Tensor]:
        """Gather the weights. Their storage may be freed later, and must be the one that `before_backward` refills."""

    def after_forward(self) -> None:
        """The gathered weights may be freed."""

    def before_backward(self) -> None:
        """Refill the storage of the weights, if it was freed."""

    def after_backward(self, grads: list[Tensor | None]) -> None:
        """Free the weights, and start averaging the gradients that are given. It may take them out of the list."""

    def collect(self) -> list[Tensor | None]:
        """This rank's shard of all that was averaged since the last call."""


@dataclass
class Call:
    """One call of a block, and the sequence numbers between which its autograd nodes lie."""

    unit: "Unit"
    weights: dict[Tensor, Tensor]
    first: int
    last: int
    result: "weakref.ref[Any]"


class Pass:
    """What the units of one module know of the current backward pass."""

    def __init__(
        self, schedule: Schedule, after_writes: Callable[[list[FlatParam]], None], reduce_dtype: torch.dtype | None
    ) -> None:
        self.schedule, self.after_writes, self.reduce_dtype = schedule, after_writes, reduce_dtype
        self.running = False
        self.reduces = True
        # The parameters that this rank computed a gradient for, and those that all ranks sent one for.
        self.used: set[Tensor] = set()
        self.sent: set[Tensor] = set()
        self.freed = FreedMemory()
        # Those of this training step.
        self.calls: list[Call] = []

    def start(self, reduces: bool) -> None:
        self.running, self.reduces, self.used, self.sent, self.freed = True, reduces, set(), set(), FreedMemory()


class Unit(Placement):
    def __init__(self, name: str, slots: Slots, shared: Pass, autocast: Autocast, *, root: bool) -> None:
        super().__init__(slots)
        self.name, self.label = name, "the root unit" if root else f"the unit {name!r}"
        self.root = root
        self.names: dict[Tensor, str] = {}
        self.flat_params: list[tuple[FlatParam, list[Tensor]]] = []
        # For each frozen weight that keeps its type, the engine's half-precision copy of this rank's shard.
        self.rounded: dict[Tensor, Tensor] = {}
        # Whether the placed weights are the engine's own, for a training step.
        self.is_open = False
        # Under tensor or context parallelism, for a block.
        self.split: SplitGradients | None = None
        self._pass, self._autocast = shared, autocast
        self._anchor: Tensor | None = None
        self._contents: list[int] = []
        self._in_backward = False
        self._graph_task = -1
        # The last node of each call that a backward pass may still go through.
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()

    @property
    def awaits_backward(self) -> bool:
        return len(self._graphs) > 0

    def unplace(self) -> None:
        super().unplace()
        self.is_open = False

    def slices(self) -> dict[Tensor, Tensor] | None:
        """None unless the placed weights are sliced."""
        placed = self.placed if self.is_open else None
        return None if placed is None else {param: placed[param] for param in self.slicings}

    def note_contents(self) -> bool:
        """Whether they are new. After a write that one rank has made and undone they are not, as on the others."""
        before, self._contents = self._contents, [param.value.key for param in self.slots]  # type: ignore[attr-defined]
        self.has_changed = False
        return before != self._contents

    def round_shards(self) -> None:
        if self.rounded:
            exact = [param.value.local for param in self.rounded]  # type: ignore[attr-defined]
            torch._foreach_copy_([*self.rounded.values()], exact)

    def as_in_forward(self, param: Tensor, whole: Tensor) -> Tensor:
        return whole.to(self.rounded[param].dtype) if param in self.rounded else whole

    def forget_old_copies(self) -> None:
        if self.has_changed:
            self.round_shards()
            self._pass.after_writes([flat_param for flat_param, _ in self.flat_params] if self.note_contents() else [])

    def before_rebinding(self, param: Tensor) -> None:
        self.take_edits()
        for call in self._pass.calls:
            if call.unit is self and call.result() in self._graphs and call.weights is not self.placed:
                if self.split is not None:
                    raise RuntimeError(
                        f"{self.names[param]!r} is given new `.data` between a forward pass and its backward, which "
                        "tensor and context parallelism cannot follow. Do it before the forward pass."
                    )
                keep_old_values(param, call.weights[param], is_placed=False, is_refilled=True)
        if self.placed is not None and not self._is_slice(param, self.placed[param]):
            keep_old_values(param, self.placed[param], is_placed=True, is_refilled=self.is_open and not self.root)

    # Forward

    def open(self, differentiable: Sequence[Tensor]) -> None:
        """Gather and place the weights, as the results of one autograd node that leads to the parameters."""
        self.forget_old_copies()
        weights = {}
        for flat_param, params in self.flat_params:
            # The engine keeps its buffers, and a later pass could not use those of inference mode.
            with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(), torch.no_grad():
                flats = flat_param.before_forward()
                for param, flat in zip(params, flats, strict=True):
                    # `.data` has a version counter of its own, which refilling the storage does not advance. The root's
                    # weights are copies, which nothing frees under the user's code, however long that keeps them.
                    weight = flat.view(self.slicings.get(param, param).shape).data
                    weights[param] = self._autocast.show(param, weight.clone() if self.root else weight)
            if self.root:
                flat_param.after_forward()
        self._anchor = None
        if torch.is_grad_enabled() and weights:
            device = next(iter(weights.values())).device
            token = _Leave.apply(torch.empty(0, device=device, requires_grad=True), self)
            self._anchor, weights = tracked(token, weights, differentiable, self.split)
        self.place(weights)
        self.is_open = True

    def close(self, output: Any) -> Any:
        """Let the engine free a block's weights, and have the output's gradient bring them back."""
        weights, anchor, self._anchor = self.placed, self._anchor, None
        assert weights is not None
        self.unplace()
        first_node = 0 if anchor is None else anchor.grad_fn._sequence_nr()  # type: ignore[union-attr]
        found: list[Tensor] = []
        apply_to_collection(output, Tensor, found.append, allow_frozen=True)
        # A block of learned positions returns a view of its weight.
        storages = {as_gathered(weight).untyped_storage()._cdata for weight in weights.values()}
        dense = (t for t in found if t.layout == torch.strided and not isinstance(t, ShardedTensor))
        new = {t: t.clone() for t in dense if isinstance(t, AutocastWeight) or t.untyped_storage()._cdata in storages}
        self._free_copies()
        for flat_param, _ in self.flat_params:
            flat_param.after_forward()
        if anchor is not None and output is not None and not found:
            raise RuntimeError(
                f"A {type(output).__name__} in which no tensor was found came from {self.label}, so backward would not "
                "gather its weights. Return tensors, in tuples, dicts or dataclasses, or change `units`."
            )
        results = list(dict.fromkeys(tensor for tensor in found if tensor.requires_grad))
        if anchor is not None and results:
            tied = _Outputs.apply(anchor, self, weights, *(new.get(tensor, tensor) for tensor in results))
            new.update(zip(results, tied, strict=True))
            last: Any = tied[0].grad_fn
            self._graphs.add(last)
            self._pass.calls.append(Call(self, weights, first_node, last._sequence_nr(), weakref.ref(last)))
        return apply_to_collection(output, Tensor, lambda t: new.get(t, t), allow_frozen=True) if new else output

    def _free_copies(self) -> None:
        for use in self._autocast.uses(self.slots):
            use.free()

    # Backward

    def enter_backward(self, weights: dict[Tensor, Tensor]) -> None:
        """The weights are placed again, for activation checkpointing."""
        if not self._in_backward:
            if not self.root:
                self._pass.schedule.mark(f"the backward pass of {self.label}")
                self.forget_old_copies()
            self._in_backward = True
            # A gradient that the user takes with `create_graph=True` reads the weights at any time in the next pass.
            self._graph_task = -1 if torch.is_grad_enabled() and not self.root else torch._C._current_graph_task_id()
            for flat_param, _ in () if self.root else self.flat_params:
                flat_param.before_backward()
            for weight in weights.values():
                restore_old_values(weight)
            for use in self._autocast.uses(weights):
                use.refill()
        self.place(weights)
        self.is_open = True

    def on_gradients(self) -> None:
        """Reentrant checkpointing within the unit gets here from a pass of its own, before the unit is done."""
        if self._in_backward and self._graph_task == torch._C._current_graph_task_id():
            self.leave_backward()

    @property
    def has_gradients(self) -> bool:
        """Within a pass, whether any has yet to be sent."""
        return any(param.grad is not None for param in self.slots) or bool(self.split and self.split.waiting)

    def leave_backward(self) -> None:
        sends = self._pass.running and self._pass.reduces
        if sends:
            self._pass.schedule.mark(f"the reduction of {self.label}")
        self._in_backward = False
        self.unplace()
        self._free_copies()
        for flat_param, params in self.flat_params:
            grads = self._in_one_type(params, [self._take_gradient(param) if sends else None for param in params])
            on_host = sum(grad.nbytes for grad in grads if grad is not None and grad.is_cpu)
            flat_param.after_backward(grads)
            self._pass.freed.note(on_host)

    def _take_gradient(self, param: Tensor) -> Tensor | None:
        """All ranks must send the same tensors. The engine decides afterwards what zeros mean."""
        grad, param.grad = param.grad, None
        if grad is not None and grad.is_sparse:
            raise sparse_gradient_error(self.names[param])
        grad = grad.plain() if isinstance(grad, ShardedTensor) else grad
        if self.split is not None and param in self.slicings:
            grad = self.split.take(param, grad)
        if grad is None and not param.requires_grad:
            return None
        self._pass.sent.add(param)
        if grad is None:
            return torch.zeros(self.slicings.get(param, param).shape.numel(), dtype=param.dtype, device=param.device)
        self._pass.used.add(param)
        return grad.detach().reshape(-1)

    def _in_one_type(self, params: Sequence[Tensor], grads: list[Tensor | None]) -> list[Tensor | None]:
        """Some may be sums in fp32, which are rounded unless they are reduced in that type."""
        dtype = self.rounded.get(params[0], params[0]).dtype
        if dtype in HALF_TYPES and self._pass.reduce_dtype == torch.float32:
            dtype = torch.float32 if any(grad is not None and grad.dtype != dtype for grad in grads) else dtype
        return [None if grad is None else grad.to(dtype) for grad in grads]

    def finish(self) -> None:
        """At the end of a pass, or in place of one."""
        if self._in_backward or (self._pass.running and self._pass.reduces and self.has_gradients):
            self.leave_backward()
        self.unplace()
        self._anchor = None


def tracked(
    token: Tensor | None, weights: dict[Tensor, Tensor], params: Sequence[Tensor], split: SplitGradients | None = None
) -> tuple[Tensor, dict[Tensor, Tensor]]:
    """A tensor that depends on `token`, and the weights, of which those of `params` pass their gradients on to them."""
    # One that is frozen now may be unfrozen before backward, which looks again.
    frozen = [param.requires_grad_() for param in params if not param.requires_grad]
    anchor, *linked = _Weights.apply(token, [weights[param] for param in params], split, *params)
    for param in frozen:
        param.requires_grad_(False)
    return anchor, weights | dict(zip(params, linked, strict=True))


class _Leave(torch.autograd.Function):
    """Made before all of the unit's nodes, so autograd runs it after them, and after the parameters have their sums."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, unit: Unit) -> Tensor:
        ctx.unit = unit
        return token.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, None]:
        ctx.unit.on_gradients()
        return None, None


class _Weights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor | None, weights: list[Tensor], split: Any, *params: Tensor) -> tuple[Any, ...]:
        ctx.set_materialize_grads(False)
        ctx.split, ctx.params = split, params
        ctx.device = None if token is None else token.device
        return None if token is None else token.detach(), *weights

    @staticmethod
    def backward(ctx: Any, _: Tensor | None, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.split is not None and grads:
            nodes = [node for node, _ in ctx.next_functions[-len(grads) :]]
            grads = tuple(map(ctx.split.for_parameter, ctx.params, grads, nodes))
        # A tensor for the token keeps the next node on this device's thread.
        return None if ctx.device is None else torch.empty(0, device=ctx.device), None, None, *grads


class _Outputs(torch.autograd.Function):
    """Its link to the anchor makes `_Leave` run even if the unit's weights are frozen or unused."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, unit: Unit, weights: dict[Tensor, Tensor], *outputs: Tensor) -> Any:
        ctx.unit, ctx.weights = unit, weights
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)  # not views, so they may be changed in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.unit.enter_backward(ctx.weights)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.unit._graphs.discard(ctx)
        return None, None, None, *grads
