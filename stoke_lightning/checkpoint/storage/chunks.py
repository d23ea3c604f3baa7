"""Converting between flat ranges, which ranks hold, and the boxes that `torch.distributed.checkpoint` stores."""

from collections.abc import Iterator, Sequence
from math import prod

Box = tuple[tuple[int, ...], tuple[int, ...]]


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """The offsets and sizes of the fewest boxes that cover `start:stop`, in order. Each box is contiguous."""
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    row = prod(shape[1:])
    first, last = -(-start // row), stop // row  # the whole rows

    def within(index: int, low: int, high: int) -> Iterator[Box]:
        for offsets, sizes in boxes(shape[1:], low - index * row, high - index * row):
            yield (index, *offsets), (1, *sizes)

    yield from within(first - 1, start, min(first * row, stop))
    if first < last:
        yield (first, *(0 for _ in shape[1:])), (last - first, *shape[1:])
    if first <= last:
        yield from within(last, last * row, stop)


def flat_range(shape: Sequence[int], offsets: Sequence[int], sizes: Sequence[int]) -> tuple[int, int]:
    start = sum(offset * prod(shape[axis + 1 :]) for axis, offset in enumerate(offsets))
    return start, start + prod(sizes)
