"""A sampler that gives all ranks samples of similar length at each step."""

import copy
import inspect
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, IterableDataset

from stoke_lightning.data.samplers import LARGEST_SEED, Redrawn, Remainder, place_in_group
from stoke_lightning.utils.settings import checked, choice, flag, integer

# The sampler's own frame, that of a subclass or of torchdata's iterator, and the batch sampler's.
_FRAMES_TO_READER = 4


class BucketedDistributedSampler(Redrawn):
    """Every global batch comes from one bucket of similar lengths. Pass it as `sampler=`, with the same `batch_size`.

    Buckets hold whole global batches, so that only the epoch's last batch can be short.

    Args:
        dataset: A dataset with indices and a length.
        buckets: How many buckets of about equal size. A dataset with fewer global batches has a bucket for each.
        batch_size: The batch size of one rank.
        sorted_idx: The samples' indices in order of length. Pass this or `lengths`.
        backend: "ddp", "horovod" or "deepspeed". With any of them, a missing process group is an error.
        allow_bucket_overlap: The short last batch comes from all buckets, and not from that of the longest samples.
        num_replicas: The world size. By default the run's. Pass it together with `rank`.
        rank: This process's rank. By default the run's.
        shuffle: Shuffle the samples within each bucket, and the order of the batches, in each epoch.
        seed: The seed of that shuffle, to which the epoch is added. Pass the same on all ranks.
        drop_last: Leave out the short last batch.
        info_rank: The rank that prints the numbers of buckets and batches, once.
        lengths: The length of each sample, in place of `sorted_idx`.
    """

    @checked
    def __init__(
        self,
        dataset: Any,
        buckets: int,
        batch_size: int,
        sorted_idx: Sequence[int] | None = None,
        backend: Any = None,
        allow_bucket_overlap: bool = False,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        info_rank: int | None = None,
        *,
        lengths: Sequence[float] | None = None,
    ) -> None:
        # No `super().__init__`, which needs the rank now. The base class only stops Lightning replacing this sampler.
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise TypeError(
                f"BucketedDistributedSampler needs a dataset with indices and a length, which {type(dataset).__name__} "
                "is not. For a stream, use `bucketed_batch`."
            )
        self.dataset, self.epoch = dataset, 0
        self._sorted = _by_length(len(dataset), sorted_idx, lengths)
        self.buckets, self.batch_size = integer("buckets", buckets, 1), integer("batch_size", batch_size, 1)
        backend = getattr(backend, "value", backend)  # the original Stoke's is an enum
        self.backend = None if backend is None else choice("backend", backend, ("ddp", "horovod", "deepspeed"))
        self.allow_bucket_overlap = flag("allow_bucket_overlap", allow_bucket_overlap)
        self.shuffle, self.drop_last = flag("shuffle", shuffle), flag("drop_last", drop_last)
        self.seed = integer("seed", seed, 0, LARGEST_SEED)
        self._info_rank = None if info_rank is None else integer("info_rank", info_rank, 0)
        self._pads = True
        self._place: tuple[int, int] | None = None
        if (num_replicas is None) != (rank is None):
            raise ValueError("Pass both num_replicas and rank, or neither, which takes those of the run.")
        if num_replicas is not None:
            ranks = integer("num_replicas", num_replicas, 1)
            self._place = integer("rank", rank, 0, ranks - 1), ranks

    def _find_place(self) -> tuple[int, int]:
        place = self._place or place_in_group()
        if place is None and self.backend is not None:
            raise RuntimeError(
                f"backend={self.backend!r} expects ranks, but torch.distributed has no process group yet. Use the "
                "sampler within the run, pass num_replicas and rank, or leave out backend to run on one process."
            )
        return place or (0, 1)

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._find_place()[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._find_place()[1]

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(self)

    def for_run(self, rank: int, ranks: int, remainder: Remainder, whole: bool) -> "BucketedDistributedSampler":
        """A copy for one loader of a Trainer, whose ranks need not be the process group's. `whole`: drop nothing."""
        twin = copy.copy(self)
        twin._place, twin._pads = self._place or (rank, ranks), remainder != "keep"
        twin.drop_last = (self.drop_last or remainder == "drop") and not whole
        return twin

    def __len__(self) -> int:
        rank, ranks = self._find_place()
        return len(range(rank, self._used(len(self._sorted)), ranks))

    def __iter__(self) -> Iterator[int]:
        self.check(self._reader())
        rank, ranks = self._find_place()
        size = self.batch_size * ranks
        if self._info_rank == rank:
            self._info_rank, batches = None, -(-len(self) // self.batch_size)
            print(f"BucketedDistributedSampler: {self._bucket_count(size)} buckets, {batches} batches for each rank")
        return iter(self.share(self.order(self.seed + self.epoch, size)))

    def check(self, batch_sampler: Any) -> None:
        """Batches of another size would mix buckets unnoticed."""
        if isinstance(batch_sampler, BatchSampler) and batch_sampler.batch_size != self.batch_size:
            raise ValueError(
                f"The loader has batch_size={batch_sampler.batch_size} and its BucketedDistributedSampler has "
                f"batch_size={self.batch_size}. Give both the batch size of one rank."
            )
        if not self._used(len(self._sorted)):
            raise ValueError(
                f"drop_last=True leaves no batch: {len(self._sorted)} samples do not fill one of {self.batch_size} on "
                f"each of {self.num_replicas} ranks. Pass drop_last=False, or a smaller batch_size."
            )

    def _reader(self) -> BatchSampler | None:
        """The batch sampler that iterates over this one. Outside a Stoke strategy, only the call stack shows it."""
        frame = inspect.currentframe()
        for _ in range(_FRAMES_TO_READER):
            if frame is None or (frame := frame.f_back) is None:
                break
            if isinstance(reader := frame.f_locals.get("self"), BatchSampler) and reader.sampler is self:
                return reader
        return None

    @property
    def fingerprint(self) -> int:
        """A checksum of what `order` depends on, besides its arguments."""
        settings = repr((self.buckets, self.shuffle, self.allow_bucket_overlap)).encode()
        return zlib.crc32(self._sorted.tobytes(), zlib.crc32(settings))

    def _bucket_count(self, size: int) -> int:
        return max(min(self.buckets, len(self._sorted) // size), 1)

    def order(self, seed: int, size: int) -> np.ndarray:
        """Each sample once, in global batches of `size`. It does not depend on the world size."""
        generator = torch.Generator().manual_seed(seed)

        def mixed(rows: np.ndarray) -> np.ndarray:
            return rows[torch.randperm(len(rows), generator=generator).numpy()] if self.shuffle else rows

        samples, (batches, short) = self._sorted, divmod(len(self._sorted), size)
        aside = samples[:0]
        if self.allow_bucket_overlap and short:
            places = mixed(np.arange(len(samples)))[np.arange(short) * len(samples) // short]
            samples, aside = np.delete(samples, places), samples[places]
        count = self._bucket_count(size)
        edges = np.arange(1, count) * batches // count * size
        samples = np.concatenate([*map(mixed, np.split(samples, edges)), aside])
        full, last = np.split(samples, [batches * size])
        return np.concatenate([mixed(full.reshape(batches, size)).ravel(), last])

    def share(self, order: np.ndarray) -> list[int]:
        """This rank's round-robin share of an order, or of the rest of one."""
        rank, ranks = self._find_place()
        used, full = self._used(len(order)), len(order) - len(order) % (self.batch_size * ranks)
        # The last batch is filled up from itself, which keeps it within its bucket.
        return np.concatenate([order[:full], np.resize(order[full:], used - full)])[rank::ranks].tolist()

    def _used(self, samples: int) -> int:
        """How many samples all ranks take together, after padding or dropping."""
        ranks = self.num_replicas
        if self.drop_last:
            return samples - samples % (self.batch_size * ranks)
        return samples + -samples % ranks if self._pads else samples


def _by_length(samples: int, sorted_idx: Any, lengths: Any) -> np.ndarray:
    if (sorted_idx is None) == (lengths is None):
        raise ValueError("Pass either lengths, one for each sample, or sorted_idx, the indices in order of length.")
    if not samples:
        raise ValueError("The dataset is empty.")
    name, given = ("lengths", lengths) if sorted_idx is None else ("sorted_idx", sorted_idx)
    try:
        values = np.asarray(given).astype(np.float64)
    except (TypeError, ValueError):
        values = np.array(np.nan)
    if values.ndim != 1 or not np.isfinite(values).all():
        raise ValueError(f"{name} is not valid: pass a flat list, array or tensor of finite numbers.")
    if len(values) != samples:
        raise ValueError(f"{name} has {len(values)} entries, and the dataset has {samples} samples.")
    if sorted_idx is None:
        return np.argsort(values, kind="stable")
    if len(missing := np.setdiff1d(np.arange(samples), values)):
        raise ValueError(
            f"sorted_idx must hold each index from 0 to {samples - 1} once, and lacks {missing[0]}. If these are the "
            "samples' lengths, pass them as lengths=."
        )
    return values.astype(np.int64)
