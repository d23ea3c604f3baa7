"""Opening a checkpoint in either format, with errors that name it."""

import os
import pickle
from collections.abc import Callable
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from stoke_lightning.checkpoint.deferred import Deferred
from stoke_lightning.checkpoint.section import KEY, section_to_read
from stoke_lightning.checkpoint.storage.atomic import locate
from stoke_lightning.checkpoint.storage.file import NotACheckpoint, read_file
from stoke_lightning.checkpoint.storage.mapped import LARGE_BYTES
from stoke_lightning.checkpoint.tree import Place, is_bulk, map_tensors, tensors_in


def open_checkpoint(
    path: str | os.PathLike[str], weights_only: bool = True, convert: Callable[[Any], Any] = lambda content: content
) -> tuple[dict[str, Any], list[ref[Tensor]]]:
    """The checkpoint, and weak references to its lazy tensors, whose values are still in the file or folder."""
    filesystem, name = locate(path)
    if not filesystem.exists(name):
        raise FileNotFoundError(f"Checkpoint file not found: {path}")
    try:
        if filesystem.isdir(name):
            from stoke_lightning.checkpoint.storage.folder_reading import read_folder

            checkpoint, is_lazy = read_folder(filesystem, name, weights_only), True
        else:
            checkpoint, is_lazy = read_file(filesystem, name, weights_only)
        checkpoint = convert(checkpoint)
        if not (isinstance(checkpoint, dict) and ("state_dict" in checkpoint or KEY in checkpoint)):
            raise NotACheckpoint("it has no 'state_dict' entry, so no Trainer wrote it")
    except NotACheckpoint as error:
        raise NotACheckpoint(f"{path} is not a whole checkpoint: {error}.") from error.__cause__
    except pickle.UnpicklingError as error:
        raise pickle.UnpicklingError(
            f"{path} holds more than plain data. If you trust it, pass weights_only=False. {error}"
        ) from None
    section_to_read(checkpoint, source=str(path))
    return _keep_bulk_only(checkpoint) if is_lazy else (checkpoint, [])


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
