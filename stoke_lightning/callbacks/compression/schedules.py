"""How many weights a mask keeps at each step, and which."""

import math
from dataclasses import dataclass

from torch import Tensor

from stoke_lightning.callbacks.compression.masks import largest

ALGORITHMS = ("static", "gmp", "set", "rigl")


@dataclass(frozen=True)
class Schedule:
    """Masks change after the steps `start + every`, `start + 2 * every` and so on, and under "gmp" after `end`."""

    algorithm: str
    sparsity: float
    initial_sparsity: float
    drop_fraction: float
    start: int
    every: int
    end: int

    def latest_update(self, step: int) -> int:
        """The last step up to this one after which masks change, or 0."""
        if self.algorithm == "gmp" and step >= self.end:
            return self.end
        passed = (min(step, self.end) - self.start) // self.every
        return self.start + passed * self.every if passed > 0 and self.algorithm != "static" else 0

    def sparsity_at(self, step: int) -> float:
        """Of a mask that is made after this step."""
        if self.algorithm != "gmp":
            return self.sparsity
        return self.sparsity + (self.initial_sparsity - self.sparsity) * (1 - self._progress(step)) ** 3

    def kept(self, step: int, numel: int) -> int:
        return numel - round(self.sparsity_at(step) * numel)

    def next_mask(self, step: int, on: Tensor, magnitudes: Tensor, growth: Tensor | None) -> Tensor:
        """Drop the smallest weights. SET and RigL switch on as many others, those with the greatest `growth`."""
        kept = self.kept(step, on.numel())
        if growth is None:
            return largest(magnitudes, kept, on)
        decay = (1 + math.cos(math.pi * self._progress(step))) / 2 if self.algorithm == "rigl" else 1
        moved = min(round(self.drop_fraction * decay * kept), on.numel() - kept)
        return largest(magnitudes, kept - moved, on) | largest(growth, moved, ~on)

    def _progress(self, step: int) -> float:
        return min(max(step - self.start, 0) / max(self.end - self.start, 1), 1)
