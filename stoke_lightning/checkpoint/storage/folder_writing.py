"""Writing the sharded folder: each rank writes its own parts, with the writer of `torch.distributed.checkpoint`."""

import io
import pickle
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from fsspec import AbstractFileSystem
from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, FileSystem
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from stoke_lightning.checkpoint.deferred import Deferred, flat_part
from stoke_lightning.checkpoint.exchange import Exchange, Offer
from stoke_lightning.checkpoint.foreign.kinds import is_foreign_folder, set_aside
from stoke_lightning.checkpoint.storage import atomic, claims
from stoke_lightning.checkpoint.storage.chunks import boxes, flat_range
from stoke_lightning.checkpoint.storage.file_writing import own_storage
from stoke_lightning.checkpoint.storage.folder_index import (
    INDEX,
    OUTLINE,
    entries,
    new_data_folder_name,
    refuse_other_folder,
)
from stoke_lightning.checkpoint.storage.folder_reading import sealed
from stoke_lightning.checkpoint.tree import Place, map_tensors
from stoke_lightning.modules.pages import LARGE_BYTES
from stoke_lightning.modules.staging import page_out, spill
from stoke_lightning.sharding.layout import Span


class _Entry(NamedTuple):
    name: str
    shape: torch.Size
    dtype: torch.dtype
    # Its index in `Exchange.offers`, or None if rank 0 has the values.
    offer: int | None


