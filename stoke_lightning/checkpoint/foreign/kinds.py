"""Recognising the folders of Lightning's own strategies, and keeping them from being replaced."""

import os
import re
import warnings
from itertools import count

from fsspec import AbstractFileSystem

from stoke_lightning.checkpoint.storage.folder_index import entries

# `fsdp` and `ModelParallelStrategy` put all but the weights and optimizers here.
TRAINER_STATE = "meta.pt"
# DeepSpeed names the subfolder of its last save in that file, and Lightning always has it use this one.
_LATEST, _TAG = "latest", "checkpoint"
_ZERO_FILE = re.compile(r".*mp_rank_\d+_(model|optim)_states\.pt")


def is_sharded_folder(filesystem: AbstractFileSystem, path: str) -> bool:
    """Ours have their `.distcp` files in a subfolder."""
    return any(name.endswith(".distcp") for name in entries(filesystem, path))


def zero_files_in(filesystem: AbstractFileSystem, path: str) -> str | None:
    """The folder with DeepSpeed's files: this one, or the one in it that was saved last."""
    names, tag = entries(filesystem, path), _TAG
    if _LATEST in names and filesystem.isfile(f"{path}/{_LATEST}"):
        tag = os.fsdecode(filesystem.cat_file(f"{path}/{_LATEST}")).strip() or _TAG
    if tag in names and filesystem.isdir(f"{path}/{tag}"):
        path = f"{path}/{tag}"
        names = entries(filesystem, path)
    return path if any(map(_ZERO_FILE.fullmatch, names)) else None


def is_foreign_folder(filesystem: AbstractFileSystem, path: str) -> bool:
    return filesystem.isdir(path) and (is_sharded_folder(filesystem, path) or bool(zero_files_in(filesystem, path)))


def set_aside(path: str) -> None:
    """Rename a local folder whose name a save is about to take, as `ModelCheckpoint` takes "last.ckpt" again."""
    names = (f"{path}.original{f'-v{version}' if version else ''}" for version in count())
    aside = next(name for name in names if not os.path.lexists(name))
    warnings.warn(f"{path} is a checkpoint of one of Lightning's own strategies. It is kept as {aside}.", stacklevel=2)
    os.rename(path, aside)
