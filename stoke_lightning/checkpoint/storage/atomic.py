"""Writing so that a name always holds a whole checkpoint: a temporary file beside it, fsync, rename."""

import errno
import io
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from stoke_lightning.checkpoint.storage.remote import RemoteStore, as_os_errors

# Do not rename: released versions may have left temporary files with this prefix, which `sweep` must find.
TEMPORARY_PREFIX = ".stoke-draft-"
_WRITE_BACK_BYTES = 2**24
# Where the file system has no locks, a temporary file counts as abandoned after this long.
ABANDONED_SECONDS = 24 * 3600


def locate(path: str | os.PathLike[str]) -> tuple[AbstractFileSystem, str]:
    filesystem, name = url_to_fs(os.fspath(path))
    return filesystem if is_local(filesystem) else RemoteStore(filesystem), name.rstrip("/")


def is_local(filesystem: AbstractFileSystem) -> bool:
    return isinstance(filesystem, LocalFileSystem)


class _Stream(io.RawIOBase):
    """Starts write-back while the next tensor is prepared, and records the error that torch's writer would hide."""

    def __init__(self, file: IO[bytes], local: bool) -> None:
        self.file = file
        self.failure: Exception | None = None
        self._advises = local and hasattr(os, "posix_fadvise")
        self._written = self._advised = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._written

    def write(self, data: Any) -> int:
        if self.failure is not None:  # torch's writer goes on to its last records, and a store would retry each
            raise self.failure
        try:
            with as_os_errors():
                self.file.write(data)
        except Exception as error:
            self.failure = error
            raise
        self._written += memoryview(data).nbytes
        if self._advises and self._written - self._advised >= _WRITE_BACK_BYTES:
            os.posix_fadvise(self.file.fileno(), self._advised, 0, os.POSIX_FADV_DONTNEED)
            self._advised = self._written
        return memoryview(data).nbytes


@contextmanager
def durable(filesystem: AbstractFileSystem, path: str) -> Iterator[Any]:
    """A new file that is on the disk when the block ends."""
    local = is_local(filesystem)
    with open(path, "wb") if local else filesystem.uploading(path) as file:
        stream = _Stream(file, local)
        try:
            yield stream
        finally:
            if stream.failure is not None:
                raise stream.failure from None
        if local:
            file.flush()
            os.fsync(file.fileno())


def sync_folder(path: str | Path) -> None:
    """fsync a folder, so that new and renamed entries survive a crash."""
    if sys.platform == "win32":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot
            raise
    finally:
        os.close(descriptor)


@contextmanager
def temporary_beside(target: Path) -> Iterator[Path]:
    """A temporary path beside the target. It is cleaned up on exit, or by the next save if this process is killed."""
    target.parent.mkdir(parents=True, exist_ok=True)
    sweep(target.parent)
    home = Path(tempfile.mkdtemp(prefix=TEMPORARY_PREFIX, dir=target.parent))
    try:
        with open(home / "new-lock", "wb") as file:
            with suppress(OSError):
                lock(file)
            os.rename(home / "new-lock", home / "lock")  # so that nobody finds it before it is locked
            yield home / "temporary"
    finally:
        shutil.rmtree(home, ignore_errors=True)


def lock(file: IO[bytes], wait: bool = False) -> None:
    if sys.platform == "win32":
        raise OSError(errno.ENOTSUP, "no locks")
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def sweep(folder: Path) -> None:
    """Remove the temporary files whose writer is dead. Other jobs may be saving into the same folder."""
    for home in folder.glob(f"{TEMPORARY_PREFIX}*"):
        try:
            with open(home / "lock", "r+b") as file:
                lock(file)
        except BlockingIOError:
            continue
        except OSError as error:
            # No lock file: the writer is about to create it, or was killed just before.
            patience = 60 if isinstance(error, FileNotFoundError) else ABANDONED_SECONDS
            try:
                if time.time() - home.stat().st_mtime < patience:
                    continue
            except OSError:
                continue
        shutil.rmtree(home, ignore_errors=True)


def put_in_place(temporary: Path, target: Path) -> None:
    """One rename, unless a file replaces a folder or the reverse. The old one is then renamed away first."""
    target_is_folder = target.is_dir() and not target.is_symlink()
    if os.path.lexists(target) and target_is_folder != temporary.is_dir():
        aside = target.with_name(
            f"{target.stem}-replaced-{temporary.parent.name.removeprefix(TEMPORARY_PREFIX)}{target.suffix}"
        )
        os.rename(target, aside)
        try:
            os.rename(temporary, target)
        except OSError:
            os.rename(aside, target)
            raise
        os.rename(aside, temporary)
    else:
        os.replace(temporary, target)
    sync_folder(target.parent)


@contextmanager
def replacing(filesystem: AbstractFileSystem, path: str) -> Iterator[Any]:
    """A stream to a temporary file, which replaces `path` when the block ends without an error."""
    if is_local(filesystem):
        with temporary_beside(Path(path)) as temporary:
            with durable(filesystem, str(temporary)) as stream:
                yield stream
            put_in_place(temporary, Path(path))
        return
    folder, _, name = path.rpartition("/")
    filesystem.makedirs(folder, exist_ok=True)
    if filesystem.uploads_atomically:  # and a move would be a copy
        with durable(filesystem, path) as stream:
            yield stream
        return
    # Remote stores have no locks. The next save of that name overwrites the temporary file of a killed one.
    remote = f"{folder}/{TEMPORARY_PREFIX}{name}"
    try:
        with durable(filesystem, remote) as stream:
            yield stream
        filesystem.mv(remote, path)
    except BaseException:
        with suppress(Exception):
            filesystem.rm_file(remote)
        raise


def remove(filesystem: AbstractFileSystem, path: str) -> None:
    """A local folder is renamed before it is deleted, so that a half-deleted checkpoint is never found."""
    if not is_local(filesystem):
        if filesystem.isdir(path):
            filesystem.remove_tree(path)
        elif filesystem.exists(path):
            filesystem.rm_file(path)
    elif os.path.isdir(path) and not os.path.islink(path):
        with temporary_beside(Path(path)) as temporary:
            os.rename(path, temporary)
    else:
        Path(path).unlink(missing_ok=True)
