"""A shuffle buffer over a stream, split among ranks and their loaders' workers."""

import random
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, cast, get_args

import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from stoke_lightning.data.samplers import LARGEST_SEED, Remainder, place_in_group, turns_at
from stoke_lightning.utils.settings import checked, choice, integer

# Indices into the shared `_clock` tensor. From `_COUNTS` on, each reader counts its passes while no epoch is set.
_EPOCH, _PASS, _COUNTS, _READERS = 0, 1, 2, 1024
_UNSET = -1


class Run(NamedTuple):
    """What a Stoke strategy knows of the loader that reads a stream."""

    rank: int
    ranks: int
    remainder: Remainder
    batch_size: int


class ClockedStream(IterableDataset[Any]):
    """A stream that a Stoke strategy tells the epoch, also in its persistent workers."""

    def join(self, run: Run | None) -> None:
        """Attach to a run, or detach. Each rank gets a new clock, in shared memory for its persistent workers."""
        self.run = run
        self._clock = torch.zeros(_COUNTS + _READERS, dtype=torch.int64, device="cpu").share_memory_()
        self._clock[_EPOCH] = _UNSET if run is None else 0

    def set_clock(self, epoch: int, number: int = 0) -> None:
        """`number` counts the passes of a loader that is cycled within an epoch, which each get another order."""
        self._clock[_EPOCH], self._clock[_PASS] = epoch, number

    def epoch_and_pass(self) -> list[int]:
        return self._clock[:_COUNTS].tolist()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._clock.share_memory_()  # a deep copy is not in shared memory


class BufferedShuffleDataset(ClockedStream):
    """Shuffles a stream through a buffer, anew in each epoch, and gives each rank and worker its own part.

    Args:
        dataset: An iterable that can be read again, or a dataset with indices.
        buffer_size: How many samples each process buffers. 1 keeps the order.
        seed: The seed of the shuffle, which also depends on the epoch. Pass the same on all ranks.
        source_splits: What `dataset` already splits its samples by: "nothing", "ranks", "workers" or "both".
            Required for a stream with several readers, since a wrong guess would repeat or lose samples.
        remainder: For samples that do not divide by the ranks: "repeat" others, "drop" them, or "keep" uneven parts.
            By default it repeats, except where a Stoke strategy would keep or drop those of any dataset.
    """

    @checked
    def __init__(
        self,
        dataset: Any,
        buffer_size: int,
        *,
        seed: int = 0,
        source_splits: str | None = None,
        remainder: str | None = None,
    ) -> None:
        sized = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        self._indexed = sized and not isinstance(dataset, IterableDataset)
        once = isinstance(dataset, Iterator) and not isinstance(dataset, IterableDataset)
        if once or not (self._indexed or isinstance(dataset, Iterable)):
            raise TypeError(
                f"BufferedShuffleDataset reads its dataset in every epoch, which a {type(dataset).__name__} does not "
                "allow. Pass an IterableDataset, or a dataset with indices and a length."
            )
        self.dataset, self.buffer_size = dataset, integer("buffer_size", buffer_size, 1)
        self.seed = integer("seed", seed, 0, LARGEST_SEED)
        self.source_splits = "nothing" if self._indexed else None
        if source_splits is not None:
            self.source_splits = choice("source_splits", source_splits, ("nothing", "ranks", "workers", "both"))
        self.remainder = remainder if remainder is None else choice("remainder", remainder, get_args(Remainder))
        if remainder is not None and self.source_splits in ("ranks", "both"):
            raise ValueError(f"With source_splits={source_splits!r} the source decides on the remainder: leave it out.")
        # The parent's rank and world size, for a spawned worker, which has no process group.
        self._parents_place: tuple[int, int] | None = None
        self.join(None)

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch that seeds the shuffle. Until it is called, each pass counts as a new epoch."""
        self._clock[_EPOCH] = integer("epoch", epoch, 0)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_parents_place": place_in_group()}

    def __iter__(self) -> Iterator[Any]:
        info, run = get_worker_info(), self.run
        worker, workers = (0, 1) if info is None else (info.id, info.num_workers)
        if run is None:
            run = Run(*place_in_group() or (info and self._parents_place) or (0, 1), "repeat", 1)
        epoch, number = self.epoch_and_pass()
        if epoch == _UNSET:
            count = self._clock[_COUNTS + (run.rank * workers + worker) % _READERS]
            epoch = int(count.add_(1)) - 1
        elif hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        return self._read(run, worker, workers, f"{self.seed} {epoch} {number}")

    def _read(self, run: Run, worker: int, workers: int, seed: str) -> Iterator[Any]:
        if self.source_splits is None and run.ranks * workers > 1:
            raise ValueError(
                f"BufferedShuffleDataset is read by {run.ranks * workers} processes, and cannot tell whether its "
                f"{type(self.dataset).__name__} gives each its own samples. Pass source_splits='nothing' if it gives "
                "all the same samples in the same order; else 'ranks', 'workers' or 'both', for what it splits by."
            )
        by_ranks, by_workers = (self.source_splits in (kind, "both") for kind in ("ranks", "workers"))

        def own_part(items: Iterator[Any]) -> Iterator[Any]:
            if not by_ranks:
                items = turns_at(items, run.rank, run.ranks, cast(Remainder, self.remainder or run.remainder))
            # The loader asks its workers in turn for a batch, so this keeps the order at any number of them.
            return (item for i, item in enumerate(items) if by_workers or i // run.batch_size % workers == worker)

        items = iter(range(len(self.dataset)) if self._indexed else self.dataset)
        if self.run is None:
            # Readers may disagree on the epoch, as when one rank has looked at a batch. Their parts must not overlap.
            items = _shuffled(own_part(items), self.buffer_size, f"{seed} {run.rank} {worker}")
        else:
            # The strategy sets one epoch on all ranks, so they can split one order, the same at any world size.
            seed = f"{seed} {run.rank if by_ranks else 0} {worker if by_workers else 0}"
            items = own_part(_shuffled(items, self.buffer_size, seed))
        yield from (map(self.dataset.__getitem__, items) if self._indexed else items)


def _shuffled(items: Iterator[Any], size: int, seed: str) -> Iterator[Any]:
    generator, buffer = random.Random(seed), []
    for item in items:
        buffer.append(item)
        if len(buffer) == size:
            chosen = generator.randrange(size)
            buffer[chosen], buffer[-1] = buffer[-1], buffer[chosen]
            yield buffer.pop()
    generator.shuffle(buffer)
    yield from buffer


def buffers_of(loader: Any) -> list[ClockedStream]:
    """The loader's dataset, and those that it has as attributes at any depth, if they follow the epoch."""
    found: dict[int, Dataset[Any]] = {}
    waiting = [loader, getattr(loader, "dataset", None)]
    while waiting:
        if isinstance(dataset := waiting.pop(), IterableDataset) and id(dataset) not in found:
            found[id(dataset)] = dataset
            for value in vars(dataset).values():
                # A list of datasets, as `ChainDataset` has. One of samples may be too long to search.
                several = isinstance(value, (list, tuple)) and value and isinstance(value[0], IterableDataset)
                waiting += value if several else [value]
    return [dataset for dataset in found.values() if isinstance(dataset, ClockedStream)]
