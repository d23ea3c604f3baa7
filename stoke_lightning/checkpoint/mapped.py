"""Reading a checkpoint without holding its weights and optimizer state in memory."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# Loading copies the large tensors of these. Whatever else is read may be kept for the whole run.
_COPIED_LATER = ("state_dict", "optimizer_states")
_LARGE_BYTES = 2**16


def load_mapped(path: str | Path, weights_only: bool) -> dict[str, Any]:
    """A tensor that stays mapped would change, or crash the process, when a later save overwrites the file."""
    checkpoint = torch.load(path, map_location="cpu", weights_only=weights_only, mmap=True)
    for key, value in checkpoint.items():
        _detach_from_file(value, keep_large=key in _COPIED_LATER)
    return checkpoint


def _detach_from_file(value: Any, keep_large: bool) -> None:
    """In place, which keeps the containers' types and a state dict's metadata."""
    if isinstance(value, Tensor) and not (keep_large and value.numel() * value.itemsize >= _LARGE_BYTES):
        value.data = value.data.clone()
    elif isinstance(value, (dict, list, tuple, set)):
        for item in value.values() if isinstance(value, dict) else value:
            _detach_from_file(item, keep_large)
