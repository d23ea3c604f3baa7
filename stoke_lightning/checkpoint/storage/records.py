"""Reading the records of the zip archives that `torch.save` writes, and checking them against their CRC-32.

A file is one such archive, and so is each item of a folder. torch writes the checksums, and does not check them.
"""

import io
import mmap
import os
import struct
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from fsspec import AbstractFileSystem
from torch import Tensor
from zlib_ng.zlib_ng import crc32, crc32_combine

from stoke_lightning.checkpoint.peers import Peers
from stoke_lightning.checkpoint.section import NotACheckpoint
from stoke_lightning.checkpoint.storage.atomic import is_local
from stoke_lightning.modules.staging import passing_buffer

# How much is read at once: what stays in the CPU's cache until it is checked, or what is worth a request.
_LOCAL_BLOCK, _REMOTE_BLOCK = 2**19, 2**24
# How much is mapped at once, and so counts as resident.
_MAPPED_BLOCK = 2**24
# A window keeps its end, where the archive's directory lies, or all of itself if it is this small.
_TAIL_BYTES, _SMALL_BYTES = 2**11, 2**14
_LOCAL_HEADER = struct.Struct("<4s22xHH")

T = TypeVar("T")


def not_whole(checkpoint: object, cause: object) -> NotACheckpoint:
    return NotACheckpoint(f"{checkpoint} is not a whole checkpoint: {cause}.")


def share_by_size(sizes: Mapping[T, int], rank: int, ranks: int) -> list[T]:
    """In turn by size. In stored order, weights and biases alternate, and so one rank would get all that is large."""
    chosen = set(sorted(sizes, key=sizes.__getitem__)[rank::ranks])
    return [key for key in sizes if key in chosen]


@dataclass(frozen=True)
class File:
    """It reads exactly the bytes that are asked for. An open file of a remote store would read far ahead."""

    filesystem: AbstractFileSystem
    path: str

    def blocks(self, start: int, size: int, into: memoryview | None = None) -> Iterator[memoryview | bytes]:
        """They are valid until the next one comes, and are also written to `into`."""
        step = _LOCAL_BLOCK if is_local(self.filesystem) else _REMOTE_BLOCK
        extents = [(low, min(step, size - low)) for low in range(0, size, step)]
        if not is_local(self.filesystem):
            for low, count in extents:
                block = self.filesystem.cat_file(self.path, start=start + low, end=start + low + count)
                if into is not None:
                    into[low : low + len(block)] = block
                yield block
            return
        if into is None and size > step:
            yield from self._mapped_blocks(start, size)
            return
        room = memoryview(bytearray(size)) if into is None else into
        with open(self.path, "rb") as file:
            file.seek(start)
            for low, count in extents:
                target = room[low : low + count]
                yield target[: file.readinto(target)]

    def _mapped_blocks(self, start: int, size: int) -> Iterator[memoryview]:
        """Copying out of the page cache takes longer than the checksum does."""
        with open(self.path, "rb") as file:
            stop = min(start + size, os.fstat(file.fileno()).st_size)
            for low in range(start - start % mmap.ALLOCATIONGRANULARITY, stop, _MAPPED_BLOCK):
                pages = mmap.mmap(file.fileno(), min(_MAPPED_BLOCK, stop - low), access=mmap.ACCESS_COPY, offset=low)
                yield memoryview(pages)[max(start - low, 0) :]

    def read(self, start: int, size: int) -> bytes:
        return b"".join(map(bytes, self.blocks(start, size)))


