"""Recording what a rank hands to torch's collectives, to those within one machine, and to Horovod's."""

import sys
from collections import defaultdict
from contextlib import ExitStack
from unittest.mock import patch

import lightning as L
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stoke_lightning.distributed.links import Links
from stoke_lightning.distributed.shared_memory import SharedMemoryGroup

KINDS = "allreduce", "allgather", "reduce_scatter", "reduce", "broadcast", "alltoall", "send", "barrier"


def _most_bytes(args):
    return max(sum(t.nbytes for t in tree_leaves(arg) if torch.is_tensor(t)) for arg in args)


class _Collectives(TorchDispatchMode):
    def __init__(self, note):
        super().__init__()
        self.note, self._patches = note, ExitStack()

    def __enter__(self):
        for method in ("allreduce", "reduce", "broadcast", "allgather"):
            self._follow(SharedMemoryGroup, method, method)
        self._follow(SharedMemoryGroup, "gather_each", "allgather")
        self._follow(SharedMemoryGroup, "reduce_scatter_each", "reduce_scatter")
        self._follow(Links, "exchange", "send")
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.close()
        return super().__exit__(*error)

    def _follow(self, owner, method, kind):
        original = getattr(owner, method)

        def noted(group, *args):
            if owner is SharedMemoryGroup:
                self.note(kind, _most_bytes(args))
            elif len(args[0]) > 4:  # not a round of shared memory
                self.note(kind, len(args[0]))
            return original(group, *args)

        self._patches.enter_context(patch.object(owner, method, noted))

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "c10d" and "recv" not in operation.name():
            self.note(next(kind for kind in KINDS if kind in operation.name()), _most_bytes(args))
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
