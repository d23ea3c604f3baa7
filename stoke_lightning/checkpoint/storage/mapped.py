"""Keeping the pages of a memory-mapped checkpoint out of a rank's resident memory."""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Smaller tensors are read at once, and are not worth a system call.
LARGE_BYTES = 2**16
# Bits of an entry of /proc/self/pagemap, counted from bit 61. The one between them means "swapped".
_FILE, _PRESENT = 1, 4


def release_pages(tensor: Tensor) -> None:
    """Drop the tensor's pages from this process if all are file-backed. A hook's edits are private pages, and stay."""
    if sys.platform != "linux" or type(tensor) is not Tensor or not tensor.is_cpu or tensor.layout != torch.strided:
        return
    storage = tensor.untyped_storage()
    if storage.nbytes() < LARGE_BYTES:
        return
    first, end = -(-storage.data_ptr() // mmap.PAGESIZE), (storage.data_ptr() + storage.nbytes()) // mmap.PAGESIZE
    with suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as table:
        flags = np.frombuffer(os.pread(table.fileno(), 8 * (end - first), 8 * first), np.uint64) >> np.uint64(61)
        if len(flags) and np.isin(flags, (0, _FILE | _PRESENT)).all() and flags.any():
            address, size = ctypes.c_void_p(first * mmap.PAGESIZE), ctypes.c_size_t(len(flags) * mmap.PAGESIZE)
            ctypes.CDLL(None).madvise(address, size, mmap.MADV_DONTNEED)


class ReleasingCopies(TorchFunctionMode):
    """For `load_state_dict`: releases each tensor once it is copied."""

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is Tensor.copy_ and len(args) > 1:
            release_pages(args[1])
        return result
