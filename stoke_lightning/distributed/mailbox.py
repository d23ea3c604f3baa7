"""Requests from one rank to another, which a thread answers while the main one goes on or waits in a collective."""

import atexit
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from itertools import count
from typing import Any

import torch.distributed as dist

_FOREVER = timedelta(days=3650)
_CLOSE_SECONDS = 2


class Mailbox:
    """The thread sleeps on the key-value store, so it costs nothing until a request comes."""

    def __init__(self, store: Any, rank: int) -> None:
        self._store, self._rank = store, rank
        # By the kind of request. None of them may wait for the main thread.
        self.handlers: dict[str, Callable[..., None]] = {}
        # The thread gets its own store connection, since a blocking `wait` occupies one.
        self._thread = threading.Thread(target=self._serve, args=[store.clone()], name="stoke-requests", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # a thread that wakes while Python is ending aborts it

    def send(self, rank: int, kind: str, *numbers: int) -> None:
        key = f"{rank}/{self._store.add(f'{rank}/requests', 1)}"
        self._store.set(key, " ".join([kind, *map(str, numbers)]))

    def close(self) -> None:
        atexit.unregister(self.close)
        with suppress(RuntimeError):  # without the store, the thread has ended already
            self.send(self._rank, "end")
        self._thread.join(_CLOSE_SECONDS)
        self.handlers.clear()

    def _serve(self, store: dist.Store) -> None:
        with suppress(dist.DistError):  # the store is gone, which the main thread finds out too
            for key in (f"{self._rank}/{number}" for number in count(1)):
                store.wait([key], _FOREVER)
                kind, *numbers = store.get(key).decode().split()
                store.delete_key(key)
                if kind == "end":
                    return
                if handler := self.handlers.get(kind):
                    handler(*map(int, numbers))
