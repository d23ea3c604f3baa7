"""Keeping on local disk what ranks fetch to check a remote checkpoint, so that loading does not fetch it again."""

import os
import shutil
import tempfile
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakSet, finalize

from fsspec import AbstractFileSystem

from stoke_lightning.checkpoint.peers import Peers
from stoke_lightning.distributed.machines import machine


class _Range(NamedTuple):
    """Of a remote file, and where it lies in that rank's cache file."""

    start: int
    stop: int
    rank: int
    offset: int


class CachedStore:
    """A remote store. Each rank appends what it fetches to a file of its own, which its machine's ranks then read.

    The files have no names, so their space is freed with the last tensor that reads from here, or by a kill.
    """

    def __init__(self, store: AbstractFileSystem) -> None:
        self._store = store
        self._files: dict[int, FileIO] = {}
        # By remote path, in order and without overlaps.
        self._ranges: dict[str, list[_Range]] = {}
        self._filling: _Writer | None = None
        self._open = ExitStack()
        self.close = finalize(self, self._open.close)
        _OPEN.add(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._store, name)

    @contextmanager
    def filling(self, peers: Peers) -> Iterator[None]:
        """Keep what is fetched within it. Every rank must enter it, and all or none must raise."""
        try:
            self._open_files(peers)
            self._filling = writer = _Writer(self._files[peers.rank], peers.rank)
            yield
        except BaseException:
            self.close()
            raise
        finally:
            self._filling = None
        written = [its for ranges in peers.each(lambda: writer.ranges) for its in ranges]
        ranges: dict[str, list[_Range]] = defaultdict(list)
        for path, part in sorted(its for its in written if its[1].rank in self._files):
            start = max(part.start, ranges[path][-1].stop if ranges[path] else 0)
            if start < part.stop:
                ranges[path].append(part._replace(start=start, offset=part.offset + start - part.start))
        self._ranges = ranges

    def _open_files(self, peers: Peers) -> None:
        with ExitStack() as named:

            def create() -> tuple[str, str]:
                file = named.enter_context(tempfile.NamedTemporaryFile(prefix="stoke-cache-"))
                self._files[peers.rank] = self._open.enter_context(FileIO(os.dup(file.fileno()), "r+"))
                return machine(), file.name

            def open_others() -> None:
                for rank, (its_machine, name) in enumerate(names):
                    if rank != peers.rank and its_machine == names[peers.rank][0]:
                        with suppress(OSError):  # a container has a temporary folder of its own
                            self._files[rank] = self._open.enter_context(FileIO(name))

            names = peers.each(create)
            peers.each(open_others)

    def cat_file(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        if start is None or end is None:
            return self._store.cat_file(path, start=start, end=end)
        ranges, blocks = self._ranges.get(path, []) if self.close.alive else [], []
        first, last = bisect_right(ranges, start, key=attrgetter("stop")), bisect_right(ranges, (end,))
        for part in ranges[first:last]:
            if start < part.start:
                blocks.append(self._fetch(path, start, part.start))
            low, start = max(start, part.start), min(end, part.stop)
            self._files[part.rank].seek(part.offset + low - part.start)
            blocks.append(self._files[part.rank].read(start - low))
        if start < end:
            blocks.append(self._fetch(path, start, end))
        return b"".join(blocks)

    def _fetch(self, path: str, start: int, end: int) -> bytes:
        block: bytes = self._store.cat_file(path, start=start, end=end)
        if self._filling is not None:
            self._filling.append(path, start, block)
        return block


class _Writer:
    """It leaves half of the disk's free space to others, such as the staged weights. The rest is fetched again."""

    def __init__(self, file: FileIO, rank: int) -> None:
        self._file, self._rank = file, rank
        self._reserved = _free_bytes() // 2
        self.ranges: list[tuple[str, _Range]] = []

    def append(self, path: str, start: int, block: bytes) -> None:
        with suppress(OSError):
            if _free_bytes() - len(block) >= self._reserved:
                offset = self._file.tell()
                self.ranges.append((path, _Range(start, start + self._file.write(block), self._rank, offset)))


def _free_bytes() -> int:
    return shutil.disk_usage(tempfile.gettempdir()).free


def _close_all() -> None:
    """A loader's workers would hold the space for as long as they live."""
    for store in _OPEN:
        store.close()


_OPEN: WeakSet[CachedStore] = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_all)
