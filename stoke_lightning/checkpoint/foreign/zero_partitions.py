"""Where each parameter lies in the flat partitions that ZeRO's ranks have saved."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stoke_lightning.checkpoint.deferred import Deferred
from stoke_lightning.checkpoint.section import NotACheckpoint
from stoke_lightning.checkpoint.storage.file_writing import own_storage
from stoke_lightning.modules.pages import release_pages
from stoke_lightning.modules.staging import passing_buffer

Shapes = Mapping[str, torch.Size]


class Slot(NamedTuple):
    """A parameter's place in a buffer. Its master and each of its moments lie at that place of their own buffers."""

    name: str
    shape: torch.Size
    # Rank, start and stop. One after the other, they are the flattened parameter and perhaps some padding.
    spans: list[tuple[int, int, int]]

    def within(self, partitions: Sequence[Tensor]) -> Deferred:
        return joined([partitions[rank].detach()[start:stop] for rank, start, stop in self.spans], self.shape)


def joined(parts: Sequence[Tensor], shape: torch.Size) -> Deferred:
    if sum(part.numel() for part in parts) < shape.numel():
        raise NotACheckpoint(f"its ranks hold too little of a tensor of shape {tuple(shape)}")
    return Deferred(partial(_read, parts), shape, parts[0].dtype)


def _read(parts: Sequence[Tensor], start: int, stop: int) -> Tensor:
    values, first = passing_buffer(stop - start, parts[0].dtype), 0
    for part in parts:
        low, high = max(first, start), min(first + part.numel(), stop)
        if low < high:
            source = own_storage(part.reshape(-1)[low - first : high - first])
            values[low - start : high - start] = source
            release_pages(source)
        first += part.numel()
    return values


def slots_of_group(shapes: Shapes, gaps: Sequence[int] | None, lengths: Sequence[int]) -> list[Slot]:
    """Stages 1 and 2 lay a group's parameters end to end, each with a gap after it, and split that among the ranks."""
    slots, offset = [], 0
    for (name, shape), gap in zip(shapes.items(), gaps or [0] * len(shapes), strict=True):
        slots.append(Slot(name, shape, [*_spans(offset, offset + shape.numel(), lengths)] or [(0, 0, 0)]))
        offset += shape.numel() + gap
    # The end is padded to a multiple of two elements for each rank.
    if not 0 <= sum(lengths) - offset < 2 * len(lengths):
        raise _misfit(sum(lengths), offset)
    return slots


def _spans(start: int, stop: int, lengths: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    for rank, length in enumerate(lengths):
        if max(start, 0) < min(stop, length):
            yield rank, max(start, 0), min(stop, length)
        start, stop = start - length, stop - length


def slots_of_subgroup(shapes: Shapes, lengths: Sequence[int]) -> list[Slot]:
    """Stage 3 pads each parameter and splits it among the ranks, and a rank lays its shards end to end."""
    slots, offset = [], 0
    for name, shape in shapes.items():
        end = offset + -(-shape.numel() // len(lengths))
        slots.append(Slot(name, shape, [(rank, offset, end) for rank in range(len(lengths))]))
        offset = end
    if set(lengths) != {offset}:
        raise _misfit(sum(lengths), offset * len(lengths))
    return slots


def _misfit(found: int, needed: int) -> NotACheckpoint:
    return NotACheckpoint(f"its ranks hold {found} elements of a parameter group that has {needed}")


def before_round_robin(slots: Sequence[Any], ranks: int) -> list[Any]:
    """`round_robin_gradients` has dealt a group's parameters out to the ranks. This is the user's order."""
    dealt = sorted(range(len(slots)), key=lambda index: index % ranks)
    return [slot for _, slot in sorted(zip(dealt, slots, strict=True))]
