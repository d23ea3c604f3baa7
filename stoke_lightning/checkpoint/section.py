"""The `stoke` entry of a checkpoint, which holds all that Lightning's own entries do not."""

from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

KEY = "stoke"
FORMAT_VERSION = 2
# That of a checkpoint of only what trains, which a release that knows no `BASE` must not take for a whole one.
VERSION_WITHOUT_BASE = 3
BASE, ADAPTERS = "base", "adapters"
CONVERTED_FROM = "converted_from"
# Where Lightning's own fp16 plugins keep their scale.
STOCK_SCALER, FSDP_SCALER = "MixedPrecision", "FSDPPrecision"

ADVICE = "Use tensors, numbers, strings, None, and lists, tuples, sets or dicts of them."

_CONTAINERS = (list, tuple, set, dict, OrderedDict, Counter)
_VALUES = (type(None), bool, int, float, complex, str, torch.Tensor, torch.nn.Parameter, torch.Size, torch.dtype)


def section_to_write(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return checkpoint.setdefault(KEY, {"version": FORMAT_VERSION})


def section_to_read(checkpoint: Mapping[str, Any], source: str = "The checkpoint") -> Mapping[str, Any]:
    """The entry, or an empty one for a checkpoint that stock Lightning wrote."""
    if KEY not in checkpoint:
        return {}
    section = checkpoint[KEY]
    version = section.get("version") if isinstance(section, Mapping) else None
    if not isinstance(version, int):
        raise ValueError(f"{source} has a {KEY!r} entry with no format version, so stoke-lightning did not write it.")
    if version > VERSION_WITHOUT_BASE:
        raise ValueError(
            f"{source} has format version {version}, and this stoke-lightning reads up to {VERSION_WITHOUT_BASE}. "
            "Upgrade stoke-lightning."
        )
    return section


def find_unsafe(value: Any, path: str, _parents: tuple[int, ...] = ()) -> str | None:
    """Describe the first thing in `value` that `torch.load(weights_only=True)` may refuse, if there is one.

    Types are matched exactly: a NumPy float is a `float`, and is pickled as something else.
    """
    if type(value) is int and value.bit_length() > 2000:
        return f"{path} is an integer of over 2000 bits"
    if type(value) in (*_VALUES, torch.device) or (type(value) is bytes and value):
        return None
    if type(value) not in _CONTAINERS:
        return f"{path} is a {type(value).__module__}.{type(value).__qualname__}"
    if id(value) in _parents:
        return f"{path} contains itself"
    parents = (*_parents, id(value))
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if problem := find_unsafe(key, f"a key of {path}") or find_unsafe(item, f"{path}[{key!r}]", parents):
            return problem
    return None


class NotACheckpoint(ValueError):
    """The file or folder is damaged, or is something else."""
