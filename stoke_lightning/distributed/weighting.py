"""`loss_weight`: the gradient of the weighted mean loss, over all ranks and the whole accumulation window.

The total weight is known only at the window's end. So backward takes each loss times its weight over a `unit` that all
ranks share, and the step corrects the sum. The unit is a power of two near a rank's total, which keeps half-precision
gradients in range and rounds nothing.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from stoke_lightning.distributed.ranks import Ranks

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


def weighted_mean(values: Sequence[Tensor], weights: Sequence[Any], device: torch.device) -> Tensor:
    """Of 0-d tensors, in at least fp32. It is taken in fp64, so that equal values come out as they went in."""
    rows = [
        weighted_row(value.to(device, torch.float64), checked_weight(weight, device, torch.float64))
        for value, weight in zip(values, weights, strict=True)
    ]
    total, weight = torch.stack(rows).sum(0)
    return (total / torch.where(weight > 0, weight, 1)).to(torch.promote_types(values[0].dtype, torch.float32))


class Weighting:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.unit: Tensor | None = None
        # The window's weighted loss and weight: this rank's sums, and their all-reduced totals once they are needed.
        self._own: Tensor | None = None
        self._totals: Tensor | None = None
        self._in_use: bool | None = None
        # Whether the latest batch's weight is above 0. None if the host knows that it is.
        self._counts: Tensor | None = None

    @property
    def active(self) -> bool:
        """Whether the window has had a weighted batch."""
        return self._own is not None

    def expect(self, given: bool) -> None:
        """Require a weight for all batches or for none: an unweighted batch cannot be averaged with weighted ones."""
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
        on_device = isinstance(given, Tensor) and not given.is_cpu
        if on_device or given == 0:
            self._counts = weight > 0
            _mute_scalars(loss, self._counts)
        return loss.to(weight.dtype) * (weight / self.unit)

    @contextmanager
    def muting(self, params: Iterable[Tensor]) -> Iterator[None]:
        """Drop a zero-weight batch's gradients, which are NaN where backward meets a division by a count of 0."""
        counts, self._counts = self._counts, None
        with muted_unless(counts, params):
            yield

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
        """Update the unit. Too small a one may overflow, so it rises at once but at most halves in a window."""
        if self.active and self.unit is not None:
            nearest = torch.maximum(_power_of_two(self._all()[1] / self._ranks.size), self.unit / 2)
            self.unit = torch.where(self.empty, self.unit, nearest)
        self.start_window()


@contextmanager
def muted_unless(counts: Tensor | None, params: Iterable[Tensor]) -> Iterator[None]:
    """Within it, backward adds nothing to these parameters' gradients if `counts` is a false tensor."""
    with ExitStack() as hooks:
        for param in () if counts is None else (param for param in params if param.requires_grad):
            hooks.enter_context(param.register_hook(partial(_muted, counts)))
        yield


def _power_of_two(value: Tensor) -> Tensor:
    return torch.where(value > 0, value.log2().ceil().exp2(), 1).float()


def _muted(counts: Any, grad: Any) -> Any:
    if grad is None:
        return None
    if grad.is_sparse:
        return torch.sparse_coo_tensor(grad._indices(), _muted(counts, grad._values()), grad.shape)
    return torch.where(counts.to(grad.device), grad, 0)


def _mute_scalars(loss: Tensor, counts: Tensor) -> None:
    """Stop the NaN of `sum / count` where it starts, or synchronised BatchNorm would pass it on to other ranks."""
    nodes: list[Any] = [loss.grad_fn]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is None or node in seen or hasattr(node, "variable"):  # a parameter's node outlives the batch
            continue
        seen.add(node)
        if all(math.prod(result.shape) == 1 for result in node._input_metadata):
            node.register_prehook(lambda grads: tuple(_muted(counts, grad) for grad in grads))
            nodes += [earlier for earlier, _ in node.next_functions]
