"""A cursor iterates over a loader as `iter(loader)` would, and can save its position and resume from it."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from stoke_lightning.checkpoint.random_state import (
    GENERATORS,
    collect_random_state,
    generator_state,
    restore_random_state,
    set_generator_state,
)
from stoke_lightning.data.hugging_face import forget_loaded_state, set_stream_epoch, stream_epoch
from stoke_lightning.data.order import batch_size_of
from stoke_lightning.data.samplers import Redrawn
from stoke_lightning.data.shuffling import buffers_of

State = Mapping[str, Any]
# The attributes that lead from a loader to what may have a random generator.
_OWNERS = ("sampler", "batch_sampler", "dataset", "_sampler", "_source")


class Cursor:
    """For any iterable. It resumes by restoring the pass's initial random state and skipping the batches read."""

    def __init__(self, loader: Any, world_size: int) -> None:
        self.loader, self.world_size = loader, world_size
        # Batches given out in this pass.
        self.count = 0
        # The random state when the pass was started, and when its first batch was asked for. Shuffles come from these.
        self._start: State | None = None
        self._first: State | None = None
        self._generators = _generators_of(loader)
        self._iterator: Iterator[Any] = iter(())
        # Set to make the next pass go on from a saved one.
        self._resume: State | None = None
        # While it is set, a pass is empty and leaves the loader alone.
        self.waiting = False
        # Set while an epoch starts. Any other pass restarts a short loader that is cycled beside a longer one.
        self.opens_epoch = False
        self._pass = 0
        # Lightning tells samplers the epoch, and not datasets.
        self.epoch = 0
        # A Hugging Face stream's epoch at the pass's first batch, and the saved one, which a resumed pass returns to.
        self._stream_epoch: int | None = None
        self._later_stream_epoch: int | None = None

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if self.waiting:
            return iter(())
        saved, self._resume = self._resume, None
        self._pass = saved.get("pass", 0) if saved is not None else 0 if self.opens_epoch else self._pass + 1
        for owner in (self.loader, getattr(self.loader, "batch_sampler", None)):
            if isinstance(sampler := getattr(owner, "sampler", None), Redrawn):
                sampler.set_pass(self._pass)
        for buffer in buffers_of(self.loader):
            buffer.set_clock(self.epoch, self._pass)
        if saved is None:
            self.count, self._start, self._first = 0, self._random_state(), None
            self._iterator = self._open()
        else:
            self.count, self._start, self._first = saved["count"], saved["start"], saved["first"]
            self._stream_epoch, self._later_stream_epoch = saved.get("stream_epochs", (None, None))
            set_stream_epoch(self.loader, self._stream_epoch)
            forget_loaded_state(self.loader)
            self._set_random_state(self._start)
            self._iterator = self._reopen(saved)
            self._set_generators(saved["generators"])
        return _Pass(self)

    def take(self) -> Any:
        if self._first is None:
            self._first, self._stream_epoch = self._random_state(), stream_epoch(self.loader)
        try:
            batch = next(self._iterator)
        finally:
            set_stream_epoch(self.loader, self._later_stream_epoch)
            self._later_stream_epoch = None
        self.count += 1
        return batch

    def _open(self) -> Iterator[Any]:
        return iter(self.loader)

    def _reopen(self, saved: State) -> Iterator[Any]:
        iterator = self._open()
        self._set_random_state(self._first)
        read = sum(1 for _ in islice(iterator, self.count))
        if read < self.count:
            warn_inexact(f"the loader ended after {read} of the {self.count} batches that it had given")
        return iterator

    def state(self) -> dict[str, Any]:
        """Called often, so the parts that do not change are not copied."""
        generators = [generator_state(generator) for generator in self._generators]
        state = {"count": self.count, "start": self._start, "first": self._first, "generators": generators}
        if self._first is not None and self._stream_epoch is not None:
            state["stream_epochs"] = [self._stream_epoch, stream_epoch(self.loader)]
        return state | {"layout": self.layout, "pass": self._pass}

    @property
    def layout(self) -> tuple[int, int | None]:
        return self.world_size, batch_size_of(self.loader)

    def for_this_layout(self, saved: State, accumulation_ratio: float) -> State:
        """The nearest position to one that rank 0 saved at another world size or batch size."""
        (ranks, size), (saved_ranks, saved_size) = self.layout, saved["layout"]
        ratio = saved_ranks * saved_size / (ranks * size) if size and saved_size else accumulation_ratio
        if saved["count"]:
            warn_inexact(
                "the world size or batch size has changed, and this loader's order is unknown, so it goes on from the "
                "same share of the epoch"
            )
        return {**saved, "count": round(saved["count"] * ratio)}

    def resume_pass(self, saved: State) -> None:
        """Make the next pass continue from `saved`. The caller must restore the global generators afterwards."""
        self._resume = saved

    def resume_after_pass(self, saved: State) -> None:
        """Make the next pass the one that would have followed the finished pass in `saved`."""
        set_stream_epoch(self.loader, saved.get("stream_epochs", (None, None))[1])
        forget_loaded_state(self.loader)
        self._set_generators(saved["generators"])

    def close(self) -> None:
        self._iterator = iter(())

    def _random_state(self) -> State:
        return collect_random_state() | {"generators": [generator_state(g) for g in self._generators]}

    def _set_random_state(self, state: State | None) -> None:
        if state is not None:
            restore_random_state(state)
            self._set_generators(state["generators"])

    def _set_generators(self, states: list[Any]) -> None:
        if len(states) == len(self._generators):
            with suppress(TypeError, ValueError, KeyError):  # another kind of sampler, whose order is checked later
                for generator, state in zip(self._generators, states, strict=True):
                    set_generator_state(generator, state)


