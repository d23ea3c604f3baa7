"""`loss_weight`: the gradient of the weighted mean loss, over all ranks and the whole accumulation window.

The total weight is known only at the window's end. So backward takes each loss times its weight over a `unit` that all
ranks share, and the step corrects the sum. The unit is a power of two near a rank's total, which keeps half-precision
gradients in range and rounds nothing.
"""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from stoke_lightning.core.ranks import Ranks

KEY = "loss_weight"


def checked_weight(weight: Any, device: torch.device, dtype: torch.dtype) -> Tensor:
    """As a 0-d tensor, without waiting for the device."""
    wanted = f"{KEY} must be one finite number, from 0 up"
    if isinstance(weight, Tensor) and weight.numel() != 1:
        raise ValueError(f"{wanted}, and has shape {tuple(weight.shape)}. Return the sum of the weights.")
    if isinstance(weight, Tensor) and not weight.is_cpu:
        weight = weight.detach().reshape(()).to(device, dtype)
        torch._assert_async(weight.isfinite() & (weight >= 0), wanted)
        return weight
    number = weight.item() if isinstance(weight, Tensor) else weight
    if not isinstance(number, Real) or not 0 <= float(number) < math.inf:
        raise ValueError(f"{wanted}, and is {weight!r}.")
    return torch.full((), float(number), dtype=dtype, device=device)


def weighted_row(losses: Tensor, weight: Tensor) -> Tensor:
    """The losses times the weight, then the weight. A mean over nothing is NaN, and adds nothing."""
    return torch.cat([torch.where(weight > 0, losses * weight, 0).reshape(-1), weight.reshape(1)])


class Weighting:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.unit: Tensor | None = None
        # The window's weighted loss and weight: this rank's, and once they are asked for, those of all ranks.
        self._own: Tensor | None = None
        self._totals: Tensor | None = None
        self._in_use: bool | None = None

    @property
    def active(self) -> bool:
        """Whether the window has had a weighted batch."""
        return self._own is not None

    def expect(self, given: bool) -> None:
        """A batch without a weight has no size beside those with one."""
        if self._in_use is None:
            self._in_use = self._ranks.any([given])[0]
        if given != self._in_use:
            raise ValueError(f"`training_step` must return {KEY} for every batch and on every rank, or never.")

    def start_window(self) -> None:
        self._own = self._totals = None

    def weigh(self, loss: Tensor, given: Any, window: int) -> Tensor:
        """The loss to run backward on. `window`: how many batches a window has."""
        weight = checked_weight(given, self._ranks.device, torch.promote_types(loss.dtype, torch.float32))
        if self.unit is None:
            self.unit = _power_of_two(self._ranks.all_reduce(weight * window, "max"))
        row = weighted_row(loss.detach().to(weight), weight)
        self._own, self._totals = row if self._own is None else self._own + row, None
        if not weight.is_cpu or weight == 0:
            _silence(loss, weight > 0)
        return loss.to(weight.dtype) * (weight / self.unit)

    def _all(self) -> Tensor:
        assert self._own is not None
        if self._totals is None:
            self._totals = self._ranks.all_reduce(self._own.clone())
        return self._totals

    @property
    def mean_loss(self) -> Tensor:
        return self._all()[0] / self._all()[1]

    @property
    def empty(self) -> Tensor:
        return self._all()[1] == 0

    @property
    def correction(self) -> Tensor:
        """The factor from gradients that were averaged over ranks to those of the weighted mean."""
        assert self.unit is not None
        return torch.where(self.empty, 1, self.unit * self._ranks.size / self._all()[1])

    def end_window(self) -> None:
        """Too small a unit may overflow, so it rises at once and falls by halves."""
        if self.active and self.unit is not None:
            nearest = torch.maximum(_power_of_two(self._all()[1] / self._ranks.size), self.unit / 2)
            self.unit = torch.where(self.empty, self.unit, nearest)
        self.start_window()


def _power_of_two(value: Tensor) -> Tensor:
    return torch.where(value > 0, value.log2().ceil().exp2(), 1).float()


def _silence(loss: Tensor, counts: Tensor) -> None:
    """Backward through `sum / count` turns even a zero gradient into NaN if the count is 0, so zero each scalar's."""

    def hook(grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        return tuple(None if grad is None else torch.where(counts.to(grad.device), grad, 0) for grad in grads)

    nodes: list[Any] = [loss.grad_fn]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is None or node in seen or hasattr(node, "variable"):  # a parameter's node outlives the batch
            continue
        seen.add(node)
        if all(math.prod(result.shape) == 1 for result in node._input_metadata):
            node.register_prehook(hook)
            nodes += [earlier for earlier, _ in node.next_functions]
