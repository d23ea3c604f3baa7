"""The checkpoint plugin of every Stoke strategy."""

import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from weakref import ref

from lightning.pytorch.plugins import CheckpointIO, TorchCheckpointIO
from torch import Tensor

from stoke_lightning.checkpoint.deferred import settle
from stoke_lightning.checkpoint.exchange import Exchange
from stoke_lightning.checkpoint.foreign.kinds import is_foreign_folder, set_aside
from stoke_lightning.checkpoint.peers import Peers
from stoke_lightning.checkpoint.storage import atomic, claims
from stoke_lightning.checkpoint.storage.file_writing import write_file
from stoke_lightning.checkpoint.storage.folder_index import refuse_other_folder
from stoke_lightning.checkpoint.storage.reading import open_checkpoint
from stoke_lightning.lightnings.classes import EitherLightning
from stoke_lightning.modules.staging import return_freed_memory
from stoke_lightning.utils.overrides import overriding
from stoke_lightning.utils.settings import checked, choice, flag

_Path = str | os.PathLike[str]


class StokeCheckpointIO(CheckpointIO, EitherLightning):
    """Writes checkpoints so that a failure or a kill loses none, and reads both formats.

    Args:
        format: "file" is an ordinary Lightning checkpoint. In a "folder", each rank writes its own part.
        asynchronous: Write a folder while training goes on.
        trainable_only: Leave out the frozen weights that still are as the module was built. Loading then checks that
            the module has the same ones. Needs a Stoke strategy.
    """

    @checked
    def __init__(self, format: str = "file", *, asynchronous: bool = False, trainable_only: bool = False) -> None:
        super().__init__()
        self.format = choice("format", format, ("file", "folder"))
        self.asynchronous = flag("asynchronous", asynchronous)
        self.trainable_only = flag("trainable_only", trainable_only)
        if self.asynchronous and self.format == "file":
            raise ValueError(
                "asynchronous=True needs format='folder': a file is gathered from all ranks as it is written."
            )
        self._exchange: Exchange | None = None
        self._background: ThreadPoolExecutor | None = None
        self._pending: list[Future[None]] = []
        self._lazy: list[ref[Tensor]] = []
        # Of the checkpoint that it has loaded last.
        self.fingerprint = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_exchange": None, "_background": None, "_pending": [], "_lazy": []}

    @contextmanager
    def saving(self, peers: Peers) -> Iterator[None]:
        """Around building and saving one checkpoint. Every rank calls `save_checkpoint` within it."""
        if self._exchange is not None:
            yield
            return
        self.wait()
        self._exchange = Exchange(peers, splits_writes=self.format == "folder")
        try:
            with self._exchange.open():
                yield
        finally:
            self._exchange = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: _Path, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError("storage_options are not supported. Configure a remote store through fsspec.")
        filesystem, name = atomic.locate(path)

        def write_single_file() -> None:
            claims.remove_leftovers(filesystem, name.rpartition("/")[0])
            takes_over = atomic.is_local(filesystem) and is_foreign_folder(filesystem, name)
            if not takes_over:
                refuse_other_folder(filesystem, name)
            if not atomic.is_local(filesystem) and filesystem.isdir(name):
                raise IsADirectoryError("a remote folder cannot be replaced with a file; choose another name")
            with atomic.replacing(filesystem, name) as stream:
                write_file(checkpoint, stream)
                if takes_over:
                    set_aside(name)

        with self.saving(Peers()), _naming(path):  # Lightning's own strategies call it on rank 0 alone
            assert self._exchange is not None
            if self.format == "file":
                self._exchange.peers.first(write_single_file)
                return
            from stoke_lightning.checkpoint.storage.folder_writing import FolderSave

            save = FolderSave(checkpoint, filesystem, name, self._exchange)
            if self.asynchronous:
                save.detach()
                self._later(_naming(path)(save.write))
            else:
                save.write()

    def remove_checkpoint(self, path: _Path) -> None:
        """A checkpoint goes only once the one that replaces it is whole."""
        if self._pending:
            self._later(lambda: claims.remove(*atomic.locate(path)))
        else:
            claims.remove(*atomic.locate(path))

    def load_checkpoint(
        self, path: _Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Tensors come to the host, so `map_location` may only say that."""
        if map_location is not None and str(map_location) != "cpu":
            raise ValueError(f"map_location={map_location!r} is not supported: tensors are loaded to the CPU.")
        self.wait()
        self.fingerprint = 0
        if str(path).startswith(("http://", "https://")):  # Lightning keeps a copy of these in torch.hub's cache
            return TorchCheckpointIO().load_checkpoint(str(path), weights_only=weights_only is not False)
        checkpoint, lazy, self.fingerprint = open_checkpoint(path, weights_only is not False)
        self._lazy += lazy
        return checkpoint

    def finish_loading(self) -> None:
        """From now on, nothing depends on what was read."""
        lazy, self._lazy = self._lazy, []
        settle(lazy)
        if lazy:
            return_freed_memory()  # of the chunks that were read between the tensors that stay

    def wait(self) -> None:
        """Return when the asynchronous save is whole, or raise its error."""
        background, self._background = self._background, None
        if background is not None:
            background.shutdown()
        pending, self._pending = self._pending, []
        for future in pending:
            future.result()

    teardown = wait

    def _later(self, work: Callable[[], None]) -> None:
        earlier = list(self._pending)

        def unless_failed() -> None:
            if any(future.exception() for future in earlier):
                return
            try:
                work()
            except Exception as error:
                logging.getLogger(__name__).error("%s The next save or the end of the run raises this.", error)
                raise

        self._background = self._background or ThreadPoolExecutor(1, "stoke-checkpoint")
        self._pending.append(self._background.submit(unless_failed))


def saving_at_once(plugin: CheckpointIO) -> AbstractContextManager[None]:
    return overriding(plugin, asynchronous=False) if isinstance(plugin, StokeCheckpointIO) else nullcontext()


@contextmanager
def _naming(path: _Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"The checkpoint {path} was not saved, and earlier ones are unchanged: {error}."
        raise (OSError(message) if error.errno is None else OSError(error.errno, message)) from error
