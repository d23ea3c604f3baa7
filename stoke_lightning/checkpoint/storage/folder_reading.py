"""Reading the sharded folder. A rank reads only the chunks that it needs, whichever world size wrote them."""

import io
import pickle
import struct
import zipfile
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import torch
from fsspec import AbstractFileSystem
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from zlib_ng.zlib_ng import crc32

from stoke_lightning.checkpoint.deferred import Deferred
from stoke_lightning.checkpoint.section import NotACheckpoint
from stoke_lightning.checkpoint.storage.chunks import flat_range
from stoke_lightning.checkpoint.storage.folder_index import DATA_FOLDER, INDEX, OUTLINE
from stoke_lightning.checkpoint.storage.records import File, Record, Window, not_whole, read_elements, share_by_size
from stoke_lightning.checkpoint.tree import put_at
from stoke_lightning.utils.omega_pickles import load_with_configs

# The record of an item that holds a chunk of a tensor.
_VALUES = "data/0"
_SEAL, _SEAL_NAME = struct.Struct("<5sI"), b"crc32"
_INDEX_GLOBALS = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "TensorProperties", "_MEM_FORMAT_ENCODING", "StorageMeta"),
        *("TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata"),
    },
}


class _IndexUnpickler(pickle.Unpickler):
    """The index is a pickle, and torch's own reader would run whatever it names."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name.endswith("Path"):  # where torch was told to save it
            return PurePosixPath
        if name not in _INDEX_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


def sealed(index: bytes) -> bytes:
    """With a checksum after the pickle's end, where torch's reader does not look."""
    return index + _SEAL.pack(_SEAL_NAME, crc32(index))


def read_any_index(filesystem: AbstractFileSystem, path: str) -> Metadata:
    """Of any `torch.distributed.checkpoint`."""
    if not filesystem.exists(f"{path}/{INDEX}"):
        raise NotACheckpoint(f"it is a folder without a {INDEX} file")
    content = filesystem.cat_file(f"{path}/{INDEX}")
    try:
        index = _IndexUnpickler(stream := io.BytesIO(content)).load()
        if not all(isinstance(info.relative_path, str) for info in index.storage_data.values()):
            raise ValueError("an item has no file")
    except Exception as error:
        raise NotACheckpoint(f"its {INDEX} is damaged, or is no index of a checkpoint ({error})") from error
    pickled = content[: stream.tell()]
    if content not in (pickled, sealed(pickled)):  # a released folder of format 2 may have none
        raise NotACheckpoint(f"its {INDEX} is damaged: its checksum does not match")
    return index


def read_index(filesystem: AbstractFileSystem, path: str) -> Metadata:
    index = read_any_index(filesystem, path)
    folders = {info.relative_path.rpartition("/")[0] for info in index.storage_data.values()}
    if OUTLINE not in index.state_dict_metadata or not all(map(DATA_FOLDER.fullmatch, folders)):
        raise NotACheckpoint("stoke-lightning did not write that folder")
    return index


def check_sizes(filesystem: AbstractFileSystem, path: str, index: Metadata) -> dict[str, int]:
    """Returns the size that the index needs of each file."""
    sizes: dict[str, int] = {}
    for info in index.storage_data.values():
        sizes[info.relative_path] = max(sizes.get(info.relative_path, 0), info.offset + info.length)
    for name, size in sizes.items():
        try:
            found = filesystem.size(f"{path}/{name}")
        except FileNotFoundError:
            raise NotACheckpoint(f"its file {name} is missing") from None
        if found < size:
            raise NotACheckpoint(f"its file {name} is truncated after {found} of {size} bytes")
    return sizes


class Folder:
    def __init__(self, filesystem: AbstractFileSystem, path: str, shown_as: str) -> None:
        self._filesystem, self._path, self._shown_as = filesystem, path, shown_as
        self._index = read_index(filesystem, path)
        sizes = check_sizes(filesystem, path, self._index)
        # The names hold the random one of the save's data folder.
        self.fingerprint = crc32(repr(sorted(sizes.items())).encode())

    def check(self, rank: int = 0, ranks: int = 1) -> None:
        """This rank's share of the items."""
        for item in share_by_size({item: info.length for item, info in self._index.storage_data.items()}, rank, ranks):
            self._check_item(item)

    def load(self, weights_only: bool) -> tuple[Any, bool]:
        """The content, whose stored tensors are deferred."""
        self._check_item(item := MetadataIndex(OUTLINE))
        reopen: Any = partial(self._window, item)
        outline = load_with_configs(lambda: torch.load(reopen(), "cpu", weights_only=weights_only), reopen)
        tensors: dict[str, Tensor] = {}
        for place, name in outline["tensors"]:
            if name not in tensors:
                tensors[name] = self._deferred(name)
            put_at(outline["checkpoint"], place, tensors[name])
        return outline["checkpoint"], True

    def _deferred(self, name: str) -> Deferred:
        stored: Any = self._index.state_dict_metadata.get(name)
        items = {
            flat_range(stored.size, chunk.offsets, chunk.sizes): MetadataIndex(name, chunk.offsets)
            for chunk in getattr(stored, "chunks", ())
        }
        edges = [edge for extent in sorted(items) for edge in extent]
        is_tiled = edges and [0, *edges[1::2]] == [*edges[::2], stored.size.numel()]
        if not (is_tiled and all(item in self._index.storage_data for item in items.values())):
            raise NotACheckpoint(f"its {INDEX} is damaged: it does not cover {name}")
        return Deferred(partial(self._read, items, stored.properties.dtype), stored.size, stored.properties.dtype)

    def _read(self, items: dict[tuple[int, int], MetadataIndex], dtype: torch.dtype, start: int, stop: int) -> Tensor:
        needed = []
        for (first, end), item in items.items():
            if max(first, start) < min(end, stop):
                try:
                    (record,) = self._records(item, _VALUES)
                    if record.size != (end - first) * dtype.itemsize:
                        raise NotACheckpoint(record.damage)
                except NotACheckpoint as error:
                    raise not_whole(self._shown_as, error) from error
                needed.append((first, record))
        return read_elements(needed, dtype, start, stop)

    def _window(self, item: MetadataIndex) -> Window:
        info = self._index.storage_data[item]
        return Window(File(self._filesystem, f"{self._path}/{info.relative_path}"), info.offset, info.length)

    def _records(self, item: MetadataIndex, *names: str) -> list[Record]:
        """By default all of the item's."""
        if item not in self._index.storage_data:
            raise NotACheckpoint(f"its {INDEX} is damaged: it lacks {item.fqn}")
        window, content = self._window(item), f"{item.fqn} in {self._index.storage_data[item].relative_path}"
        try:
            entries = window.entries()
            chosen = [entries[name] for name in names or entries]
            return [
                Record(window.file, window.data_offset(e), e.file_size, e.CRC, self._shown_as, content) for e in chosen
            ]
        except (zipfile.BadZipFile, KeyError) as error:
            raise NotACheckpoint(f"{content} is damaged") from error

    def _check_item(self, item: MetadataIndex) -> None:
        for record in self._records(item, *([] if item.fqn == OUTLINE else [_VALUES])):
            if not record.is_whole():
                raise NotACheckpoint(record.damage)
