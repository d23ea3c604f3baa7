"""Tensors that are private mappings of a file: their pages are the file's until something writes to them."""

import ctypes
import mmap
import os
import sys
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

# Smaller tensors are read at once, and are not worth a file or a system call.
LARGE_BYTES = 2**16
# Bits of an entry of /proc/self/pagemap, counted from bit 61. The one between them means "swapped".
_FILE, _PRESENT = 1, 4


def is_mapped(tensor: Tensor) -> bool:
    """As what safetensors loads is. Only Linux tells."""
    address = tensor.data_ptr()
    with suppress(OSError), open("/proc/self/maps", "rb") as table:
        for extent, mode, _, _, inode, *_ in map(bytes.split, table):
            start, _, stop = extent.partition(b"-")
            if int(start, 16) <= address < int(stop, 16):
                return mode.endswith(b"p") and inode != b"0"
    return False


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


def is_only_user(tensor: Tensor) -> bool:
    """Whether no other tensor shares its memory."""
    storage = tensor.untyped_storage()  # in older torch this object counts only while something holds it
    return bool(torch._C._storage_Use_Count(storage._cdata) <= 2)
