"""Recording what a rank hands to torch's collectives and to Horovod's."""

import sys
from collections import defaultdict
from unittest.mock import patch

import lightning as L
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

KINDS = "allreduce", "allgather", "reduce_scatter", "reduce", "broadcast", "alltoall", "send", "barrier"


class _Collectives(TorchDispatchMode):
    def __init__(self, note):
        super().__init__()
        self.note = note

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "c10d" and "recv" not in operation.name():
            sizes = [sum(t.nbytes for t in tree_leaves(arg) if torch.is_tensor(t)) for arg in args]
            self.note(next(kind for kind in KINDS if kind in operation.name()), max(sizes))
        return operation(*args, **(kwargs or {}))


class RecordsTraffic(L.Callback):
    """For each batch and each kind of collective, the bytes of every call's whole tensor. The calls are carried out."""

    def __init__(self):
        self.batches, self._watches = [], [_Collectives(self._note)]

    def _note(self, kind, nbytes):
        if self.batches:
            self.batches[-1][kind].append(nbytes)

    def on_train_start(self, *_):
        if hvd := sys.modules.get("horovod.torch"):
            reduce = hvd.allreduce_async_

            def noted(tensor, **arguments):
                self._note("horovod", tensor.nbytes)
                return reduce(tensor, **arguments)

            self._watches.append(patch.object(hvd, "allreduce_async_", noted))
        for watch in self._watches:
            watch.__enter__()

    def on_train_batch_start(self, *_):
        self.batches.append(defaultdict(list))

    def on_train_end(self, *_):
        while self._watches:
            self._watches.pop().__exit__(None, None, None)

    def on_exception(self, *_):
        if self.batches:
            self.on_train_end()
