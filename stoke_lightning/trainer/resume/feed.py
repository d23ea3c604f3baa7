"""Lightning's training loaders, read through cursors."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loops.fetchers import _DataFetcher, _PrefetchDataFetcher

from stoke_lightning.checkpoint.random_state import collect_random_state, restore_random_state
from stoke_lightning.data.cursor import Cursor, State, StatefulCursor, warn_inexact
from stoke_lightning.data.hugging_face import resumes_wrongly
from stoke_lightning.data.indexed import IndexedCursor, is_indexed
from stoke_lightning.trainer.patches import setting
from stoke_lightning.trainer.ranks.groups import data_place
from stoke_lightning.utils.overrides import overriding


def _cursor_for(loader: Any, world_size: int) -> Cursor:
    if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict") and not resumes_wrongly(loader):
        return StatefulCursor(loader, world_size)
    return (IndexedCursor if is_indexed(loader) else Cursor)(loader, world_size)


class Feed:
    """One set of loaders, from `train_dataloader` to the next reload."""

    def __init__(self, trainer: Trainer, built: Mapping[str, Any], waiting: bool) -> None:
        """`built`: the epoch and random state in which the loaders were made. `waiting`: a resume will open them."""
        self._loop, self._device, self._built = trainer.fit_loop, trainer.strategy.root_device, built
        assert self._loop._combined_loader is not None
        self._combined = self._loop._combined_loader
        self._cursors = [_cursor_for(loader, data_place(trainer)[1]) for loader in self._combined.flattened]
        self._wait(waiting)
        # The epoch that the open iterator serves.
        self._epoch: int | None = None
        # Lightning reads one batch ahead in a loader of unknown length. This is the state before it did.
        self._behind: dict[str, Any] = {}

    @property
    def _fetcher(self) -> Any:
        return self._loop._data_fetcher

    def _wait(self, waiting: bool) -> None:
        self._waiting = waiting
        for cursor in self._cursors:
            cursor.waiting = waiting

    @contextmanager
    def opening(self, epoch: int) -> Iterator[None]:
        """An iterator that Lightning opens within it keeps the cursors. Users go on seeing their own loaders."""
        iterator, before = self._combined._iterator, {} if self._waiting else self._with_random(is_open=False)
        with setting(self._combined, _flattened=self._cursors), ExitStack() as stack:
            for cursor in self._cursors:
                cursor.epoch = epoch
                stack.enter_context(overriding(cursor, opens_epoch=True))
            yield
        if self._combined._iterator is not iterator:
            self._epoch, self._behind = epoch, before

    def before_fetch(self) -> None:
        if self._fetcher.length is None:
            self._behind = self._with_random(is_open=True)

    def state(self, epoch: int | None) -> dict[str, Any]:
        """`epoch`: the one that has batches left, if any."""
        is_open = epoch is not None and self._epoch == epoch
        return self._behind if is_open and getattr(self._fetcher, "batches", None) else self._now(is_open)

    def _now(self, is_open: bool) -> dict[str, Any]:
        cycled = list(getattr(self._combined._iterator, "_consumed", ()))
        return {"open": is_open, "built": self._built, "cycled": cycled, "cursors": [c.state() for c in self._cursors]}

    def _with_random(self, is_open: bool) -> dict[str, Any]:
        return {"random": collect_random_state(self._device)} | self._now(is_open)

    def own_state(self, own: State | None, first: State | None, accumulation_ratio: float) -> State | None:
        """This rank's saved state, or at another world size or batch size one that is made from rank 0's."""
        if own is None or first is None:
            return None
        if len(own["cursors"]) != len(self._cursors):
            if own["open"]:
                warn_inexact(f"the saved run had {len(own['cursors'])} loaders, and this one has {len(self._cursors)}")
            return None
        if [cursor.layout for cursor in self._cursors] == [saved["layout"] for saved in own["cursors"]]:
            return own
        moved = []
        for cursor, saved in zip(self._cursors, first["cursors"], strict=True):
            count = saved["count"] if first["open"] else 0
            moved.append({**cursor.for_this_layout({**saved, "count": count}, accumulation_ratio), "was": count})
        return {**first, "cursors": moved}

    def resume_after_epoch(self, state: State | None) -> None:
        self._wait(False)
        for cursor, saved in zip(self._cursors, state["cursors"] if state else (), strict=False):
            cursor.resume_after_pass(saved)

    def resume(self, state: State | None, epoch: int, batches: int) -> int:
        """Open the epoch after that many batches. Returns the batches that they stand for at the present layout."""
        fetcher, goes_on = self._fetcher, state is not None and state["open"]
        self.resume_after_epoch(None if goes_on else state)
        saved = state["cursors"] if state is not None and goes_on else []
        for cursor, its in zip(self._cursors, saved, strict=False):
            cursor.resume_pass(its)
        self._restore_random(None if goes_on else state)
        with self.opening(epoch), overriding(fetcher, prefetch_batches=0):
            iter(fetcher)
        if state is not None and goes_on:
            self._restore_random(state)
            fetcher.iterator._consumed = list(state["cycled"] or [False] * len(saved))
            counts = [its.get("was", its["count"]) for its in saved]
            batches += self._cursors[counts.index(max(counts))].count - max(counts)
        fetcher.fetched = fetcher.iterator._idx = batches
        if fetcher.length is not None:
            fetcher.done = batches >= fetcher.length
        elif isinstance(fetcher, _PrefetchDataFetcher):
            self.before_fetch()
            with suppress(StopIteration):
                fetcher.batches.append(_DataFetcher.__next__(fetcher))
        return batches

    def _restore_random(self, state: State | None) -> None:
        if state is not None and "random" in state:
            restore_random_state(state["random"], self._device)

    def close(self) -> None:
        for cursor in self._cursors:
            cursor.close()
