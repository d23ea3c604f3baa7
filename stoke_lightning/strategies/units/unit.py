"""One unit: its whole weights appear while it runs, and its gradients leave when its part of backward is over."""

import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from stoke_lightning.core.engine import plain_backward_error
from stoke_lightning.core.shards import Span
from stoke_lightning.core.staging import FreedMemory
from stoke_lightning.strategies.reduction import sparse_gradient_error
from stoke_lightning.strategies.units.autocast import Autocast, AutocastWeight, as_gathered
from stoke_lightning.strategies.units.choice import Slots


class Holder(Protocol):
    """An engine's copy of some weights of one unit, all of one type. Every tensor here is flat."""

    # For each weight: each rank's span, and this rank's.
    spans: list[list[Span]]
    own: list[Span]

    def pieces(self) -> list[Tensor]:
        """This rank's piece of each weight, in the memory that the engine gathers from."""

    def before_forward(self) -> list[Tensor]:
        """Gather the weights. Their storage may be freed later, and must be the one that `before_backward` refills."""

    def after_forward(self) -> None: ...

    def before_backward(self) -> None: ...

    def after_backward(self, grads: list[Tensor | None]) -> None:
        """Free the weights, and start averaging the gradients that are given. It may take them out of the list."""

    def collect(self) -> list[Tensor | None]:
        """This rank's piece of all that was averaged since the last call."""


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

    def __init__(self) -> None:
        self.running = False
        self.reduces = True
        # The parameters that this rank computed a gradient for, and those that all ranks sent one for.
        self.used: set[Tensor] = set()
        self.sent: set[Tensor] = set()
        self.freed = FreedMemory()
        # Those of this training step.
        self.calls: list[Call] = []

    def start(self, reduces: bool) -> None:
        self.running, self.reduces, self.sent, self.freed = True, reduces, set(), FreedMemory()


