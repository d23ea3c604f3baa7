"""The `Stoke` object's losses, averaged over ranks. Nothing waits for a rank or the device until they are read."""

import atexit
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from stoke_lightning.distributed.statistics import running_average

_LAST_WAIT = timedelta(seconds=5)


class Losses(NamedTuple):
    """One number for each loss function."""

    latest: list[float]
    average: list[float]
    window_sum: list[float]


class LossTracker:
    """Each training loss is all-reduced asynchronously in a separate process group, so one rank alone may read.

    Every tracked value is linear in the losses. So each rank tracks its own, and only the last all-reduce matters.
    """

    def __init__(self, count: int, weight: float, device: torch.device, group: dist.ProcessGroup | None) -> None:
        self._weight, self._group = weight, group
        self._own = torch.zeros(len(Losses._fields), count, dtype=torch.float32, device=device)
        # How many losses are in the average, and in the window.
        self.averaged = self.in_window = 0
        self._unsent = False
        self._sums = self._own.clone()
        self._work: Any = None
        # The latest loss, if that came from an evaluation. Ranks may have had different numbers of those.
        self._evaluated: Tensor | list[float] | None = None
        _TRACKERS.add(self)

    def stack(self, losses: Sequence[Tensor]) -> Tensor:
        return torch.stack([loss.detach().to(self._own).mean() for loss in losses])

    def add(self, losses: Sequence[Tensor], training: bool) -> None:
        values = self.stack(losses)
        self._evaluated = None if training else values
        if not training:
            return
        self.send()
        average = running_average(self._own[1], values, self._weight) if self.averaged else values
        self._own = torch.stack([values, average, self._own[2] + values if self.in_window else values])
        self.averaged, self.in_window, self._unsent = self.averaged + 1, self.in_window + 1, True

    def send(self) -> None:
        if self._unsent:
            self._unsent, self._sums = False, self._own.clone()
            if self._group is not None:
                self._work = dist.all_reduce(self._sums, group=self._group, async_op=True)

    def read(self) -> Losses:
        self.send()
        if self._work is not None:
            self._work.wait()
            self._work = None
        latest, average, total = (self._sums / (1 if self._group is None else self._group.size())).tolist()
        zeros = [0.0] * len(latest)
        return Losses(latest, average if self.averaged else zeros, total if self.in_window else zeros)

    def latest(self, mean_over_ranks: Callable[[Tensor], list[float]]) -> list[float]:
        if isinstance(self._evaluated, Tensor):
            self._evaluated = mean_over_ranks(self._evaluated)
        return self._evaluated or self.read().latest

    def state_dict(self) -> dict[str, Any]:
        return {"losses": [*self.read()], "averaged": self.averaged, "in_window": self.in_window}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Resets the tracker if `state` is None, or is for a different number of loss functions."""
        self.read()
        fits = state is not None and len(state["losses"][0]) == self._own.shape[1]
        self._own = self._own.new_tensor(state["losses"]) if state and fits else torch.zeros_like(self._own)
        self.averaged, self.in_window = (state["averaged"], state["in_window"]) if state and fits else (0, 0)
        self._sums, self._evaluated = self._own * (1 if self._group is None else self._group.size()), None


_TRACKERS: WeakSet[LossTracker] = WeakSet()


@atexit.register
def _finish_sending() -> None:
    """gloo aborts a process that exits during an all-reduce."""
    for work in (tracker._work for tracker in _TRACKERS if tracker._work is not None):
        with suppress(RuntimeError):
            work.wait(_LAST_WAIT)
