"""Reading the single file. A local one is checked and mapped; of a remote one, a rank fetches only what it needs."""

import os
import pickle
import tempfile
import zipfile
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial, reduce
from operator import getitem
from typing import IO, Any

import torch
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem
from zlib_ng.zlib_ng import crc32

from stoke_lightning.checkpoint.deferred import Deferred
from stoke_lightning.checkpoint.section import NotACheckpoint
from stoke_lightning.checkpoint.storage.atomic import is_local
from stoke_lightning.checkpoint.storage.places import Places
from stoke_lightning.checkpoint.storage.records import File, Record, Window, read_elements, share_by_size
from stoke_lightning.checkpoint.tree import put_at
from stoke_lightning.modules.pages import LARGE_BYTES
from stoke_lightning.utils.omega_pickles import load_with_configs

_ZIP_START, _PICKLE_START = b"PK\x03\x04", b"\x80"
_PICKLE = "data.pkl"
# No record's header is longer.
_HEADER_BYTES = 2**10


class Archive:
    """A checkpoint file. torch before 1.6 wrote no archive, and such a file has no records and no checksums."""

    def __init__(self, filesystem: AbstractFileSystem, path: str, shown_as: str, is_checked: bool = False) -> None:
        self._file, self._shown_as, self._is_checked = File(filesystem, path), shown_as, is_checked
        self._size = filesystem.size(path)
        if not self._size:
            raise NotACheckpoint("it is empty")
        start = self._file.read(0, min(len(_ZIP_START), self._size))
        if not start.startswith((_ZIP_START, _PICKLE_START)):
            raise NotACheckpoint("`torch.save` did not write it, or its start is damaged")
        self._window = Window(self._file, 0, self._size)
        try:
            self._entries = self._window.entries() if start == _ZIP_START else {}
        except zipfile.BadZipFile as error:
            raise NotACheckpoint(f"it is truncated after {self._size} bytes, or its end is damaged") from error

    @property
    def fingerprint(self) -> int:
        return crc32(repr([self._size, *(entry.CRC for entry in self._entries.values())]).encode())

    @property
    def outline(self) -> Any:
        """The content's plain values, or None if its pickle is damaged."""
        return self._places.outline

    def check(self, rank: int = 0, ranks: int = 1) -> None:
        """This rank's share of the records."""
        sizes = {name: entry.file_size for name, entry in self._entries.items()}
        self._check(self._window, share_by_size(sizes, rank, ranks))

    def load(self, weights_only: bool, pickle_module: Any = None) -> tuple[Any, bool]:
        """The content, and whether the values of its tensors are still in the file."""
        if is_local(self._file.filesystem):
            if not self._is_checked:
                self.check()
            return self._load(self._file.path, weights_only, pickle_module)
        large = {
            name: places
            for name, places in self._places.deferrable().items()
            if (entry := self._entries.get(name)) and entry.file_size >= LARGE_BYTES and not entry.compress_type
        }
        with tempfile.TemporaryDirectory() as folder:
            with open(path := os.path.join(folder, "outline"), "wb") as copy:
                self._copy_without(large, copy)
            local = Window(File(LocalFileSystem(), path), 0, self._size)
            self._check(local, self._entries.keys() - large.keys())
            content, _ = self._load(path, weights_only, pickle_module)
            for name, places in large.items():
                record = replace(self._record(local, name), file=self._file, content=self._places.name(name))
                by_shape: dict[torch.Size, Deferred] = {}  # so that tied weights stay one tensor
                for place in places:
                    like = reduce(getitem, place, content)
                    deferred = Deferred(partial(read_elements, [(0, record)], like.dtype), like.shape, like.dtype)
                    put_at(content, place, by_shape.setdefault(like.shape, deferred))
        return content, True

    def _copy_without(self, names: Iterable[str], copy: IO[bytes]) -> None:
        """The data of those records becomes holes, which take no room and which torch maps without reading."""
        left_out = sorted((self._entries[name].header_offset, self._entries[name].file_size) for name in names)
        start = 0
        for stop, resume in [*((at + _HEADER_BYTES, at + size) for at, size in left_out), (self._size, 0)]:
            copy.seek(start)
            copy.writelines(self._file.blocks(start, stop - start))
            start = resume

    def _load(self, path: str, weights_only: bool, pickle_module: Any) -> tuple[Any, bool]:
        mapped = bool(self._entries) and os.name == "posix"  # Windows cannot replace a mapped file
        try:
            load = partial(torch.load, path, "cpu", pickle_module, weights_only=weights_only, mmap=mapped)
            return load_with_configs(load, lambda: open(path, "rb")), mapped
        except (RuntimeError, EOFError, UnicodeError, IndexError, KeyError, pickle.UnpicklingError) as error:
            if "GLOBAL" in str(error) or "add_safe_globals" in str(error) or "mmap" in str(error):
                raise
            raise NotACheckpoint(f"it is damaged, or `torch.save` did not write it ({error})") from error

    def _record(self, window: Window, name: str) -> Record:
        entry = self._entries[name]
        try:
            return Record(window.file, window.data_offset(entry), entry.file_size, entry.CRC, self._shown_as, name)
        except zipfile.BadZipFile as error:
            raise NotACheckpoint(f"{self._name(name)} is damaged: {error}") from error

    def _check(self, window: Window, names: Iterable[str]) -> None:
        for name in names:
            if self._entries[name].compress_type:
                raise NotACheckpoint(f"its record {name} is compressed or damaged, so `torch.save` did not write it")
            if not (record := self._record(window, name)).is_whole():
                raise NotACheckpoint(replace(record, content=self._name(name)).damage)

    def _name(self, record: str) -> str:
        return self._places.name(record) if record.startswith("data/") else f"its record {record}"

    @cached_property
    def _places(self) -> Places:
        record = self._record(self._window, _PICKLE) if _PICKLE in self._entries else None
        return Places(self._file.read(record.offset, record.size) if record and record.is_whole() else b"")
