"""Opening a checkpoint in any format, with errors that name it."""

import os
import pickle
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple, Protocol
from weakref import ref

import torch
from fsspec import AbstractFileSystem
from torch import Tensor

from stoke_lightning.checkpoint.deferred import Deferred
from stoke_lightning.checkpoint.foreign.kinds import is_sharded_folder, zero_files_in
from stoke_lightning.checkpoint.foreign.zero_folder import ZeroFolder
from stoke_lightning.checkpoint.peers import Peers
from stoke_lightning.checkpoint.section import KEY, NotACheckpoint, section_to_read
from stoke_lightning.checkpoint.storage.atomic import is_local, locate
from stoke_lightning.checkpoint.storage.cache import CachedStore
from stoke_lightning.checkpoint.storage.file_reading import Archive
from stoke_lightning.checkpoint.storage.records import not_whole
from stoke_lightning.checkpoint.tree import Place, is_bulk, map_tensors, tensors_in
from stoke_lightning.distributed.machines import file_identity
from stoke_lightning.modules.pages import LARGE_BYTES

_Path = str | os.PathLike[str]


class Opened(NamedTuple):
    content: dict[str, Any]
    # Its tensors whose values are still in the file or folder.
    lazy: list[ref[Tensor]]
    # The same for any copy of this checkpoint, and for no other.
    fingerprint: int


class _Storage(Protocol):
    @property
    def fingerprint(self) -> int: ...

    def check(self, rank: int, ranks: int) -> None: ...

    def load(self, weights_only: bool) -> tuple[Any, bool]: ...


def _folder(filesystem: AbstractFileSystem, name: str, shown_as: str) -> _Storage:
    if files := zero_files_in(filesystem, name):
        return ZeroFolder(filesystem, files, shown_as)
    # Slow to import.
    from stoke_lightning.checkpoint.foreign.sharded_folder import ShardedFolder
    from stoke_lightning.checkpoint.storage.folder_reading import Folder

    return (ShardedFolder if is_sharded_folder(filesystem, name) else Folder)(filesystem, name, shown_as)


class _Checked(NamedTuple):
    filesystem: AbstractFileSystem
    # Of a local file, else None.
    identity: Hashable


_CHECKED: ContextVar[dict[str, _Checked] | None] = ContextVar("checked", default=None)


@contextmanager
def reusing_checks() -> Iterator[None]:
    """After `check_checkpoint`, opening neither checks a local file again nor fetches a remote checkpoint again."""
    token = _CHECKED.set(_CHECKED.get() or {})
    try:
        yield
    finally:
        _CHECKED.reset(token)


def is_unchecked_file(path: _Path) -> bool:
    """Whether opening it would read all of it."""
    return os.path.isfile(path) and _checked(path) is None


def _checked(path: _Path) -> _Checked | None:
    return (_CHECKED.get() or {}).get(str(path))


def _identity(filesystem: AbstractFileSystem, name: str) -> Hashable:
    return file_identity(name) if is_local(filesystem) and filesystem.isfile(name) else None


@contextmanager
def _storage(path: _Path, checked: _Checked | None) -> Iterator[_Storage]:
    filesystem, name = locate(path)
    filesystem, identity = checked or (filesystem, None)
    if not filesystem.exists(name):
        raise FileNotFoundError(f"Checkpoint file not found: {path}")
    try:
        if filesystem.isdir(name):
            yield _folder(filesystem, name, str(path))
        else:
            is_checked = identity is not None and identity == _identity(filesystem, name)
            yield Archive(filesystem, name, str(path), is_checked)
    except NotACheckpoint as error:
        raise not_whole(path, error) from error.__cause__


def check_checkpoint(path: _Path, peers: Peers | None = None) -> None:
    """The ranks share the reading, and all raise `NotACheckpoint` if it is damaged. Every rank must call it.

    Machines may have their own copies of a local file, so each copy is read by the ranks that see it.
    """
    peers, reused, (filesystem, name) = peers or Peers(), _CHECKED.get(), locate(path)
    identities = peers.each(lambda: _identity(filesystem, name))
    readers = [rank for rank, its in enumerate(identities) if its == identities[peers.rank]]
    cache = None if reused is None or is_local(filesystem) else CachedStore(filesystem)
    checked = _Checked(cache or filesystem, identities[peers.rank])

    def check() -> None:
        with _storage(path, checked) as storage:
            storage.check(readers.index(peers.rank), len(readers))

    with nullcontext() if cache is None else cache.filling(peers):
        peers.each(check)
    if reused is not None:
        reused[str(path)] = checked


def open_checkpoint(
    path: _Path, weights_only: bool = True, convert: Callable[[Any], Any] = lambda content: content
) -> Opened:
    """What it reads is checked, now or when a deferred tensor is."""
    try:
        with _storage(path, _checked(path)) as storage:
            content, is_lazy = storage.load(weights_only)
            content = convert(content)
            if not (isinstance(content, dict) and ("state_dict" in content or KEY in content)):
                raise NotACheckpoint("it has no 'state_dict' entry, so no Trainer wrote it")
    except pickle.UnpicklingError as error:
        if "torchao.optim." in str(error) and "torchao.optim" not in sys.modules and find_spec("torchao"):
            import_module("torchao.optim")  # which declares the classes of its optimizers' state safe
            return open_checkpoint(path, weights_only, convert)
        raise pickle.UnpicklingError(
            f"{path} holds more than plain data. If you trust it, pass weights_only=False. {error}"
        ) from None
    section_to_read(content, source=str(path))
    content, lazy = _keep_bulk_only(content) if is_lazy else (content, [])
    return Opened(content, lazy, storage.fingerprint)


def _keep_bulk_only(checkpoint: dict[str, Any]) -> tuple[dict[str, Any], list[ref[Tensor]]]:
    lazy: dict[int, Tensor] = {}

    def sort(place: Place, tensor: Tensor) -> Tensor:
        if is_bulk(place) and tensor.layout == torch.strided and tensor.nbytes >= LARGE_BYTES:
            return lazy.setdefault(id(tensor), tensor)
        return tensor.whole() if isinstance(tensor, Deferred) else tensor

    checkpoint = map_tensors(checkpoint, sort)
    for tensor in tensors_in(checkpoint):
        if id(tensor) not in lazy:
            tensor.data = tensor.data.clone()
    return checkpoint, [ref(tensor) for tensor in lazy.values()]
