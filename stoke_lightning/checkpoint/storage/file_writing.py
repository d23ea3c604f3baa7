"""Writing the single file: what `torch.save` writes, a tensor at a time."""

import pickle
from collections import OrderedDict
from types import SimpleNamespace
from typing import IO, Any

import torch
from torch import Tensor
from torch.storage import TypedStorage, UntypedStorage

from stoke_lightning.checkpoint.deferred import Deferred

# Deferred tensors of these types are fetched only as they are written. Others are fetched while pickling.
_STORED_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.uint8)


def own_storage(tensor: Tensor) -> Tensor:
    """The tensor on a storage of just its elements, without a copy if possible. `torch.save` writes whole storages."""
    tensor = tensor.contiguous()
    if not tensor.is_cpu or tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    start = tensor.storage_offset() * tensor.itemsize
    return tensor.new_empty(0).set_(tensor.untyped_storage()[start : start + tensor.nbytes]).view(tensor.shape)


class _LateStorage(UntypedStorage):
    """`torch.save` pickles first. Then it asks each storage that is not on the host for a copy, and writes that."""

    tensor: Deferred

    def cpu(self) -> UntypedStorage:
        return own_storage(self.tensor.read()).untyped_storage()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not (isinstance(value, Deferred) and value.value is None and value.dtype in _STORED_TYPES):
            return NotImplemented
        storage = _LateStorage(value.nbytes, device="meta")
        storage.tensor = value
        typed = TypedStorage(wrap_storage=storage, dtype=value.dtype, _internal=True)
        typed._fake_device = torch.device("cpu")  # the location that the file records
        strides = torch.empty(value.shape, device="meta").stride()
        return torch._utils._rebuild_tensor_v2, (typed, 0, tuple(value.shape), strides, False, OrderedDict())


def write_file(checkpoint: Any, stream: IO[bytes]) -> None:
    torch.save(checkpoint, stream, pickle_module=SimpleNamespace(__name__="pickle", Pickler=_Pickler))
