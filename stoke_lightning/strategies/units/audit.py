"""Checks that wait for the device. What they catch is a habit of the user's code, so a few steps are enough."""

from collections.abc import Mapping

import torch
from torch import Tensor

from stoke_lightning.core.ranks import Ranks
from stoke_lightning.core.shards import Shard
from stoke_lightning.strategies.units.autocast import as_gathered
from stoke_lightning.strategies.units.guards import changed_while_gathered_error

_PERIOD = 128


class Audit:
    """Due in optimizer steps 1, 2, 4 and so on, then every 128, and in the first step of each evaluation."""

    def __init__(self, ranks: Ranks, shards: Mapping[Tensor, Shard]) -> None:
        self._ranks, self._shards = ranks, shards
        self._step = 1
        self._digest = self._checked = 0
        self._as_gathered: dict[Tensor, tuple[Tensor, Tensor]] = {}
        # None in training.
        self.due_in_evaluation: bool | None = None

    @property
    def due(self) -> bool:
        if self.due_in_evaluation is not None:
            return self.due_in_evaluation
        return self._step % _PERIOD == 0 or (self._step < _PERIOD and self._step.bit_count() == 1)

    def after_step(self) -> None:
        if self.due:
            self.check_calls()
        self._step += 1

    # Ranks that gather different units of one size at the same time mix their weights.

    def note_call(self, unit_number: int) -> None:
        self._digest = hash((self._digest, unit_number))

    def check_calls(self) -> None:
        if self._digest == self._checked:
            return
        self._checked = self._digest
        if len(set(self._ranks.all_gather_object(self._digest))) > 1:
            raise RuntimeError(
                "Ranks called different units, or in another order, so they gathered wrong weights. Make the same "
                "choices on every rank, or choose `units` that contain the choice."
            )

    # A gathered weight is a copy: it misses later changes to the pieces, and changes to it are lost.

    def _own_part(self, param: Tensor, weight: Tensor) -> Tensor:
        offset = self._shards[param].offset
        return as_gathered(weight).detach().reshape(-1)[offset : offset + param.numel()]

    def compare(self, weights: Mapping[Tensor, Tensor]) -> None:
        """After a call that used these weights."""
        for param, weight in weights.items() if self.due else ():
            self._expect_equal(param, self._own_part(param, weight), param.detach())

    def remember(self, weights: Mapping[Tensor, Tensor]) -> None:
        """The root's weights are also used outside any call, and their pieces may change after their last use."""
        parts = {param: self._own_part(param, weight) for param, weight in weights.items()} if self.due else {}
        self._as_gathered = {param: (part, part.clone()) for param, part in parts.items()}

    def check_remembered(self) -> None:
        remembered, self._as_gathered = self._as_gathered, {}
        for param, (now, then) in remembered.items():
            self._expect_equal(param, now, then)

    def _expect_equal(self, param: Tensor, first: Tensor, second: Tensor) -> None:
        # By their bits, which takes no memory and lets NaN equal itself.
        if first.numel() and not torch.equal(first.view(torch.uint8), second.to(first).view(torch.uint8)):
            raise changed_while_gathered_error(self._shards[param].name)
