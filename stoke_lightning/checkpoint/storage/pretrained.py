"""Starting a module from safetensors."""

import json
import os
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor, nn

from stoke_lightning.checkpoint.storage.mapped import DeferringCopies, ReleasingCopies
from stoke_lightning.modules.meta import Blanks
from stoke_lightning.modules.names import plain_name, with_keys_of
from stoke_lightning.utils.patterns import listing
from stoke_lightning.utils.settings import flag


def load_safetensors(module: nn.Module, path: str | os.PathLike[str], *, strict: bool = True) -> None:
    """Load weights into a module, which may be on the meta device. Large ones then stay in the file until needed.

    Under a strategy that shards weights, each rank reads only its own shards. The module keeps its types and ties.

    Args:
        module: Any module, whose `state_dict` has the file's names. A tied weight needs only one of its names.
        path: A local safetensors file, or a Hugging Face folder of one or several.
        strict: With False, other names in the file are ignored, and missing meta tensors are initialized.
    """
    strict, blanks = flag("strict", strict), Blanks()
    with torch.device("cpu"):  # the caller may still be within `torch.device("meta")`
        blanks.allocate(module)
        try:
            _load(module, Path(path), strict)
        except BaseException:
            blanks.give_back(module)
            raise
        blanks.initialise(module)


def _load(module: nn.Module, path: Path, strict: bool) -> None:
    state = with_keys_of(module, _open(path))
    with DeferringCopies(state.values()), ReleasingCopies():
        missing, unexpected = module.load_state_dict(state, strict=False)
    named = dict(chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False)))
    loaded = {tensor for name, tensor in named.items() if name in state}
    missing = [plain_name(name) for name in missing if named.get(name) not in loaded]
    if (strict and (missing or unexpected)) or len(unexpected) == len(state):
        raise ValueError(
            f"{path} does not fit this {type(module).__name__}. Only the module has: {listing(missing)}. Only the "
            f"file has: {listing(unexpected)}. Pass the submodule with the file's names, or strict=False to load the "
            "names that they share."
        )


def _open(path: Path) -> dict[str, Tensor]:
    try:
        from safetensors import SafetensorError
        from safetensors.torch import load_file
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("load_safetensors needs safetensors: pip install safetensors") from error
    state: dict[str, Tensor] = {}
    for file in _files(path):
        if not file.is_file():
            raise FileNotFoundError(f"{file} does not exist. Pass a local safetensors file or Hugging Face folder.")
        try:
            state |= load_file(file)  # it maps the file, and reads nothing
        except SafetensorError as error:
            raise ValueError(f"{file} is not a whole safetensors file: {error}") from error
    return state


def _files(path: Path) -> list[Path]:
    """A folder may also hold other variants of the model, and what an earlier save has left."""
    if not path.is_dir():
        return [path]
    single, index = path / "model.safetensors", path / "model.safetensors.index.json"
    if single.is_file() or not index.is_file():
        return [single]
    return [path / name for name in sorted(set(json.loads(index.read_text())["weight_map"].values()))]
