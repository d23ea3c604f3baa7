"""The cursor of an ordinary `DataLoader` over an indexable dataset. It skips indices, and loads no skipped sample."""

import copy
import zlib
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from stoke_lightning.data import order
from stoke_lightning.data.cursor import Cursor, State, warn_inexact
from stoke_lightning.data.workers import Reporting, Restoring, start_from_batch


def is_indexed(loader: Any) -> bool:
    """A subclass that iterates in a way of its own may not give one batch for each batch of indices."""
    methods = ("__iter__", "_get_iterator", "_index_sampler")
    ordinary = all(getattr(type(loader), name, None) is getattr(DataLoader, name) for name in methods)
    return ordinary and not isinstance(loader.dataset, IterableDataset)


class _Indices(Iterator[Any]):
    """Stands in for the loader's sampler, or its batch sampler."""

    def __init__(self, sampler: Any, describe: Callable[[], State] | None) -> None:
        self.sampler, self._describe = sampler, describe
        # Set while a loader is reopened mid-pass, so that its workers prefetch nothing yet.
        self.held = False
        self.source: Iterator[Any] = iter(())
        # The pass's order if it is known, and a checksum of its first indices.
        self.recipe: State | None = None
        self.fingerprint: int | None = None

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> "_Indices":
        self.source, self.recipe, self.fingerprint = iter(self.sampler), None, None
        return self

    def __next__(self) -> Any:
        if self.held:
            raise StopIteration
        if self.recipe is None and self._describe is not None:
            self.recipe = self._describe()
        indices = next(self.source)
        if self.fingerprint is None:
            self.fingerprint = zlib.crc32(repr(indices).encode())
        return indices

    def skip(self, count: int) -> int:
        return sum(1 for _ in islice(iter(self.__next__, self), count))


class IndexedCursor(Cursor):
    loader: DataLoader[Any]

    def __init__(self, loader: DataLoader[Any], world_size: int) -> None:
        super().__init__(loader, world_size)
        self._shares_order = order.has_shared_order(loader, world_size)
        describe = (lambda: order.describe(order.sampler_of(loader))) if self._shares_order else None
        self._indices = _Indices(loader._index_sampler, describe)
        # If the rest of this pass was redistributed: the samples that all ranks had taken, and this rank's count then.
        self._redistributed: tuple[int, int] | None = None
        # By worker, its random state after the last of its batches that was given out.
        self._workers: dict[int, State] = {}
        # Persistent workers are seeded in their first pass only.
        self._persistent: Any = None
        self._seeded = self._next_seeds = True

    def take(self) -> Any:
        batch = super().take()
        if self.loader.num_workers:
            batch, worker, self._workers[worker] = batch
        return batch

    def state(self) -> dict[str, Any]:
        taken, count = self._redistributed or (0, 0)
        return super().state() | {
            "order": self._indices.recipe,
            "taken": taken + (self.count - count) * (order.batch_size_of(self.loader) or 1) * self.world_size,
            "dealt": self._redistributed is not None,
            "fingerprint": self._indices.fingerprint,
            "workers": dict(self._workers),
            "seeded": self._seeded,
        }

    def _open(self) -> Iterator[Any]:
        self._redistributed, self._seeded = None, self._next_seeds
        if self._seeded:
            self._workers = {}
        return self._start_loader()

    def _start_loader(self) -> Iterator[Any]:
        """Iterate over a copy, so that the user's loader is not modified."""
        loader, twin = self.loader, copy.copy(self.loader)
        vars(twin)["sampler" if loader.batch_sampler is None else "batch_sampler"] = self._indices
        twin._iterator = self._persistent
        if loader.num_workers:
            twin.collate_fn = Reporting(loader.collate_fn)
            twin.worker_init_fn = Restoring(loader.worker_init_fn, dict(self._workers))
        if not self._seeded:  # the saved run's persistent workers drew no seed here, so the new ones must not either
            twin.generator = torch.Generator()
        iterator = iter(twin)
        self._persistent, self._next_seeds = twin._iterator, twin._iterator is None
        return iterator

    def _reopen(self, saved: State) -> Iterator[Any]:
        self._workers, self._seeded = dict(saved.get("workers", {})), saved.get("seeded", True)
        self._indices.held = True
        iterator = self._start_loader()
        self._indices.held = False
        if not self.loader.num_workers:  # with workers, `iter` has started the sampler already
            self._set_random_state(self._first)
        # A sampler with a random state must run itself, to end the pass in the state that it would have.
        stateless = isinstance(order.sampler_of(self.loader), DistributedSampler)
        if self._can_redistribute(saved) and (stateless or saved["dealt"]):
            self._redistribute(saved)
        else:
            self._skip(saved)
        if self.loader.num_workers:
            start_from_batch(iterator, self.count)
        return iterator

    def _can_redistribute(self, saved: State) -> bool:
        recipe = saved.get("order")
        if recipe is None or not self._shares_order:
            return False
        return order.can_follow(order.sampler_of(self.loader), recipe)

    def _redistribute(self, saved: State) -> None:
        rest = order.the_rest(self.loader, saved["order"], saved["taken"])
        self._indices.source, self._indices.recipe = iter(rest), saved["order"]
        self.count = len(self.loader) - len(rest)
        self._redistributed = saved["taken"], self.count

    def _skip(self, saved: State) -> None:
        skipped = self._indices.skip(self.count)
        if skipped < self.count or (skipped and saved.get("fingerprint") not in (None, self._indices.fingerprint)):
            warn_inexact(
                "the sampler gives another order than in the saved run; let it depend on a seed and `set_epoch`"
            )

    def for_this_layout(self, saved: State, accumulation_ratio: float) -> State:
        if self._can_redistribute(saved):
            return {**saved, "dealt": True, "workers": {}, "seeded": True}
        return {**super().for_this_layout(saved, accumulation_ratio), "workers": {}, "fingerprint": None}

    def resume_after_pass(self, saved: State) -> None:
        super().resume_after_pass(saved)
        if self.loader.persistent_workers and saved.get("workers"):
            self._workers, self._next_seeds = dict(saved["workers"]), False

    def close(self) -> None:
        super().close()
        self._persistent = None
