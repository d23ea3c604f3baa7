"""Reading a whole weight on one rank alone, with no collective that the others would have to match.

A thread on each rank sleeps on the key-value store, and sends that rank's shards through the host when it is asked.
That is slow, so it serves only where a collective cannot.
"""

import atexit
import secrets
import threading
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from datetime import timedelta
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stoke_lightning.core.ranks import Ranks
from stoke_lightning.core.shards import Shard
from stoke_lightning.core.staging import page_out

# The group's other messages have tag 0.
_TAG = 1
_FOREVER = timedelta(days=3650)
_CLOSE_SECONDS = 2
_EVENTS_KEPT = 16


class ShardServer:
    """Every rank makes one at the same point. `group` is a gloo group of all ranks, or None for a single rank."""

    def __init__(self, shards: Mapping[Tensor, Shard], ranks: Ranks, group: dist.ProcessGroup | None) -> None:
        self._shards, self._ranks, self._group = shards, ranks, group
        self._params = list(shards)
        self._numbers = {param: number for number, param in enumerate(shards)}
        self._snapshot: Mapping[Tensor, Tensor] = {}
        self._offers = 0
        # For the latest offers, when the device has finished writing the shards.
        self._written: dict[int, torch.Event] = {}
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        run = ranks.all_gather_object(secrets.token_hex(8))[0]
        store: Any = dist.PrefixStore(f"stoke/{run}", dist.distributed_c10d._get_default_store())
        self.store = store
        if group is not None:
            # A connection of its own, since a waiting call holds one.
            self._thread = threading.Thread(target=self._serve, args=[store.clone()], name="stoke-shards")
            self._thread.daemon = True
            self._thread.start()
            atexit.register(self.close)  # a thread that wakes while Python is ending aborts it

    def offer(self, snapshot: Mapping[Tensor, Tensor] | None = None) -> None:
        """Every rank calls it at the same point. From here on, the shards as they are now may be fetched.

        Without a `snapshot` of them, they must not change before the next collective.
        """
        with self._changed:
            self._offers, self._snapshot = self._offers + 1, snapshot or {}
            if self._thread is not None and self._ranks.device.type != "cpu":
                self._written[self._offers] = torch.accelerator.current_stream(self._ranks.device).record_event()
                self._written.pop(self._offers - _EVENTS_KEPT, None)
            self._changed.notify()

    def fetch(self, param: Tensor) -> Tensor:
        """The whole weight, on the host."""
        shard = self._shards[param]
        with torch.inference_mode(False):
            whole = torch.empty(shard.shape, dtype=param.dtype, device="cpu")
        for rank, start, stop in shard.spans:
            part = whole.view(-1)[start:stop]
            if rank == self._ranks.rank:
                part.copy_(self._own(param))
            elif start < stop:
                assert self._group is not None
                self._ask(rank, f"{self._ranks.rank} {self._offers} {self._numbers[param]}")
                self._group.recv([part.view(torch.uint8)], rank, _TAG).wait()
        return whole

    def close(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            atexit.unregister(self.close)
            with self._changed:
                self._changed.notify()
            with suppress(RuntimeError):  # without the store, the thread has ended already
                self._ask(self._ranks.rank, "end")
            thread.join(_CLOSE_SECONDS)
        self._snapshot = {}

    def _own(self, param: Tensor) -> Tensor:
        return self._snapshot.get(param, param).detach()

    def _ask(self, rank: int, request: str) -> None:
        self.store.set(f"{rank}/{self.store.add(f'{rank}/requests', 1)}", request)

    def _serve(self, store: dist.Store) -> None:
        with suppress(dist.DistError):  # the store is gone, which the main thread finds out too
            for key in (f"{self._ranks.rank}/{number}" for number in count(1)):
                store.wait([key], _FOREVER)
                request = store.get(key)
                store.delete_key(key)
                if request == b"end":
                    return
                self._send(*map(int, request.split()))

    def _send(self, asker: int, offer: int, number: int) -> None:
        assert self._group is not None
        with self._changed:  # the asker's host may be ahead of this one
            self._changed.wait_for(lambda: self._offers >= offer or self._thread is None)
            own, written = self._own(self._params[number]), self._written.get(offer)
        if self._thread is None:
            return
        # The compute stream may be behind a collective that waits for the asker.
        with nullcontext() if own.is_cpu else torch.Stream(own.device) as stream:
            if stream is not None and written is not None:
                stream.wait_event(written)
            own = own.cpu()
        self._group.send([own.view(torch.uint8)], asker, _TAG).wait()
        page_out(own)
