"""Evaluating a module whose weights are cut up. Ranks may call it differently, as `generate` does."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from stoke_lightning.core.shards import ShardView
from stoke_lightning.strategies.units.unit import Unit

_NOTHING = -1


class Evaluation:
    """Either all units stay gathered, or only the root does and ranks take turns at asking for the others."""

    def __init__(self, units: Sequence[Unit], view: ShardView, gather_all: bool) -> None:
        self._units, self._view, self._gather_all = units, view, gather_all
        self._numbers = {unit: number for number, unit in enumerate(units)}
        self.in_step = False

    def start(self) -> None:
        self.stop()
        for unit in self._units if self._gather_all else self._units[:1]:
            unit.place(self._gather(unit))

    def stop(self) -> None:
        for unit in self._units:
            unit.unplace()

    def fetch(self, unit: Unit) -> None:
        self._take_turn(self._numbers[unit])

    @contextmanager
    def step(self) -> Iterator[None]:
        """At its end, help the ranks that still need weights."""
        self.in_step = True
        try:
            yield
        finally:
            self.in_step = False
        while not self._gather_all and self._take_turn(_NOTHING):
            pass

    def _take_turn(self, mine: int) -> bool:
        ranks = self._view.ranks
        wanted = set(ranks.all_gather(torch.tensor([mine], device=ranks.device)).tolist()) - {_NOTHING}
        for number in sorted(wanted):
            weights = self._gather(self._units[number])
            if number == mine:
                self._units[number].place(weights)
        return bool(wanted)

    def _gather(self, unit: Unit) -> dict[Tensor, Tensor]:
        return {param: self._view.gather(self._view[param], param, param.dtype) for param in unit.slots}
