"""Turning a checkpoint into something else, in one process and a tensor at a time."""

import json
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stoke_lightning.checkpoint.deferred import flat_part
from stoke_lightning.checkpoint.section import section_to_read
from stoke_lightning.checkpoint.storage import atomic
from stoke_lightning.checkpoint.storage.file_writing import write_file
from stoke_lightning.checkpoint.storage.reading import open_checkpoint
from stoke_lightning.modules.pages import release_pages
from stoke_lightning.utils.settings import flag, text

_SAFETENSORS_TYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.bool: "BOOL"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64"},
}


def folder_to_file(folder: str | os.PathLike[str], file: str | os.PathLike[str], *, weights_only: bool = True) -> None:
    """Write a sharded folder as the single file that stock Lightning and `torch.load` read.

    Args:
        folder: A local path or an fsspec URL.
        file: Likewise. A file of that name is replaced.
        weights_only: Refuse pickled objects other than plain data.
    """
    target = _target(folder, file)
    checkpoint = open_checkpoint(folder, flag("weights_only", weights_only)).content
    with atomic.replacing(*target) as stream:
        write_file(checkpoint, stream)


def export_safetensors(
    checkpoint: str | os.PathLike[str],
    file: str | os.PathLike[str],
    *,
    prefix: str = "",
    ema: bool = False,
    weights_only: bool = True,
) -> None:
    """Write a checkpoint's weights and buffers as a safetensors file. A tied weight appears under each of its names.

    Args:
        checkpoint: A file or a sharded folder, as a local path or an fsspec URL.
        file: Where to write. A file of that name is replaced.
        prefix: Export only this submodule, such as "model", under its own names.
        ema: Take the average that `WeightEMA` saved, and not the live weights.
        weights_only: Refuse pickled objects other than plain data.
    """
    target, prefix = _target(checkpoint, file), text("prefix", prefix).strip().removesuffix(".")
    content = open_checkpoint(checkpoint, flag("weights_only", weights_only)).content
    state = _averaged(content, checkpoint) if flag("ema", ema) else content.get("state_dict", {})
    start = f"{prefix}." if prefix else ""
    chosen = {key.removeprefix(start): value for key, value in state.items() if key.startswith(start)}
    if not chosen:
        found = sorted({key.partition(".")[0] for key in state})
        raise ValueError(f"{checkpoint} has no weights under prefix={prefix!r}. Its names start with one of {found}.")
    for key, value in chosen.items():
        if not (isinstance(value, Tensor) and value.layout == torch.strided and value.dtype in _SAFETENSORS_TYPES):
            raise ValueError(f"safetensors cannot hold {start + key!r} of {checkpoint}: it is no dense, plain tensor.")
    with atomic.replacing(*target) as stream:
        _write_safetensors(chosen, stream)


def _target(source: str | os.PathLike[str], file: str | os.PathLike[str]) -> tuple[Any, str]:
    (filesystem, name), source_name = atomic.locate(file), atomic.locate(source)[1]
    resolve = os.path.realpath if atomic.is_local(filesystem) else str
    if resolve(name) == resolve(source_name) or filesystem.isdir(name):
        raise ValueError(f"{file} is a folder or the checkpoint itself. Pass the name of a new file.")
    return filesystem, name


def _averaged(content: Mapping[str, Any], source: object) -> dict[str, Any]:
    saved = section_to_read(content).get("weight_ema")
    if saved is None:
        raise ValueError(f"{source} holds no weight average. It was saved without WeightEMA, or before its start_step.")
    state = dict(content.get("state_dict", {}))
    for name, average in saved["weights"].items():
        if "keys" in saved:
            keys = saved["keys"][name]
        else:  # format version 1, where tied keys share one tensor
            keys = [key for key, value in content["state_dict"].items() if value is content["state_dict"].get(name)]
        state |= dict.fromkeys(keys, average)
    return state


def _write_safetensors(tensors: Mapping[str, Tensor], stream: Any) -> None:
    """The safetensors package would need all the tensors in memory at once."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    ordered, end = sorted(tensors.items(), key=lambda item: -item[1].itemsize), 0  # which keeps each one aligned
    for key, value in ordered:
        extent = [end, end := end + value.nbytes]
        header[key] = {"dtype": _SAFETENSORS_TYPES[value.dtype], "shape": [*value.shape], "data_offsets": extent}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    stream.write(len(encoded).to_bytes(8, "little") + encoded)
    for _, value in ordered:
        if value.numel():
            stream.write(flat_part(value).detach().contiguous().view(torch.uint8).numpy().data)
            release_pages(value)
