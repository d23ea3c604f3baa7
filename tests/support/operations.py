"""Seeing what a stretch of training asks of the other ranks and of the device."""

import lightning as L
import torch
from torch.overrides import TorchFunctionMode

from stoke_lightning.distributed.shared_memory import collectives_so_far

_READS = ("item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__")


class _HostReads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in _READS
        return function(*args, **(kwargs or {}))


class CountsOperations(L.Callback):
    """For each batch, the collectives, and the reads of a tensor's value that would wait for a GPU."""

    def __init__(self):
        self.marks, self.reads = [], _HostReads()

    def on_train_start(self, *_):
        self.reads.__enter__()

    def on_train_batch_start(self, *_):
        self.marks.append((collectives_so_far(), self.reads.count))

    def on_train_end(self, *_):
        self.on_train_batch_start()
        self.reads.__exit__(None, None, None)

    @property
    def per_batch(self):
        return torch.tensor(self.marks).diff(dim=0)
