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
    """Group a stream into batches of similar length. A bucket yields a batch as soon as it is full.

    Args:
        data_iterator: The samples. It is read once.
        batch_size: The samples in each batch.
        buckets: Increasing length boundaries, each the least length of a bucket. Without any, the order is kept.
        element_length_fn: Returns a sample's length. Required with `buckets`.
        collate_fn: Makes a batch of a list of samples. By default torch's.
        drop_last: Drop the samples left in the buckets at the end. Otherwise they are shuffled together and batched.
        seed: The seed of that shuffle. By default it uses Python's `random`, which `seed_everything` seeds.
    """
    # This function is not a generator, so that bad settings raise at the call and not at the first batch.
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
