"""Samplers that give the same sample order at any world size. Ranks draw from it round-robin."""

import random
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from stoke_lightning.checkpoint.random_state import collect_random_state, restore_random_state

# What to do with the last samples if they do not divide by the ranks.
Remainder = Literal["repeat", "drop", "keep"]

# Samplers add the epoch to their seed, so the seeds of loaders and of passes lie far apart.
LOADERS_APART, _PASSES_APART = 1_000_003, 1_000_000_007
_CHUNK = 4096
# Settings are parsed as floats, which are exact up to here.
LARGEST_SEED = 2**53 - 1


def place_in_group() -> tuple[int, int] | None:
    """The rank and world size in the default process group, if any. Every engine creates it, Horovod too."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else None


def share_of(sampler: Any, rank: int, ranks: int, seed: int, remainder: Remainder) -> DistributedSampler[Any]:
    if remainder != "keep" and (type(sampler) is SequentialSampler or _is_plain_shuffle(sampler)):
        return PlainShare(sampler.data_source, ranks, rank, _is_plain_shuffle(sampler), seed, remainder == "drop")
    return Share(sampler, rank, ranks, seed, remainder)


def _is_plain_shuffle(sampler: Any) -> bool:
    kind = type(sampler)
    known = kind is RandomSampler or (kind.__module__.startswith("torchdata.") and kind.__name__ == "RandomSampler")
    return known and not sampler.replacement and len(sampler) == len(sampler.data_source)


class Redrawn(DistributedSampler[Any]):
    """A sampler that reshuffles for each pass, when its loader is cycled within an epoch."""

    _pass = 0

    def set_pass(self, number: int) -> None:
        self.seed += (number - self._pass) * _PASSES_APART
        self._pass = number


class PlainShare(Redrawn):
    """`DistributedSampler`'s order, which can resume at another world size. The dataset may grow between epochs."""

    def __len__(self) -> int:
        whole, short = divmod(len(self.dataset), self.num_replicas)  # type: ignore[arg-type]
        return whole + (short > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        self.num_samples, self.total_size = len(self), len(self) * self.num_replicas
        return super().__iter__()


class Share(Redrawn):
    """This rank's share of another sampler's order, seeded alike on all ranks. Attributes go to that sampler."""

    def __init__(self, sampler: Any, rank: int, ranks: int, seed: int, remainder: Remainder) -> None:
        own = {"rank": rank, "num_replicas": ranks, "seed": seed, "epoch": 0, "_pass": 0, "_remainder": remainder}
        vars(self).update(own, sampler=sampler)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("sampler", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.sampler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value) if name in vars(self) else setattr(self.sampler, name, value)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return share_length(len(self.sampler), self.rank, self.num_replicas, self._remainder)

    def __iter__(self) -> Iterator[Any]:
        yield from turns_at(drawn(self.sampler, self.seed + self.epoch), self.rank, self.num_replicas, self._remainder)


def share_length(length: int, rank: int, ranks: int, remainder: Remainder) -> int:
    whole, short = divmod(length, ranks)
    return whole + {"keep": rank < short, "drop": False, "repeat": short > 0}[remainder]


def turns_at(order: Iterator[Any], rank: int, ranks: int, remainder: Remainder) -> Iterator[Any]:
    first = None
    while turns := list(islice(order, ranks)):
        first = first or turns
        if remainder == "repeat":
            turns = turns + list(islice(cycle(first), ranks - len(turns)))
        if len(turns) == ranks or remainder == "keep":
            yield from turns[rank : rank + 1]


def drawn(sampler: Any, seed: int, at_once: int = _CHUNK) -> Iterator[Any]:
    """The sampler's order under `seed`. The global generators and the sampler's own keep their state."""
    own = getattr(sampler, "generator", None)
    generators = [own] if isinstance(own, torch.Generator) else []

    def exchange(new: Any) -> Any:
        old = collect_random_state(), [generator.get_state() for generator in generators]
        if new is None:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            for generator in (torch.default_generator, *generators):
                generator.manual_seed(seed)
        else:
            restore_random_state(new[0])
            for generator, state in zip(generators, new[1], strict=True):
                generator.set_state(state)
        return old

    inside, source, chunk = None, None, None
    while chunk is None or len(chunk) == at_once:
        outside = exchange(inside)
        try:
            source = iter(sampler) if source is None else source
            chunk = list(islice(source, at_once))
        finally:
            inside = exchange(outside)
        yield from chunk
