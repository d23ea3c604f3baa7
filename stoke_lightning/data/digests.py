"""Digests by which ranks compare their samples and batches."""

import hashlib
import pickle
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from zlib_ng.zlib_ng import crc32

UNPICKLABLE = pickle.PicklingError, TypeError, AttributeError


class _ByValue(pickle.Pickler):
    """A tensor's pickle holds its address."""

    def __init__(self, write: Callable[[Any], object], reads_devices: bool) -> None:
        super().__init__(SimpleNamespace(write=write))
        self._reads_devices = reads_devices

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        if value.is_nested:
            return tuple, (value.unbind(),)
        values = b""
        if value.is_cpu or self._reads_devices:
            values = value.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        return tuple, ((str(value.dtype), *value.shape, values),)


def digest_of(sample: Any) -> bytes | None:
    """None if it cannot be pickled."""
    digest = hashlib.blake2b()
    try:
        _ByValue(digest.update, reads_devices=True).dump(sample)
    except UNPICKLABLE:
        return None
    return digest.digest()


def quick_digest(batch: Any) -> int:
    """For each step, so of a tensor on a device it takes only the shape."""
    digest = 0

    def update(data: Any) -> None:
        nonlocal digest
        digest = crc32(data, digest)

    _ByValue(update, reads_devices=False).dump(batch)
    return digest
