"""Which rank holds which elements of a flattened tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from stoke_lightning.distributed.ranks import Ranks


class Span(NamedTuple):
    """Elements `start:stop` of a flattened tensor, and the rank that holds them."""

    rank: int
    start: int
    stop: int


def even_spans(first: int, numel: int, share: int, ranks: int) -> list[Span]:
    """Each rank's part, maybe empty, of a tensor that starts at `first` in a buffer that is split every `share`."""
    edges = [min(max(rank * share - first, 0), numel) for rank in range(ranks + 1)]
    return [Span(rank, edges[rank], edges[rank + 1]) for rank in range(ranks)]


@dataclass(frozen=True)
class Layout:
    """As one rank sees it. `spans` cover each element once, and this rank holds `start:stop`."""

    numel: int
    spans: tuple[Span, ...]
    start: int
    stop: int

    def take(self, whole: Tensor) -> Tensor:
        """This rank's shard, flat. It is a view if `whole` is contiguous."""
        return whole.reshape(-1)[self.start : self.stop]

    def counts_on(self, rank: int) -> bool:
        """Whether a sum over ranks takes that rank's shard, so that each element is taken once."""
        return any(span.rank == rank for span in self.spans)

    def gather(self, shard: Tensor | None, ranks: Ranks, dtype: torch.dtype) -> Tensor:
        """The whole tensor, flat. Every rank must call it."""
        whole = torch.empty(self.numel, dtype=dtype, device=ranks.device)
        for span in (span for span in self.spans if span.start < span.stop):
            part = whole[span.start : span.stop]
            if span.rank == ranks.rank:
                assert shard is not None
                part.copy_(shard.reshape(-1))
            ranks.broadcast([part], span.rank)
        return whole


class Replicated(Layout):
    """Every rank holds the whole."""

    def __init__(self, numel: int) -> None:
        super().__init__(numel, (), 0, numel)

    def counts_on(self, rank: int) -> bool:
        return rank == 0

    def gather(self, shard: Tensor | None, ranks: Ranks, dtype: torch.dtype) -> Tensor:
        assert shard is not None
        return shard.reshape(-1).to(dtype)


class Owned(Layout):
    """One rank holds the whole, and the others nothing."""

    def __init__(self, numel: int, owner: int, rank: int) -> None:
        super().__init__(numel, (Span(owner, 0, numel),), 0, numel if rank == owner else 0)

    @property
    def owner(self) -> int:
        return self.spans[0].rank


class Flat(Layout):
    """Each rank holds one span, maybe empty. With more ranks than spans, each further group of ranks is a replica."""

    def __init__(self, spans: Sequence[Span], rank: int) -> None:
        own = spans[rank % len(spans)]
        super().__init__(spans[-1].stop, tuple(spans), own.start, own.stop)

    def counts_on(self, rank: int) -> bool:
        return rank < len(self.spans)

    def gather(self, shard: Tensor | None, ranks: Ranks, dtype: torch.dtype) -> Tensor:
        assert shard is not None
        share = self.spans[0].stop
        is_even = [*self.spans] == even_spans(0, self.numel, share, ranks.size)
        if ranks.size == 1 or not is_even or share * ranks.size >= 2 * self.numel:
            return super().gather(shard, ranks, dtype)
        padded = torch.zeros(share, dtype=dtype, device=ranks.device)
        padded[: shard.numel()] = shard.reshape(-1)
        return ranks.all_gather(padded)[: self.numel]