class Unit:
    def __init__(self, name: str, slots: Slots, shared: Pass, autocast: Autocast, *, root: bool) -> None:
        self.name = name
        self.root = root
        self.slots = slots
        self.shapes = {param: param.shape for param in slots}
        self.names: dict[Tensor, str] = {}
        self.holders: list[tuple[Holder, list[Tensor]]] = []
        # The whole weights that the module's attributes show now, if any.
        self.placed: dict[Tensor, Tensor] | None = None
        # Whole gradients that were not sent yet.
        self.pending: dict[Tensor, Tensor] = {}
        self._pass, self._autocast = shared, autocast
        self._anchor: Tensor | None = None
        self._in_backward = False
        self._graph_task = -1
        # The last node of each call that a backward pass may still go through.
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()

    @property
    def awaits_backward(self) -> bool:
        return len(self._graphs) > 0

    # The attributes. `parameters()` and `state_dict()` read `_parameters`, which keeps the user's.

    def place(self, weights: dict[Tensor, Tensor]) -> None:
        self.placed = weights
        for param, weight in weights.items():
            for module, name in self.slots[param]:
                vars(module)[name] = weight
                _tell_rnn(module, name, weight)

    def unplace(self) -> None:
        for param in self.placed or ():
            for module, name in self.slots[param]:
                vars(module).pop(name, None)
                _tell_rnn(module, name, param)
        self.placed = None

    # Forward

    def open(self, differentiable: Sequence[Tensor]) -> None:
        """Gather and place the weights, as the results of one autograd node that collects their gradients."""
        weights = {}
        for holder, params in self.holders:
            # The engine keeps its buffers, and a later pass could not use those of inference mode.
            with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(), torch.no_grad():
                flats = holder.before_forward()
            for param, flat in zip(params, flats, strict=True):
                # `.data` has a version counter of its own, which refilling the storage does not advance. The root's
                # weights are copies, which nothing frees under the user's code, however long that keeps them.
                weight = flat.view(self.shapes[param]).data
                weights[param] = weight.clone() if self.root else weight
            if self.root:
                holder.after_forward()
        self._anchor = None
        device = next((weight.device for weight in weights.values()), None)
        weights = {param: self._autocast.show(param, weight) for param, weight in weights.items()}
        if torch.is_grad_enabled() and weights:
            token = torch.empty(0, device=device, requires_grad=True)
            self._anchor, *tracked = _Weights.apply(token, self, {param: weights[param] for param in differentiable})
            weights.update(zip(differentiable, tracked, strict=True))
        self.place(weights)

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
        new = {
            t: t.clone()
            for t in found
            if isinstance(t, AutocastWeight) or (t.layout == torch.strided and t.untyped_storage()._cdata in storages)
        }
        self._free_copies()
        for holder, _ in self.holders:
            holder.after_forward()
        if anchor is not None and output is not None and not found:
            raise RuntimeError(
                f"The unit {self.name!r} returned a {type(output).__name__} in which no tensor was found, so backward "
                "would not gather its weights. Return tensors, in tuples, dicts or dataclasses, or change `units`."
            )
        tracked = list(dict.fromkeys(tensor for tensor in found if tensor.requires_grad))
        if anchor is not None and tracked:
            tied = _Outputs.apply(anchor, self, weights, *(new.get(tensor, tensor) for tensor in tracked))
            new.update(zip(tracked, tied, strict=True))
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
            self._in_backward = True
            # A gradient that the user takes with `create_graph=True` reads the weights at any time in the next pass.
            self._graph_task = torch._C._current_graph_task_id() if self._pass.running else -1
            for holder, _ in () if self.root else self.holders:
                holder.before_backward()
            for use in self._autocast.uses(weights):
                use.refill()
        self.place(weights)

    def take(self, grads: dict[Tensor, Tensor | None]) -> None:
        if not self._pass.running:
            raise plain_backward_error()
        for param, grad in grads.items():
            if grad is None or not param.requires_grad:
                continue
            if grad.is_sparse:
                raise sparse_gradient_error(self.names[param])
            for hook in (param._backward_hooks or {}).values():  # the user's, which expect the whole gradient
                changed = hook(grad)
                grad = grad if changed is None else changed
            self._pass.used.add(param)
            self.pending[param] = self.pending[param] + grad if param in self.pending else grad
        # Reentrant checkpointing within the unit gets here from a pass of its own, before the unit is done.
        if self._in_backward and self._graph_task == torch._C._current_graph_task_id():
            self._leave_backward()

    def _leave_backward(self) -> None:
        # All ranks must send the same tensors. The engine decides before the step what these zeros mean.
        for param, weight in (self.placed or {}).items() if self._in_backward else ():
            if param.requires_grad and param not in self.pending:
                self.pending[param] = torch.zeros(weight.shape, dtype=weight.dtype, device=weight.device)
        self._in_backward = False
        self.unplace()
        self._free_copies()
        for holder, params in self.holders:
            leaving = [param for param in params if param in self.pending] if self._pass.reduces else []
            self._pass.sent.update(leaving)
            grads = {param: self.pending.pop(param).reshape(-1) for param in leaving}
            on_host = sum(grad.nbytes for grad in grads.values() if grad.is_cpu)
            holder.after_backward([grads.pop(param, None) for param in params])
            self._pass.freed.note(on_host)

    def finish(self) -> None:
        """At the end of a pass, or in place of one."""
        if not self._pass.running:
            self.unplace()
        if self._in_backward or (self.pending and self._pass.reduces):
            self._leave_backward()
        self.unplace()
        self._anchor = None


def _tell_rnn(module: nn.Module, name: str, weight: Tensor) -> None:
    """An RNN keeps a list of its weights. Left to notice by itself, it would have cuDNN keep a whole copy of them."""
    if isinstance(module, nn.RNNBase) and name in module._flat_weights_names:
        index = module._flat_weights_names.index(name)
        module._flat_weights[index], module._flat_weight_refs[index] = weight, weakref.ref(weight)  # type: ignore


class _Weights(torch.autograd.Function):
    """Made before all of the unit's nodes, so autograd runs it after them."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, unit: Unit, weights: dict[Tensor, Tensor]) -> tuple[Tensor, ...]:
        ctx.unit, ctx.params = unit, list(weights)
        ctx.set_materialize_grads(False)
        return token.detach(), *weights.values()

    @staticmethod
    def backward(ctx: Any, _: Tensor | None, *grads: Tensor | None) -> tuple[None, ...]:
        ctx.unit.take(dict(zip(ctx.params, grads, strict=True)))
        return None, None, None


class _Outputs(torch.autograd.Function):
    """Its link to the anchor makes `_Weights` run even if the unit's weights are frozen or unused."""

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
