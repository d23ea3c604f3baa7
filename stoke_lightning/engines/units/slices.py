"""The gradients of a block whose ranks compute with slices of its weights."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from stoke_lightning.distributed.mesh import Axis
from stoke_lightning.engines.mesh.collectives import Join
from stoke_lightning.sharding.layout import Slicing


class SplitGradients:
    """A slice's gradient goes straight to the reduction. Only if the user may see it before is it made whole."""

    def __init__(self, axis: Axis, slicings: Mapping[Tensor, Slicing], is_reducing: Callable[[], bool]) -> None:
        """`is_reducing`: whether the engine's backward pass is running, and will reduce the gradients."""
        self._axis, self._slicings, self._is_reducing = axis, slicings, is_reducing
        # The whole weights that work on slices. A rank has a part of their gradient's sum, and the engine takes a mean.
        self.partial: set[Tensor] = set()
        self.waiting: dict[Tensor, Tensor] = {}

    def for_parameter(self, param: Tensor, grad: Tensor | None, accumulator: Any) -> Tensor | None:
        """What autograd is to add to the parameter's own gradient."""
        if grad is None or param not in self._slicings:
            return grad * self._axis.size if grad is not None and param in self.partial else grad
        if self._is_reducing() and not (torch.is_grad_enabled() or param._backward_hooks) and _accumulates(accumulator):
            if param.requires_grad:
                self.waiting[param] = self.waiting[param] + grad if param in self.waiting else grad
            return None
        rows = grad.reshape(self._slicings[param].rows, 1, -1)
        return Join.apply(rows, self._axis, 1, [1] * self._axis.size, 1).view(param.shape)

    def take(self, param: Tensor, whole: Tensor | None) -> Tensor | None:
        """The slice's gradient, with its part of the parameter's own, which the ranks of the group have alike."""
        waiting = self.waiting.pop(param, None)
        if whole is None:
            return waiting
        own = self._slicings[param].take(whole, self._axis.place)
        return own.clone() if waiting is None else own + waiting


def _accumulates(accumulator: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(accumulator)
    except RuntimeError:  # within `torch.autograd.grad`
        return False
