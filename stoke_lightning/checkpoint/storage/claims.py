"""Removing what killed jobs have left in checkpoint folders, and nothing that a live job is writing.

While a job changes a folder, a small file beside it, the claim, names that folder. The job holds a lock on a local
claim. A remote store has no locks, so there a claim counts as abandoned after a day.
"""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fsspec import AbstractFileSystem

from stoke_lightning.checkpoint.storage import atomic
from stoke_lightning.checkpoint.storage.folder_index import DATA_FOLDER, INDEX, entries, new_data_folder_name

# The rest of a claim's name is that of the data folder which its job may write.
_PREFIX = ".stoke-claim-"


@contextmanager
def claiming(filesystem: AbstractFileSystem, path: str, data: str) -> Iterator[None]:
    """Around writing that data folder. In the end, removes the data folders that the index does not use."""
    parent, _, name = path.rpartition("/")
    claim = f"{parent}/{_PREFIX}{data}"
    with ExitStack() as stack:
        if atomic.is_local(filesystem):
            file = stack.enter_context(open(claim, "wb", buffering=0))
            with suppress(OSError):
                atomic.lock(file, wait=True)
            file.write(os.fsencode(name))  # only now, so that one that has a name and no lock is abandoned
        else:
            filesystem.makedirs(parent, exist_ok=True)
            filesystem.pipe_file(claim, os.fsencode(name))
        try:
            yield
        finally:
            with suppress(OSError, ValueError):  # the claim stays, so a later save tries again
                _remove_unused_data(filesystem, path, own=data)
                filesystem.rm_file(claim)


def remove_leftovers(filesystem: AbstractFileSystem, parent: str) -> None:
    """Of every checkpoint in that folder."""
    if atomic.is_local(filesystem):
        atomic.sweep(Path(parent))
    names = []
    with suppress(OSError):
        names = entries(filesystem, parent)
    for name in names:
        path = f"{parent}/{name}"
        with suppress(OSError, ValueError):
            if name.startswith(_PREFIX) and not _is_live(filesystem, path):
                claimed = os.fsdecode(filesystem.cat_file(path))
                if claimed in names:
                    _remove_unused_data(filesystem, f"{parent}/{claimed}")
                filesystem.rm_file(path)
            elif name.startswith(atomic.TEMPORARY_PREFIX):
                _remove_old_remote_file(filesystem, path)


def remove(filesystem: AbstractFileSystem, path: str) -> None:
    """A remote folder loses its index first, so that a half-deleted checkpoint is never found."""
    if not atomic.is_local(filesystem) and filesystem.isfile(f"{path}/{INDEX}"):
        with claiming(filesystem, path, new_data_folder_name()):
            filesystem.rm_file(f"{path}/{INDEX}")
    else:
        atomic.remove(filesystem, path)


def _remove_unused_data(filesystem: AbstractFileSystem, path: str, own: str | None = None) -> None:
    """The index is read last: a job whose claim is gone by then has either written its index, or never will."""
    from stoke_lightning.checkpoint.storage.folder_reading import read_index  # slow to import

    if not filesystem.isdir(path):
        return
    parent, names = path.rpartition("/")[0], entries(filesystem, path)
    folders = set(filter(DATA_FOLDER.fullmatch, names))
    live = {name for name in folders - {own} if _is_live(filesystem, f"{parent}/{_PREFIX}{name}")}
    stored = read_index(filesystem, path).storage_data.values() if filesystem.exists(f"{path}/{INDEX}") else ()
    for name in folders - live - {info.relative_path.partition("/")[0] for info in stored}:
        atomic.remove(filesystem, f"{path}/{name}")
    if atomic.is_local(filesystem):
        atomic.sweep(Path(path))
        return
    if atomic.TEMPORARY_PREFIX + INDEX in names:
        _remove_old_remote_file(filesystem, f"{path}/{atomic.TEMPORARY_PREFIX}{INDEX}")
    if not (stored or live):
        filesystem.remove_empty_folder(path)


def _remove_old_remote_file(filesystem: AbstractFileSystem, path: str) -> None:
    if not atomic.is_local(filesystem) and _age(filesystem, path) > atomic.ABANDONED_SECONDS:
        filesystem.rm_file(path)


def _is_live(filesystem: AbstractFileSystem, claim: str) -> bool:
    if not filesystem.exists(claim):
        return False
    if atomic.is_local(filesystem):
        try:
            with open(claim, "r+b") as file:
                atomic.lock(file)
                if file.read():
                    return False
        except BlockingIOError:
            return True
        except OSError:
            pass  # no locks here, or another user's
    return _age(filesystem, claim) <= atomic.ABANDONED_SECONDS


def _age(filesystem: AbstractFileSystem, path: str) -> float:
    try:
        return time.time() - filesystem.modified(path).timestamp()
    except OSError:  # not every store tells
        return 0.0
