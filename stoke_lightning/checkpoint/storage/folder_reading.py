"""Reading the sharded folder. A rank reads only the chunks that it needs, whichever world size wrote them."""

import io
import pickle
import zipfile
from dataclasses import dataclass
from typing import Any

import torch
from fsspec import AbstractFileSystem
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex

from stoke_lightning.checkpoint.deferred import Deferred
from stoke_lightning.checkpoint.storage.chunks import flat_range
from stoke_lightning.checkpoint.storage.file import NotACheckpoint
from stoke_lightning.checkpoint.storage.folder_index import DATA_FOLDER, INDEX, OUTLINE
from stoke_lightning.checkpoint.tree import put_at
from stoke_lightning.modules.staging import passing_buffer

_INDEX_GLOBALS = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata"),
    },
}


class _IndexUnpickler(pickle.Unpickler):
    """The index is a pickle, and torch's own reader would run whatever it names."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _INDEX_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


def read_index(filesystem: AbstractFileSystem, path: str) -> Metadata:
    if not filesystem.exists(f"{path}/{INDEX}"):
        raise NotACheckpoint(f"it is a folder without a {INDEX} file")
    content = filesystem.cat_file(f"{path}/{INDEX}")
    try:
        index = _IndexUnpickler(io.BytesIO(content)).load()
        folders = {info.relative_path.rpartition("/")[0] for info in index.storage_data.values()}
    except Exception as error:
        raise NotACheckpoint(f"its {INDEX} is damaged, or stoke-lightning did not write it ({error})") from error
    if OUTLINE not in index.state_dict_metadata or not all(map(DATA_FOLDER.fullmatch, folders)):
        raise NotACheckpoint("stoke-lightning did not write that folder")
    return index


def read_folder(filesystem: AbstractFileSystem, path: str, weights_only: bool) -> Any:
    """The checkpoint, with its stored tensors deferred."""
    folder = _Folder(filesystem, path, read_index(filesystem, path))
    folder.check_sizes()
    outline = folder.load(MetadataIndex(OUTLINE), weights_only)
    tensors: dict[str, Tensor] = {}
    for place, name in outline["tensors"]:
        if name not in tensors:
            stored: Any = folder.index.state_dict_metadata[name]
            tensors[name] = Deferred(_Stored(folder, name), stored.size, stored.properties.dtype)
        put_at(outline["checkpoint"], place, tensors[name])
    return outline["checkpoint"]


class _Window(io.RawIOBase):
    """A byte range of a file, which torch reads straight into its tensor. A copy would leave holes in the heap."""

    def __init__(self, file: Any, start: int, length: int) -> None:
        self._file, self._start, self._length, self._position = file, start, length, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, self._length)[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        count = self._file.readinto(memoryview(buffer)[: max(self._length - self._position, 0)])
        self._position += count
        return count


@dataclass
class _Folder:
    filesystem: AbstractFileSystem
    path: str
    index: Metadata

    def check_sizes(self) -> None:
        sizes: dict[str, int] = {}
        for info in self.index.storage_data.values():
            sizes[info.relative_path] = max(sizes.get(info.relative_path, 0), info.offset + info.length)
        for name, size in sizes.items():
            try:
                found = self.filesystem.size(f"{self.path}/{name}")
            except FileNotFoundError:
                raise NotACheckpoint(f"its file {name} is missing") from None
            if found < size:
                raise NotACheckpoint(f"its file {name} is truncated after {found} of {size} bytes")

    def load(self, item: MetadataIndex, weights_only: bool = True) -> Any:
        info = self.index.storage_data[item]
        name = f"{self.path}/{info.relative_path}"
        with self.filesystem.open(name, "rb") as file:
            content: Any = _Window(file, info.offset, info.length)
            if not zipfile.is_zipfile(content):
                raise NotACheckpoint(f"{item.fqn} is damaged in {name}")
            content.seek(0)
            return torch.load(content, "cpu", weights_only=weights_only)


@dataclass
class _Stored:
    folder: _Folder
    name: str

    def __call__(self, start: int, stop: int) -> Tensor:
        stored: Any = self.folder.index.state_dict_metadata[self.name]
        values = passing_buffer(stop - start, stored.properties.dtype)
        for chunk in stored.chunks:
            first, end = flat_range(stored.size, chunk.offsets, chunk.sizes)
            if (low := max(first, start)) < (high := min(end, stop)):
                flat = self.folder.load(MetadataIndex(self.name, chunk.offsets)).view(-1)
                if (first, end) == (start, stop):
                    return flat
                values[low - start : high - start] = flat[low - first : high - first]
        return values