class Window(io.RawIOBase):
    """A byte range of a file that holds an archive."""

    def __init__(self, file: File, start: int, size: int) -> None:
        self.file, self.start, self.size, self._position = file, start, size, 0
        kept = size if size <= _SMALL_BYTES else _TAIL_BYTES
        self._tail_start, self._tail = size - kept, file.read(start + size - kept, kept)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, self.size)[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        first, count = self._position, max(min(len(buffer), self.size - self._position), 0)
        is_kept = first >= self._tail_start
        data = self._tail[first - self._tail_start :][:count] if is_kept else self.file.read(self.start + first, count)
        memoryview(buffer)[: len(data)] = data
        self._position += len(data)
        return len(data)

    def entries(self) -> dict[str, zipfile.ZipInfo]:
        """By their names within the archive's one folder, such as "data/0". Raises `BadZipFile`."""
        try:
            return {entry.filename.partition("/")[2]: entry for entry in zipfile.ZipFile(self).infolist()}
        except (ValueError, NotImplementedError, OverflowError, struct.error) as error:
            raise zipfile.BadZipFile(error) from error

    def data_offset(self, entry: zipfile.ZipInfo) -> int:
        """In the file."""
        self.seek(entry.header_offset)
        signature, *lengths = _LOCAL_HEADER.unpack(self.read(_LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size))
        if signature != b"PK\x03\x04" or entry.header_offset + entry.compress_size > self.size:
            raise zipfile.BadZipFile(f"the header of {entry.filename} is lost")
        return self.start + entry.header_offset + _LOCAL_HEADER.size + sum(lengths)


class _Range(NamedTuple):
    start: int
    stop: int
    crc: int


@dataclass(frozen=True)
class Record:
    file: File
    offset: int
    size: int
    crc: int
    # For the error: the user's name of the checkpoint, and what this is a part of.
    checkpoint: str
    content: str

    def read(self, start: int, into: memoryview) -> None:
        """Within `checking_together` only these bytes are read. Elsewhere the rest is too, for the checksum."""
        part = self._range(start, start + len(into), into)
        if (ranges := _UNCHECKED.get()) is None:
            self.check_around(part)
        else:
            ranges.setdefault(self, set()).add(part)

    def is_whole(self) -> bool:
        return self._matches([self._range(0, self.size)])

    def check_around(self, part: _Range) -> None:
        if not self._matches([self._range(0, part.start), part, self._range(part.stop, self.size)]):
            raise not_whole(self.checkpoint, self.damage)

    @property
    def damage(self) -> str:
        return f"{self.content} is damaged: its checksum does not match"

    def _range(self, start: int, stop: int, into: memoryview | None = None) -> _Range:
        crc = 0
        for block in self.file.blocks(self.offset + start, stop - start, into) if start < stop else ():
            crc = crc32(block, crc)
        return _Range(start, stop, crc)

    def _matches(self, ranges: list[_Range]) -> bool:
        """Whether they lie end to end, and make up the record. With `set_crc32_options(False)`, torch writes 0."""
        crc = 0
        for part in ranges:
            crc = crc32_combine(crc, part.crc, part.stop - part.start)
        is_covered = (ranges[0].start, ranges[-1].stop) == (0, self.size)
        return is_covered and all(a.stop == b.start for a, b in pairwise(ranges)) and self.crc in (crc, 0)


def read_elements(records: Iterable[tuple[int, Record]], dtype: torch.dtype, start: int, stop: int) -> Tensor:
    """Of a flat tensor. Each record comes with the index of its first element."""
    values = passing_buffer(stop - start, dtype)
    room, size = values.view(torch.uint8).numpy().data, dtype.itemsize
    for first, record in records if start < stop else ():
        low, high = max(first, start), min(first + record.size // size, stop)
        record.read((low - first) * size, room[(low - start) * size : (high - start) * size])
    return values


_UNCHECKED: ContextVar[dict[Record, set[_Range]] | None] = ContextVar("unchecked", default=None)


@contextmanager
def checking_together(peers: Peers) -> Iterator[None]:
    """Check what the ranks read within it at its end, and raise on all. Every rank must enter it.

    The checksums of the ranks' shards combine to that of the record, so no rank has to read more than its own.
    """
    own: dict[Record, set[_Range]] = {}
    token = _UNCHECKED.set(own)
    try:
        yield
    finally:
        _UNCHECKED.reset(token)
    everyone = peers.each(lambda: {(record.content, record.offset): ranges for record, ranges in own.items()})

    def check() -> None:
        for record, ranges in own.items():
            together = sorted({part for its in everyone for part in its.get((record.content, record.offset), ())})
            for part in () if record._matches(together) else ranges:
                record.check_around(part)

    peers.each(check)
