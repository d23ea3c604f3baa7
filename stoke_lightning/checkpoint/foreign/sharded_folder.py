"""The folder of Lightning's `fsdp` and `ModelParallelStrategy`: a `torch.distributed.checkpoint`, and one more file."""

import io
import re
import zipfile
from functools import partial
from math import prod
from typing import Any

import torch
from fsspec import AbstractFileSystem
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata
from zlib_ng.zlib_ng import crc32

from stoke_lightning.checkpoint.deferred import Deferred
from stoke_lightning.checkpoint.foreign.files import Member
from stoke_lightning.checkpoint.foreign.kinds import TRAINER_STATE
from stoke_lightning.checkpoint.foreign.neutral import as_neutral
from stoke_lightning.checkpoint.section import NotACheckpoint
from stoke_lightning.checkpoint.storage.folder_index import INDEX
from stoke_lightning.checkpoint.storage.folder_reading import check_sizes, read_any_index
from stoke_lightning.checkpoint.storage.records import not_whole, share_by_size
from stoke_lightning.modules.staging import passing_buffer

# By the key under which it saves the weights.
_WRITERS = {"model": "fsdp", "state_dict": "ModelParallelStrategy"}
_OPTIMIZER = re.compile(r"optimizer_\d+")


class _Branch(dict[Any, Any]):
    """A dict or a list that was saved item by item."""


class ShardedFolder:
    def __init__(self, filesystem: AbstractFileSystem, path: str, shown_as: str) -> None:
        self._filesystem, self._path, self._shown_as = filesystem, path, shown_as
        self._index = read_any_index(filesystem, path)
        stored = self._index.storage_data.values()
        if any("/" in info.relative_path for info in stored) or not isinstance(self._index.planner_data, dict):
            raise NotACheckpoint(f"its {INDEX} is not that of a Lightning strategy")
        if any(getattr(info, "transform_descriptors", None) for info in stored):
            raise ValueError(f"{shown_as} cannot be read: it was saved through an extension, such as compression.")
        sizes = check_sizes(filesystem, path, self._index)
        self._trainer_state = Member(filesystem, path, TRAINER_STATE, shown_as)
        save = getattr(self._index.storage_meta, "save_id", None)
        self.fingerprint = crc32(repr([sorted(sizes.items()), save, self._trainer_state.fingerprint]).encode())

    def check(self, rank: int = 0, ranks: int = 1) -> None:
        """This rank's share of the items."""
        self._trainer_state.check(rank, ranks)
        for item in share_by_size({item: info.length for item, info in self._index.storage_data.items()}, rank, ranks):
            self._archive(item)

    def load(self, weights_only: bool) -> tuple[Any, bool]:
        """The content, whose stored tensors are deferred."""
        saved: Any = _Branch()
        for name, stored in self._index.state_dict_metadata.items():
            *above, key = self._index.planner_data.get(name, (name,))
            parent = saved
            for step in above:
                parent = parent.setdefault(step, _Branch())
            if isinstance(stored, TensorStorageMetadata):
                parent[key] = self._deferred(name, stored)
            else:
                parent[key] = torch.load(self._archive(MetadataIndex(name)), "cpu", weights_only=weights_only)
        saved = _with_lists(saved)
        found = [key for key in _WRITERS if key in saved]
        if len(found) != 1:
            raise NotACheckpoint(f"it holds {[*saved]}, so no Trainer wrote it")
        count = sum(bool(_OPTIMIZER.fullmatch(key)) for key in saved)
        optimizers = [saved[f"optimizer_{number}"] for number in range(count)]
        origin = f"a sharded folder of Lightning's {_WRITERS[found[0]]}"
        return as_neutral(self._trainer_state.load(weights_only), saved[found[0]], optimizers, origin), True

    def _deferred(self, name: str, stored: TensorStorageMetadata) -> Deferred:
        chunks = {tuple(chunk.offsets): tuple(chunk.sizes) for chunk in stored.chunks if prod(chunk.sizes)}
        if stored.size.numel() and not _is_grid(chunks, stored.size):
            raise NotACheckpoint(f"the shards of {name} leave a gap or overlap")
        dtype = stored.properties.dtype
        return Deferred(partial(self._read, name, chunks, stored.size, dtype), stored.size, dtype)

    def _read(
        self, name: str, chunks: dict[Any, Any], shape: torch.Size, dtype: torch.dtype, start: int, stop: int
    ) -> Tensor:
        """Tensor parallelism splits along any axis, so the rows that hold those elements are put together."""
        if start >= stop:
            return torch.empty(0, dtype=dtype, device="cpu")
        if not shape:
            return self._chunk(name, (), ()).reshape(1)
        row = prod(shape[1:])
        first, end = start // row, -(-stop // row)
        rows = passing_buffer((end - first) * row, dtype).view(end - first, *shape[1:])
        for offsets, sizes in chunks.items():
            low, high = max(first, offsets[0]), min(end, offsets[0] + sizes[0])
            if low < high:
                others = (slice(offset, offset + size) for offset, size in zip(offsets[1:], sizes[1:], strict=True))
                place = (slice(low - first, high - first), *others)
                rows[place] = self._chunk(name, offsets, sizes)[low - offsets[0] : high - offsets[0]]
        return rows.view(-1)[start - first * row : stop - first * row]

    def _chunk(self, name: str, offsets: tuple[int, ...], sizes: tuple[int, ...]) -> Tensor:
        try:
            chunk = torch.load(self._archive(MetadataIndex(name, offsets)), "cpu", weights_only=True)
            if not isinstance(chunk, Tensor) or chunk.shape != sizes:
                raise NotACheckpoint(f"a shard of {name} is not what its {INDEX} says")
        except NotACheckpoint as error:
            raise not_whole(self._shown_as, error) from error
        return chunk.detach()

    def _archive(self, item: MetadataIndex) -> io.BytesIO:
        """What `torch.save` wrote for that item, checked."""
        if (info := self._index.storage_data.get(item)) is None:
            raise NotACheckpoint(f"its {INDEX} is damaged: it lacks {item.fqn}")
        file = f"{self._path}/{info.relative_path}"
        stream = io.BytesIO(self._filesystem.cat_file(file, start=info.offset, end=info.offset + info.length))
        try:
            with zipfile.ZipFile(stream) as archive:
                has_checksums = any(entry.CRC for entry in archive.infolist())
                if has_checksums and archive.testzip() is not None:
                    raise zipfile.BadZipFile("its checksum does not match")
        except Exception as error:  # zipfile has many, by the field that is damaged
            raise NotACheckpoint(f"{item.fqn} in {info.relative_path} is damaged: {error}") from error
        stream.seek(0)
        return stream


def _with_lists(value: Any) -> Any:
    """In the path of an item, a number is a position in a list. Keys of dicts were saved as strings."""
    if not isinstance(value, _Branch):
        return value
    if value and value.keys() == set(range(len(value))):
        return [_with_lists(value[index]) for index in range(len(value))]
    return {key: _with_lists(item) for key, item in value.items()}


def _is_grid(chunks: dict[Any, Any], shape: torch.Size) -> bool:
    cells = 1
    for axis, length in enumerate(shape):
        extents = sorted({(offsets[axis], offsets[axis] + sizes[axis]) for offsets, sizes in chunks.items()})
        if [0, *(stop for _, stop in extents)] != [*(start for start, _ in extents), length]:
            return False
        cells *= len(extents)
    return cells == len(chunks)
