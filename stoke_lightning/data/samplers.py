"""Samplers that give one order of the samples at any world size. Ranks take turns at it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from stoke_lightning.checkpoint.random_state import collect_random_state, restore_random_state

# What to do with a last round that has too few samples for all ranks.
Remainder = Literal["repeat", "drop", "keep"]


def share_of(sampler: Any, rank: int, ranks: int, seed: int, remainder: Remainder) -> DistributedSampler[Any]:
    """torch's own sampler where it serves, since a resume at another world size knows its order."""
    if remainder != "keep" and (type(sampler) is SequentialSampler or is_plain_shuffle(sampler)):
        shuffle = is_plain_shuffle(sampler)
        return DistributedSampler(sampler.data_source, ranks, rank, shuffle, seed, drop_last=remainder == "drop")
    return Share(sampler, rank, ranks, seed, remainder)


def is_plain_shuffle(sampler: Any) -> bool:
    kind = type(sampler)
    known = kind is RandomSampler or (kind.__module__.startswith("torchdata.") and kind.__name__ == "RandomSampler")
    return known and not sampler.replacement and len(sampler) == len(sampler.data_source)


class Share(DistributedSampler[Any]):
    """This rank's turns at the order of another sampler, which every rank draws from the same seed."""

    def __init__(self, sampler: Any, rank: int, ranks: int, seed: int, remainder: Remainder) -> None:
        super().__init__(sampler, ranks, rank, shuffle=False, seed=seed)
        self.sampler, self._remainder = sampler, remainder

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("sampler", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.sampler, name)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def _turns(self, count: int) -> range:
        short = count % self.num_replicas
        end = {"keep": count, "drop": count - short, "repeat": count + -short % self.num_replicas}[self._remainder]
        return range(self.rank, end, self.num_replicas)

    def __len__(self) -> int:
        return len(self._turns(len(self.sampler)))

    def __iter__(self) -> Iterator[Any]:
        with _seeded(self.sampler, self.seed + self.epoch):
            order = list(self.sampler)
        yield from (order[turn % len(order)] for turn in self._turns(len(order)))


@contextmanager
def _seeded(sampler: Any, seed: int) -> Iterator[None]:
    """The global generators and the sampler's own are left as they were."""
    own, before = getattr(sampler, "generator", None), collect_random_state()
    generators = [own] if isinstance(own, torch.Generator) else []
    states = [generator.get_state() for generator in generators]
    random.seed(seed)
    np.random.seed(seed % 2**32)
    for generator in (torch.default_generator, *generators):
        generator.manual_seed(seed)
    try:
        yield
    finally:
        restore_random_state(before)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
