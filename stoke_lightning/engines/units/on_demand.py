"""Whole weights for calls that need not be the same on all ranks: in evaluation, in hooks, or without gradients."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from stoke_lightning.engines.units.unit import Unit, tracked
from stoke_lightning.sharding.ledger import Ledger

_UNIT, _HELP = "unit ", "help"
# A rank that only helps waits this many times as long as one that needs a unit.
_HELPERS_PATIENCE = 5


class OnDemandGather:
    """All ranks gather each unit that one of them asks for. Where they cannot, a rank fetches its unit alone."""

    def __init__(self, units: Sequence[Unit], ledger: Ledger, *, keeps_fetched: bool) -> None:
        self._units, self._ledger, self._keeps_fetched = units, ledger, keeps_fetched
        self._numbers = {unit: number for number, unit in enumerate(units)}
        # Host copies of what was fetched alone since the last mark, as `generate` asks for it again and again.
        self._fetched: dict[tuple[int, int], Tensor] = {}
        self._clock = -1

    def ask(self, unit: Unit) -> list[Unit] | None:
        """The units that the ranks ask for at this turn. None if they cannot gather together."""
        return self._take_turn(f"{_UNIT}{self._numbers[unit]}", 1)

    def _take_turn(self, wish: str, patience: int) -> list[Unit] | None:
        turns = self._ledger.turns
        wishes = turns.take(wish, self._ledger.weights, patience=patience)
        if wishes is None or not all(its.startswith((_UNIT, _HELP)) for its in wishes):
            turns.diverged = True
            return None
        return [self._units[n] for n in sorted({int(its.removeprefix(_UNIT)) for its in wishes if its != _HELP})]

    def place(self, unit: Unit, wanted: list[Unit] | None) -> None:
        """`wanted` is the answer of `ask`."""
        with torch.inference_mode(False), torch.no_grad():
            weights = {param: self._fetch(param) for param in unit.slots} if wanted is None else {}
        for other in wanted or ():
            if other is unit:
                weights = self._gather(unit)
            else:
                self._gather(other)
        with torch.inference_mode(False):
            weights = {param: unit.as_in_forward(param, weight) for param, weight in weights.items()}
        trained = [param for param in weights if param.requires_grad]
        unit.place(tracked(None, weights, trained)[1] if torch.is_grad_enabled() and trained else weights)

    def _gather(self, unit: Unit) -> dict[Tensor, Tensor]:
        unit.take_edits()
        self._ledger.unpin()
        with torch.inference_mode(False):
            return {p: self._ledger.gather(p.value).view(p.shape).data for p in unit.slots}  # type: ignore[attr-defined]

    def _fetch(self, param: Any) -> Tensor:
        ledger, content = self._ledger, param.value.content
        if self._clock != ledger.turns.clock:
            self._fetched, self._clock = {}, ledger.turns.clock
        if param.value.pinned is not None:
            whole = param.value.pinned
        elif (whole := self._fetched.get(content.name)) is None:
            whole = ledger.alone(content)
            if self._keeps_fetched:
                self._fetched[content.name] = whole.cpu()
        result: Tensor = whole.to(param.device, copy=True).view(param.shape).data
        return result

    def forget(self) -> None:
        self._fetched = {}

    @contextmanager
    def helping_afterwards(self) -> Iterator[None]:
        """Around a step that all ranks are in. At its end, this one helps those that still need weights."""
        yield
        while wanted := self._take_turn(_HELP, _HELPERS_PATIENCE):
            for unit in wanted:
                self._gather(unit)
