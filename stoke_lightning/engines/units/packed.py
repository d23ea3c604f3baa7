"""Sharding weights that hold packed codes, such as 4-bit ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stoke_lightning.engines.units.unit import FlatParam
from stoke_lightning.sharding.layout import Flat, Span

# The libraries shard only floating types, and may copy a narrower one through fp32, which changes the bits of a NaN.
_WORD = torch.float32


class PackedFlatParam:
    """Hands the library the weights' bytes as fp32 words, which it only ever copies. The rest is its `FlatParam`'s."""

    def __init__(self, weights: list[Tensor], shard_flat: Callable[[list[Tensor]], FlatParam], rank: int) -> None:
        self._dtype = weights[0].dtype
        per_word = _WORD.itemsize // self._dtype.itemsize
        self._words = shard_flat([torch.cat([w, w.new_zeros(-len(w) % per_word)]).view(_WORD) for w in weights])
        self.layouts = []
        for weight, layout in zip(weights, self._words.layouts, strict=True):
            spans = [Span(s.rank, *(min(edge * per_word, len(weight)) for edge in s[1:])) for s in layout.spans]
            self.layouts.append(Flat(spans, rank))

    def shards(self) -> list[Tensor]:
        pairs = zip(self._words.shards(), self.layouts, strict=True)
        return [words.view(self._dtype)[: layout.stop - layout.start] for words, layout in pairs]

    def before_forward(self) -> list[Tensor]:
        pairs = zip(self._words.before_forward(), self.layouts, strict=True)
        return [words.view(self._dtype)[: layout.numel] for words, layout in pairs]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._words, name)