class FolderSave:
    """One save, made on every rank. Rank 0's checkpoint says what goes in. `write` may run in another thread."""

    def __init__(self, checkpoint: Any, filesystem: AbstractFileSystem, path: str, exchange: Exchange) -> None:
        self._filesystem, self._path, self._peers = filesystem, path, exchange.peers
        self._data: dict[dcp.MetadataIndex, Any] = {}
        self._items: list[WriteItem] = []
        self._held: dict[str, Tensor] = {}
        self._entries = self._peers.first(lambda: self._take_outline(checkpoint, exchange))
        self._chunks: dict[str, list[dcp.ChunkStorageMetadata]] = {}
        for entry in self._entries:
            self._plan(entry, None if entry.offer is None else exchange.offers[entry.offer])
        self._held = {}

    def _take_outline(self, checkpoint: Any, exchange: Exchange) -> list[_Entry]:
        found: dict[int, _Entry] = {}  # by identity, so a tied weight is stored once
        places: list[tuple[Place, str]] = []
        names = {OUTLINE}

        def take(place: Place, tensor: Tensor) -> Tensor | None:
            plain = type(tensor) in (Tensor, Deferred) and tensor.layout == torch.strided and not tensor.is_quantized
            wanted = (
                isinstance(tensor, Deferred) or place[0] == "state_dict" or (plain and tensor.nbytes >= LARGE_BYTES)
            )
            if not (plain and wanted and tensor.numel() and not tensor.is_meta):
                return tensor
            if id(tensor) not in found:
                name = ".".join(map(str, place))
                while name in names:
                    name += "_"
                names.add(name)
                found[id(tensor)] = _Entry(name, tensor.shape, tensor.dtype, exchange.number_of(tensor))
                self._held[name] = tensor
            places.append((place, found[id(tensor)].name))
            return None

        outline = io.BytesIO()
        torch.save({"checkpoint": map_tensors(checkpoint, take), "tensors": places}, outline)
        self._items.append(WriteItem(dcp.MetadataIndex(OUTLINE), WriteItemType.BYTE_IO))
        self._data[self._items[-1].index] = outline
        return list(found.values())

    def _plan(self, entry: _Entry, offer: Offer | None) -> None:
        chunks = self._chunks[entry.name] = []
        for span in [Span(0, 0, entry.shape.numel())] if offer is None else offer.spans_to_write():
            for offsets, sizes in boxes(entry.shape, span.start, span.stop):
                chunks.append(dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)))
                if span.rank == self._peers.rank:
                    extent = flat_range(entry.shape, offsets, sizes)
                    values = flat_part(self._held[entry.name], *extent) if offer is None else offer.to_write(*extent)
                    index = dcp.MetadataIndex(entry.name, offsets)
                    details = TensorWriteData(chunks[-1], dcp.TensorProperties(entry.dtype), entry.shape)
                    self._items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=details))
                    self._data[index] = values.detach().view(sizes)

    def detach(self) -> None:
        """Snapshot this rank's shards, so that training can go on. Host shards go to temporary files, not memory."""
        self._peers.each(self._copy_parts)

    def _copy_parts(self) -> None:
        for index, value in self._data.items():
            if isinstance(value, Tensor):
                self._data[index] = spill(value) if value.is_cpu else value.cpu()

    def write(self) -> None:
        with ExitStack() as stack:
            home, data = self._peers.first(lambda: stack.enter_context(self._new_data_folder()))
            try:
                results = self._peers.each(lambda: self._write_parts(f"{home}/{data}"))
                self._peers.first(lambda: self._commit(home, data, [result for part in results for result in part]))
            finally:  # before a rank goes on, or ends the job
                self._peers.first(stack.close)

    @contextmanager
    def _new_data_folder(self) -> Iterator[tuple[str, str]]:
        """Locally a new checkpoint is written under a temporary name. A remote one lacks its index until done."""
        filesystem, path, data = self._filesystem, self._path, new_data_folder_name()
        claims.remove_leftovers(filesystem, path.rpartition("/")[0])
        is_foreign = is_foreign_folder(filesystem, path)
        if not (atomic.is_local(filesystem) if is_foreign else filesystem.exists(f"{path}/{INDEX}")):
            refuse_other_folder(filesystem, path)
        with ExitStack() as stack:
            home = path
            if atomic.is_local(filesystem) and (is_foreign or Path(path).is_symlink() or not Path(path).is_dir()):
                home = str(stack.enter_context(atomic.temporary_beside(Path(path))))
            elif filesystem.isfile(path):
                raise FileExistsError("a remote file cannot be replaced with a folder; choose another name")
            else:
                stack.enter_context(claims.claiming(filesystem, path, data))
            filesystem.makedirs(f"{home}/{data}", exist_ok=True)
            yield home, data

    def _write_parts(self, folder: str) -> list[Any]:
        if atomic.is_local(self._filesystem) and not Path(folder).is_dir():
            raise FileNotFoundError("this rank does not see rank 0's folder; the folder format needs shared storage")
        if not self._items:
            return []
        writer = FileSystemWriter(folder, sync_files=False, per_thread_copy_ahead=0)
        writer.fs = _DurableFiles(self._filesystem)
        plan = writer.prepare_global_plan([SavePlan(self._items)] * self._peers.size)[self._peers.rank]
        try:
            return writer.write_data(plan, _Parts(self._data)).wait()
        finally:
            self._data.clear()

    def _commit(self, home: str, data: str, results: list[Any]) -> None:
        items: dict[str, Any] = {OUTLINE: dcp.BytesStorageMetadata()}
        for name, shape, dtype, _ in self._entries:
            items[name] = dcp.TensorStorageMetadata(dcp.TensorProperties(dtype), shape, self._chunks[name])
        places = {
            result.index: replace(result.storage_data, relative_path=f"{data}/{result.storage_data.relative_path}")
            for result in results
        }
        if atomic.is_local(self._filesystem):
            atomic.sync_folder(f"{home}/{data}")
        elif lost := {r.storage_data.relative_path for r in results} - {*entries(self._filesystem, f"{home}/{data}")}:
            raise FileNotFoundError(f"rank 0 does not find {min(lost)} in the store; all ranks need the same one")
        with atomic.replacing(self._filesystem, f"{home}/{INDEX}") as stream:
            stream.write(sealed(pickle.dumps(dcp.Metadata(items, storage_data=places, version=CURRENT_DCP_VERSION))))
        if home != self._path:
            if is_foreign_folder(self._filesystem, self._path):
                set_aside(self._path)
            atomic.put_in_place(Path(home), Path(self._path))


class _Parts(DefaultSavePlanner):
    """Feeds torch's writer, which keeps each tensor until its file is done, and copies any slice of a storage."""

    def __init__(self, data: dict[dcp.MetadataIndex, Any]) -> None:
        self._data = data
        self._last: Tensor | None = None

    def resolve_data(self, write_item: WriteItem) -> Any:
        value = self._data[write_item.index]
        if write_item.tensor_data is None:
            return value
        if self._last is not None:
            page_out(self._last)
        self._last = value
        return own_storage(value.to("cpu", write_item.tensor_data.properties.dtype))


class _DurableFiles(FileSystem):
    def __init__(self, filesystem: AbstractFileSystem) -> None:
        self._filesystem = filesystem

    def create_stream(self, path: Any, mode: str) -> Any:
        return atomic.durable(self._filesystem, Path(path).as_posix())
