"""Batching a stream by length."""

import random
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

from torch.utils.data import default_collate

from stoke_lightning.data.samplers import LARGEST_SEED
from stoke_lightning.utils.settings import flag, integer


def bucketed_batch(
    data_iterator: Iterable[Any],
    batch_size: int,
    buckets: Sequence[int] | None = None,
    element_length_fn: Callable[[Any], int] | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    drop_last: bool = False,
    seed: int | None = None,
) -> Iterator[Any]:
    """Batches of samples of similar length. A bucket gives a batch as soon as it has one.

    Args:
        buckets: Rising boundaries. A length that equals one goes above it. Without any, batches are in order.
        element_length_fn: Gives a sample's length. Boundaries need it.
        collate_fn: Makes a batch of a list of samples. By default torch's.
        drop_last: Drop what the buckets hold at the end. Otherwise that is shuffled together and batched.
        seed: Of that shuffle. By default it draws from Python's `random`, which `seed_everything` seeds.
    """
    # No generator itself, so that bad settings are refused at the call.
    size, boundaries = integer("batch_size", batch_size, 1), _boundaries(buckets)
    if boundaries and element_length_fn is None:
        raise ValueError("buckets needs element_length_fn, a function that gives a sample's length, such as `len`.")
    for name, function in (("element_length_fn", element_length_fn), ("collate_fn", collate_fn)):
        if function is not None and not callable(function):
            raise ValueError(f"{name}={function!r} is not valid: pass a function.")
    drops, samples = flag("drop_last", drop_last), iter(data_iterator)
    shuffle = random.shuffle if seed is None else random.Random(integer("seed", seed, 0, LARGEST_SEED)).shuffle

    def batches() -> Iterator[list[Any]]:
        waiting: list[list[Any]] = [[] for _ in range(len(boundaries) + 1)]
        for sample in samples:
            bucket = bisect_right(boundaries, element_length_fn(sample)) if boundaries and element_length_fn else 0
            waiting[bucket].append(sample)
            if len(waiting[bucket]) == size:
                yield waiting[bucket]
                waiting[bucket] = []
        left = [] if drops else list(chain.from_iterable(waiting))
        if boundaries:  # or every epoch would end on a run from short samples to long ones
            shuffle(left)
        yield from (left[start : start + size] for start in range(0, len(left), size))

    return map(collate_fn or default_collate, batches())


def _boundaries(buckets: Any) -> list[int]:
    if buckets is None:
        return []
    if isinstance(buckets, str) or not isinstance(buckets, Iterable):
        raise ValueError(f"buckets={buckets!r} is not valid: pass a list of lengths, such as [16, 32, 64].")
    boundaries = [integer(f"buckets[{index}]", value, 1) for index, value in enumerate(buckets)]
    for low, high in pairwise(boundaries):
        if high <= low:
            raise ValueError(f"buckets={boundaries} must be sorted, with no boundary twice, but {high} follows {low}.")
    return boundaries
