"""What makes a folder a checkpoint: the `.metadata` file of `torch.distributed.checkpoint`, which is written last."""

import re
import uuid

from fsspec import AbstractFileSystem

from stoke_lightning.checkpoint.storage.atomic import TEMPORARY_PREFIX

INDEX = ".metadata"
# The item that holds all but the tensors.
OUTLINE = "stoke.outline"
# Each save writes its data to a new subfolder, so replacing the index is all it takes to replace a checkpoint.
DATA_FOLDER = re.compile(r"data-[0-9a-f]{12}")


def new_data_folder_name() -> str:
    return f"data-{uuid.uuid4().hex[:12]}"


def entries(filesystem: AbstractFileSystem, path: str) -> list[str]:
    return [entry.rstrip("/").rpartition("/")[2] for entry in filesystem.ls(path, detail=False)]


def refuse_other_folder(filesystem: AbstractFileSystem, path: str) -> None:
    """Saving under the name of a folder would replace it."""
    names = entries(filesystem, path) if filesystem.isdir(path) else []
    if not all(name == INDEX or name.startswith(TEMPORARY_PREFIX) or DATA_FOLDER.fullmatch(name) for name in names):
        raise IsADirectoryError("it is a folder that holds other things than a checkpoint; choose another name")
