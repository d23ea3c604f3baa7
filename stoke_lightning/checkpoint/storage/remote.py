"""A remote store, made to answer as a local disk does."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from fsspec import AbstractFileSystem
from fsspec.spec import AbstractBufferedFile


@contextmanager
def as_os_errors() -> Iterator[None]:
    """A store's client has errors of its own, such as botocore's for a lost connection."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error


class RemoteStore:
    """An fsspec file system that keeps no listings, since other processes write to it, and raises only `OSError`."""

    def __init__(self, filesystem: AbstractFileSystem) -> None:
        self._filesystem = filesystem
        protocols = {filesystem.protocol} if isinstance(filesystem.protocol, str) else set(filesystem.protocol)
        # Whether an object appears only once its upload is complete.
        self.uploads_atomically = "s3" in protocols

    def __getattr__(self, name: str) -> Any:
        """The methods whose first argument is a path."""
        if name.startswith("_"):
            raise AttributeError(name)
        method = getattr(self._filesystem, name)

        def uncached(path: str, *args: Any, **kwargs: Any) -> Any:
            self._filesystem.invalidate_cache(path)
            try:
                with as_os_errors():
                    return method(path, *args, **kwargs)
            finally:
                self._filesystem.invalidate_cache(path)  # Lightning uses the same instance

        return uncached

    # fsspec's own three answer False when the store cannot be reached.

    def exists(self, path: str) -> bool:
        return self._type(path) is not None

    def isdir(self, path: str) -> bool:
        return self._type(path) == "directory"

    def isfile(self, path: str) -> bool:
        return self._type(path) == "file"

    def _type(self, path: str) -> str | None:
        try:
            return self.info(path)["type"]
        except (FileNotFoundError, NotADirectoryError):
            return None

    @contextmanager
    def uploading(self, path: str) -> Iterator[IO[bytes]]:
        """After an error the upload is aborted. Closing the file would complete it with what it has so far."""
        file = self.open(path, "wb")
        try:
            yield file
            with as_os_errors():
                file.close()
        except BaseException:
            with suppress(Exception):
                if isinstance(file, AbstractBufferedFile):
                    file.closed = True  # or collecting it would close it
                    file.discard()
                else:
                    file.close()
            raise

    def remove_tree(self, path: str) -> None:
        """fsspec's `rm` takes a name with brackets for a pattern, and would remove what that matches."""
        found = self.find(path, withdirs=True, detail=True)
        for name in sorted(found, reverse=True):
            if found[name]["type"] == "directory":
                self.remove_empty_folder(name)
            else:
                with suppress(FileNotFoundError):
                    self.rm_file(name)
        self.remove_empty_folder(path)

    def remove_empty_folder(self, path: str) -> None:
        """An object store has no folders, and refuses."""
        with suppress(OSError):
            self.rmdir(path)
