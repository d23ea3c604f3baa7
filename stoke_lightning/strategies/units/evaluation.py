"""Evaluating a module whose weights are sharded. Ranks may call it differently, as `generate` does."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from stoke_lightning.core.shards import ShardView
from stoke_lightning.strategies.units.shard_server import ShardServer
from stoke_lightning.strategies.units.turns import Turns
from stoke_lightning.strategies.units.unit import Unit


class Evaluation:
    """All units stay gathered."""

    def __init__(self, units: Sequence[Unit], view: ShardView) -> None:
        self._units, self._view = units, view

    def start(self) -> None:
        self.stop()
        for unit in self._units:
            unit.place(self._gather(unit))

    def stop(self) -> None:
        for unit in self._units:
            unit.unplace()

    def fetch(self, unit: Unit) -> bool:
        """Place a unit for one call, if that is possible now."""
        return False

    @contextmanager
    def step(self) -> Iterator[None]:
        yield

    def _gather(self, unit: Unit) -> dict[Tensor, Tensor]:
        return {param: self._view.gather(self._view[param], param, param.dtype) for param in unit.slots}


class UnitByUnit(Evaluation):
    """Only the root stays gathered. Within a step, all ranks gather each unit that one of them calls.

    Where they cannot, a rank fetches the unit alone. Outside a step that needs `snapshot`, which copies a shard off the
    device: by then another rank's hooks may have changed its own.
    """

    def __init__(
        self,
        units: Sequence[Unit],
        view: ShardView,
        turns: Turns,
        server: ShardServer,
        snapshot: Callable[[Tensor], Tensor] | None,
    ) -> None:
        super().__init__(units, view)
        self._numbers = {unit: number for number, unit in enumerate(units)}
        self._turns, self._server, self._snapshot = turns, server, snapshot
        self._in_step = self._together = False
        # Host copies of what was fetched alone, as `generate` asks for it again and again.
        self._fetched: dict[Tensor, Tensor] = {}

    def start(self) -> None:
        self.stop()
        self._view.ranks.any([False])  # no rank still reads the last snapshot
        self._server.offer()
        if self._snapshot is not None and self._view.ranks.size > 1:
            self._server.offer({param: self._snapshot(param) for unit in self._units[1:] for param in unit.slots})
        self._units[0].place(self._gather(self._units[0]))

    def stop(self) -> None:
        super().stop()
        self._fetched = {}

    def fetch(self, unit: Unit) -> bool:
        if not self._in_step and self._snapshot is None:
            return False
        self._take_turn(unit)
        if unit.placed is None:
            weights = {p: self._fetched[p] if p in self._fetched else self._server.fetch(p) for p in unit.slots}
            if self._snapshot is not None and self._view.ranks.size > 1:
                self._fetched |= weights
            unit.place({param: weight.to(self._view.ranks.device) for param, weight in weights.items()})
        return True

    @contextmanager
    def step(self) -> Iterator[None]:
        """At its end, help the ranks that still need weights."""
        self._in_step = self._together = True
        try:
            yield
            while self._take_turn(None):
                pass
        finally:
            self._in_step = self._together = False

    def _take_turn(self, mine: Unit | None) -> bool:
        wanted = self._turns.take(None if mine is None else self._numbers[mine]) if self._together else None
        self._together = wanted is not None
        for unit in map(self._units.__getitem__, wanted or ()):
            if unit is mine:
                unit.place(self._gather(unit))
            else:
                self._gather(unit)
        return bool(wanted)
