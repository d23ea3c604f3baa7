"""Splitting an `IterableDataset` that knows nothing of ranks, and leaving alone one that splits itself."""

import copy
import warnings
import zlib
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, get_worker_info

from stoke_lightning.data.digests import digest_of
from stoke_lightning.data.hugging_face import shuffle_states
from stoke_lightning.data.samplers import drawn, share_length, turns_at
from stoke_lightning.data.shuffling import ClockedStream, Run

# Ranks compare a batch, or this many samples if that is more. A stream with a saved position is not read ahead.
_LEAST_COMPARED = 8


def is_plain_stream(loader: Any) -> bool:
    """Data pipes, and loaders that iterate in a way of their own, have their own ways to split."""
    iterates = getattr(type(loader).__iter__, "__module__", "") if isinstance(loader, DataLoader) else ""
    is_stream = iterates.startswith(("torch.", "torchdata.")) and isinstance(loader.dataset, IterableDataset)
    return is_stream and not isinstance(loader.dataset, IterDataPipe)


def with_own_share(loader: DataLoader[Any], run: Run, seed: int, epoch: int, gather: Callable[[Any], list[Any]]) -> Any:
    """The loader for this rank. `gather` gives each rank's value, so every rank must get here."""
    has_state = hasattr(loader.dataset, "state_dict") and hasattr(loader.dataset, "load_state_dict")
    stream, twin = (_StatefulShare if has_state else StreamShare)(loader.dataset, run, seed), copy.copy(loader)
    vars(twin).update(dataset=stream, _iterator=None)
    stream.set_clock(epoch)
    count = run.batch_size if has_state else max(run.batch_size, _LEAST_COMPARED)
    digests = _head_in_workers(twin, count) if loader.num_workers else [digest_of(its) for its in stream.peek(count)]
    everyone = gather((_length(loader.dataset), shuffle_states(loader), digests))
    if any(its != everyone[0][1] for _, its, _ in everyone):
        warnings.warn(
            "This streaming dataset is shuffled with another seed on each rank, so ranks may read the same samples. "
            "Pass one seed to `.shuffle()` on all ranks, unless each has files of its own.",
            stacklevel=2,
        )
    if any(None in its for *_, its in everyone):
        warnings.warn(
            f"The samples of {type(loader.dataset).__name__} cannot be pickled, so ranks cannot compare them, and it "
            "is not split. Give each rank its part, and pass use_distributed_sampler=False.",
            stacklevel=2,
        )
    else:
        stream.is_shared = all(its == everyone[0] for its in everyone)
    return twin if stream.is_shared or not loader.num_workers else loader


def without_share(loader: Any) -> Any:
    twin = copy.copy(loader)
    vars(twin).update(dataset=loader.dataset._source, _iterator=None)
    return twin


class StreamShare(ClockedStream):
    """This rank's samples of a stream, drawn round-robin. Other attributes are the stream's.

    The stream is read with global generators that are seeded alike on all ranks, so that it shuffles alike.
    """

    # False while the ranks have yet to compare it, and for a stream that splits itself.
    is_shared = False
    is_probed = False
    # The first pass, which the comparison has started: its seed, and its samples.
    _started: tuple[int, Iterator[Any]] | None = None

    def __init__(self, source: Any, run: Run, seed: int) -> None:
        vars(self).update(_source=source, _seed=seed)
        self.join(run)

    @property
    def unsplit_stream(self) -> Any:
        return self._source

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_source":
            raise AttributeError(name)
        return getattr(self._source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name in ("run", "_clock") or hasattr(type(self), name)
        super().__setattr__(name, value) if is_own else setattr(self._source, name, value)

    def __len__(self) -> int:
        if not self.is_shared or self.run is None:
            return len(self._source)
        return share_length(len(self._source), self.run.rank, self.run.ranks, self.run.remainder)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_started": None}

    def peek(self, count: int) -> list[Any]:
        """The first samples. They are not lost, since some streams can be read only once."""
        seed, samples = self._shared_pass()
        head = list(islice(samples, count))
        self._started = seed, chain(head, samples)
        return head

    def __iter__(self) -> Iterator[Any]:
        (seed, samples), started, run = self._shared_pass(), self._started, self.run
        if started is not None and started[0] == seed:
            samples = self._rest_of_first_pass(started[1])
        elif not (self.is_shared or self.is_probed):
            return iter(self._source)
        return turns_at(samples, run.rank, run.ranks, run.remainder) if self.is_shared and run else samples

    def _rest_of_first_pass(self, samples: Iterator[Any]) -> Iterator[Any]:
        """Lightning may open an iterator and drop it unread."""
        self._started = None
        yield from samples

    def _shared_pass(self) -> tuple[int, Iterator[Any]]:
        assert self.run is not None
        worker = get_worker_info()
        seed = zlib.crc32(repr((self._seed, *self.epoch_and_pass(), worker and worker.id)).encode())
        # One batch at a time, so that a stream's `state_dict` is never ahead.
        return seed, drawn(self._source, seed, self.run.batch_size)


class _StatefulShare(StreamShare):
    _before_peek: Any = None

    def peek(self, count: int) -> list[Any]:
        self._before_peek = copy.deepcopy(self._source.state_dict())
        return super().peek(count)

    def state_dict(self) -> Any:
        return self._source.state_dict() if self._started is None else self._before_peek

    def load_state_dict(self, state: Any) -> None:
        self._started = None
        self._source.load_state_dict(state)


def _head_in_workers(loader: DataLoader[Any], count: int) -> list[bytes | None]:
    """They have their own copies of the stream, and `worker_init_fn` may be what splits it."""
    stream: Any = loader.dataset
    stream.is_probed = True
    try:
        names = ("num_workers", "worker_init_fn", "multiprocessing_context", "timeout")
        settings = {name: getattr(loader, name) for name in names}
        probe = DataLoader(stream, None, collate_fn=digest_of, generator=torch.Generator(), **settings)
        return list(islice(probe, max(count, loader.num_workers)))
    finally:
        stream.is_probed = False


def _length(source: Any) -> int | None:
    try:
        return len(source)
    except (TypeError, NotImplementedError):
        return None
