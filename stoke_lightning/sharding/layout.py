"""Which rank holds which elements of a flattened tensor."""

from collections.abc import Callable, Sequence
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


# Gives elements `start:stop` of a flattened tensor.
Read = Callable[[int, int], Tensor]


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

    def read_own(self, read: Read) -> Tensor:
        """As `take`, from a tensor that is read in parts."""
        return read(self.start, self.stop)

    def in_order(self, joined: Tensor) -> Tensor:
        """The whole tensor, flat, from all the spans in a row."""
        return joined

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
        return self.in_order(whole)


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
        if len(self.spans) == 1:
            return shard.reshape(-1).to(ranks.device, dtype, copy=True)
        share = self.spans[0].stop
        is_even = [*self.spans] == even_spans(0, self.numel, share, ranks.size)
        if ranks.size == 1 or not is_even or share * ranks.size >= 2 * self.numel:
            return super().gather(shard, ranks, dtype)
        padded = torch.zeros(share, dtype=dtype, device=ranks.device)
        padded[: shard.numel()] = shard.reshape(-1)
        return ranks.all_gather(padded)[: self.numel]


@dataclass(frozen=True)
class Interleaved(Layout):
    """The tensor is `rows` runs of `slices` equal pieces. The spans count through slice 0 of all rows, then slice 1."""

    rows: int
    slices: int

    @property
    def _width(self) -> int:
        return self.numel // self.rows // self.slices

    def take(self, whole: Tensor) -> Tensor:
        return self.read_own(lambda start, stop: whole.reshape(-1)[start:stop])

    def read_own(self, read: Read) -> Tensor:
        if self.start == self.stop:
            return read(0, 0)
        width, (place, start) = self._width, divmod(self.start, self.numel // self.slices)
        stop = start + self.stop - self.start
        first, end = start // width, -(-stop // width)
        rows = read(first * width * self.slices, end * width * self.slices).reshape(-1, self.slices, width)
        return rows[:, place].reshape(-1)[start - first * width : stop - first * width]

    def in_order(self, joined: Tensor) -> Tensor:
        return joined.view(self.slices, self.rows, -1).transpose(0, 1).reshape(-1)

    def read_in_order(self, read_spans: Read, start: int, stop: int) -> Tensor:
        """Elements `start:stop` of the tensor itself."""
        width, each = self._width, self.numel // self.slices
        first, end = start // (row := width * self.slices), -(-stop // row)
        parts = [read_spans(at + first * width, at + end * width) for at in range(0, self.numel, each)]
        return torch.cat([part.view(-1, width) for part in parts], 1).view(-1)[start - first * row : stop - first * row]


@dataclass(frozen=True)
class Slicing:
    """Tensor parallelism: each of `slices` ranks computes with one slice along `dim` of each of `fused` equal parts."""

    whole: torch.Size
    dim: int
    slices: int
    fused: int = 1

    @property
    def shape(self) -> torch.Size:
        return torch.Size(size // self.slices if dim == self.dim else size for dim, size in enumerate(self.whole))

    @property
    def rows(self) -> int:
        return self.whole[: self.dim].numel() * self.fused

    def take(self, whole: Tensor, place: int) -> Tensor:
        return whole.reshape(self.rows, self.slices, -1)[:, place].reshape(self.shape)

    def layout(self, spans: Sequence[Span], rank: int) -> Layout:
        """Neighbouring ranks have different slices, and every `slices`-th rank shards the same one by these spans."""
        each, slices = self.shape.numel(), self.slices
        everyone = tuple(
            Span(span.rank * slices + place, place * each + span.start, place * each + span.stop)
            for place in range(slices)
            for span in spans
        )
        own = next(span for span in everyone if span.rank == rank % len(everyone))
        fields = self.whole.numel(), everyone, own.start, own.stop
        return Layout(*fields) if self.rows == 1 else Interleaved(*fields, self.rows, slices)