class _Pass(Iterator[Any]):
    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def __next__(self) -> Any:
        return self._cursor.take()


class StatefulCursor(Cursor):
    """For a loader with `state_dict` and `load_state_dict`, such as torchdata's."""

    _has_loaded = False

    def __iter__(self) -> Iterator[Any]:
        if self._has_loaded and self._resume is None and not self.waiting:
            forget_loaded_state(self.loader)
            self._has_loaded = False
        return super().__iter__()

    def _load(self, saved: State) -> None:
        self.loader.load_state_dict(copy.deepcopy(saved["own"]))
        self._has_loaded = True

    def state(self) -> dict[str, Any]:
        # Asking torchdata's loader before its first pass would open it, and shuffle ahead of time.
        if hasattr(self.loader, "next_iter_state") and self.loader._iterator is None:
            return super().state()
        return super().state() | {"own": copy.deepcopy(self.loader.state_dict())}

    def _reopen(self, saved: State) -> Iterator[Any]:
        if "own" not in saved:
            return super()._reopen(saved)
        self._load(saved)
        return self._open()

    def for_this_layout(self, saved: State, accumulation_ratio: float) -> State:
        state = dict(super().for_this_layout(saved, accumulation_ratio))
        # A sampler's state counts one rank's samples. Streaming loaders keep one state for the whole job.
        if hasattr(self.loader, "next_iter_state") and not isinstance(self.loader.dataset, IterableDataset):
            state.pop("own", None)
        return state

    def resume_after_pass(self, saved: State) -> None:
        if "own" in saved:
            self._load(saved)
            # Lightning leaves a loader at its last batch, not past it, so torchdata's would go on with the old pass.
            if hasattr(self.loader, "next_iter_state"):
                iter(self.loader)
        super().resume_after_pass(saved)


def warn_inexact(reason: str) -> None:
    warnings.warn(f"The rest of this epoch may repeat or miss samples: {reason}.", stacklevel=2)


def _generators_of(loader: Any) -> list[Any]:
    """The random generators of the loader, its samplers and its dataset."""
    found: dict[int, Any] = {}
    owners, visited = [loader], set()
    while owners:
        owner = owners.pop(0)
        if id(owner) not in visited:
            visited.add(id(owner))
            attributes = getattr(owner, "__dict__", {})
            usable = (value for value in attributes.values() if type(value) in GENERATORS)
            found |= {id(value): value for value in usable}
            owners += [attributes[name] for name in _OWNERS if name in attributes]
    return list(found.values())
