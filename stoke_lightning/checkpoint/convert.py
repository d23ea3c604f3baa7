"""Turning a checkpoint into something else, in one process and a tensor at a time."""

import json
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stoke_lightning.checkpoint.adapters import Adapters
from stoke_lightning.checkpoint.base_weights import left_out_of
from stoke_lightning.checkpoint.deferred import flat_part
from stoke_lightning.checkpoint.foreign.kinds import is_foreign_folder
from stoke_lightning.checkpoint.foreign.neutral import refuse_unmapped
from stoke_lightning.checkpoint.section import ADAPTERS, section_to_read
from stoke_lightning.checkpoint.storage import atomic
from stoke_lightning.checkpoint.storage.file_writing import write_file
from stoke_lightning.checkpoint.storage.folder_index import INDEX
from stoke_lightning.checkpoint.storage.reading import open_checkpoint
from stoke_lightning.modules.pages import release_pages
from stoke_lightning.utils.patterns import listing
from stoke_lightning.utils.settings import flag, text

_SAFETENSORS_TYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.bool: "BOOL"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64"},
}


def folder_to_file(folder: str | os.PathLike[str], file: str | os.PathLike[str], *, weights_only: bool = True) -> None:
    """Write a sharded folder as the single file that stock Lightning and `torch.load` read.

    Args:
        folder: A local path or an fsspec URL. It may be one of Lightning's `deepspeed`, `fsdp` or
            `ModelParallelStrategy`.
        file: Likewise. A file of that name is replaced.
        weights_only: Refuse pickled objects other than plain data.
    """
    target = _target(folder, file)
    checkpoint = open_checkpoint(folder, flag("weights_only", weights_only)).content
    refuse_unmapped(checkpoint.get("optimizer_states", ()))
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
    if left_out := [key for key in left_out_of(content) if key.startswith(start)]:
        raise ValueError(
            f"{checkpoint} holds only what trains, and lacks {listing(left_out)}. Export an adapter, or load it into "
            "the module and save that."
        )
    if not chosen:
        found = sorted({key.partition(".")[0] for key in state})
        raise ValueError(f"{checkpoint} has no weights under prefix={prefix!r}. Its names start with one of {found}.")
    _check_plain({start + key: value for key, value in chosen.items()}, checkpoint)
    with atomic.replacing(*target) as stream:
        _write_safetensors(chosen, stream)


def export_adapter(
    checkpoint: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    adapter: str = "default",
    prefix: str = "",
    ema: bool = False,
    weights_only: bool = True,
) -> None:
    """Write a checkpoint's peft adapter as the folder that `PeftModel.from_pretrained` loads.

    The peft model's other trained weights and its buffers go with it.

    Args:
        checkpoint: A file or a sharded folder, whole or of only what trains, as a local path or an fsspec URL.
        folder: Where to write. An adapter in it is replaced, and other files stay.
        adapter: The adapter's name.
        prefix: The name of the peft model within the module, if there are several.
        ema: Take the average that `WeightEMA` saved, and not the live weights.
        weights_only: Refuse pickled objects other than plain data.
    """
    adapter, prefix = text("adapter", adapter), text("prefix", prefix).strip().removesuffix(".")
    filesystem, name = atomic.locate(folder)
    if filesystem.isfile(name) or filesystem.exists(f"{name}/{INDEX}"):
        raise ValueError(f"{folder} is a file or a checkpoint. Pass the name of a folder for the adapter.")
    content = open_checkpoint(checkpoint, flag("weights_only", weights_only)).content
    entry = _adapter(section_to_read(content).get(ADAPTERS, {}), adapter, prefix, checkpoint)
    state = _averaged(content, checkpoint) if flag("ema", ema) else content["state_dict"]
    if missing := [key for key in entry["keys"].values() if key not in state]:
        raise ValueError(f"{checkpoint} lacks the adapter's {listing(missing)}, which a hook has removed or renamed.")
    _check_plain({key: state[key] for key in entry["keys"].values()}, checkpoint)
    with atomic.replacing(filesystem, f"{name}/adapter_model.safetensors") as stream:
        _write_safetensors({key: state[there] for key, there in entry["keys"].items()}, stream)
    with atomic.replacing(filesystem, f"{name}/adapter_config.json") as stream:
        stream.write(entry["config"].encode())


def _adapter(adapters: Adapters, name: str, prefix: str, source: object) -> dict[str, Any]:
    if not adapters:
        raise ValueError(
            f"{source} names no peft adapter. If its module has one, load it and save it under a Stoke strategy."
        )
    found = [named[name] for its, named in adapters.items() if name in named and prefix in ("", its)]
    if len(found) != 1:
        known = "; ".join(f"{[*named]} under prefix={its!r}" for its, named in adapters.items())
        raise ValueError(f"{source} has {len(found)} adapters named {name!r} under prefix={prefix!r}. It has {known}.")
    if problem := found[0].get("problem"):
        raise ValueError(
            f"The adapter {name!r} of {source} cannot be exported ({problem}). Load the checkpoint into the module, "
            "and call the peft model's `save_pretrained`."
        )
    return found[0]


def _check_plain(state: Mapping[str, Any], source: object) -> None:
    for key, value in state.items():
        if not (isinstance(value, Tensor) and value.layout == torch.strided and value.dtype in _SAFETENSORS_TYPES):
            raise ValueError(f"safetensors cannot hold {key!r} of {source}: it is no dense, plain tensor.")


def _target(source: str | os.PathLike[str], file: str | os.PathLike[str]) -> tuple[Any, str]:
    (filesystem, name), source_name = atomic.locate(file), atomic.locate(source)[1]
    resolve = os.path.realpath if atomic.is_local(filesystem) else str
    if resolve(name) == resolve(source_name) or filesystem.isdir(name):
        raise ValueError(f"{file} is a folder or the checkpoint itself. Pass the name of a new file.")
    is_within = resolve(name).startswith(resolve(source_name) + "/")
    if is_within and filesystem.exists(name) and is_foreign_folder(filesystem, source_name):
        raise ValueError(f"{file} would replace a file of the checkpoint. Pass a name outside {source}.")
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
