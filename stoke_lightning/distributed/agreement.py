"""A small collective on the host, by which ranks check that they are at the same call, and agree on flags."""

import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from itertools import count
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import torch
import torch.distributed as dist

from stoke_lightning.distributed.links import Links
from stoke_lightning.distributed.places import by_rank, users_place

T = TypeVar("T")

# Every rank agreement sends a message of the same size, so that mismatched calls still complete and can be reported.
_VALUES = 12
_MESSAGE = struct.Struct(f"{5 + _VALUES}q")
_NO_REQUEST = 2**62
LAST_TURN = 2**40


class RequestKind(IntEnum):
    """Collective work that one rank may need without the others knowing. They join it at their next agreement."""

    STEP_LOGS = 0
    LATE_LOGS = 1
    EPOCH_LOGS = 2
    SIGNALS = 3
    EVALUATION_STEP = 4
    STOP = 5
    ALL_GATHER = 6


class Request(NamedTuple):
    turn: int
    # Whether this rank asked, and whether all did, with the same `variant`.
    mine: bool
    unanimous: bool


class Listener(Protocol):
    """Has state that must be the same on all ranks."""

    def before_agreement(self) -> int:
        """A digest of that state."""

    def after_agreement(self, agreed: bool) -> None:
        """All ranks are here."""


class Agreement:
    def __init__(self, group: dist.ProcessGroup, timeout: float, links: Links | None = None) -> None:
        """`links` carry the agreements of a job on one machine."""
        self.group, self.timeout, self._links = group, timeout, links
        self._listeners: WeakValueDictionary[int, Listener] = WeakValueDictionary()
        self._numbers = count()
        self.rank, self.size = group.rank(), group.size()
        self.handlers: dict[RequestKind, Callable[[Request], None]] = {}

    def listen(self, listener: Listener) -> Callable[[], object]:
        """Register a listener. Returns a function that removes it."""
        self._listeners[number := next(self._numbers)] = listener
        return lambda: self._listeners.pop(number, None)

    def agree_on(self, call: str, *values: int, detail: str = "", advice: str = "") -> list[int]:
        """Wait until every rank is in `call`. Returns the largest of each value. `detail` may differ between ranks."""
        while True:
            same, request, largest = self._round(call, _NO_REQUEST, values)
            if request != _NO_REQUEST:
                self._handle(request, mine=False, unanimous=False)
            elif same:
                return largest
            else:
                calls = self.gather(f"in {call}{detail}, at {users_place()}")
                raise RuntimeError(
                    f"Collective mismatch: the ranks would wait for each other. {by_rank(dict(enumerate(calls)))} "
                    f"Every rank must make the same calls, in the same order.{advice}"
                )

    def request(self, kind: RequestKind, turn: int = 0, variant: object = "") -> bool:
        """Have all ranks run that request's handler, lower turns first. Returns whether all asked for the same."""
        mine, call = turn * len(RequestKind) + kind, f"the exchange of {kind.name.lower().replace('_', ' ')}"
        while True:
            same, request, _ = self._round(call, mine, (), f"{mine} {variant}")
            self._handle(request, mine=request == mine, unanimous=same)
            if request == mine:
                return same

    def gather(self, value: T) -> list[T]:
        """All-gather an object. Call it only right after a rank agreement, which shows that all ranks are here."""
        values: list[Any] = [None] * self.size
        with self._waiting_in("an exchange of values"):
            dist.all_gather_object(values, value, group=self.group)
        return values

    def _handle(self, request: int, mine: bool, unanimous: bool) -> None:
        turn, kind = divmod(request, len(RequestKind))
        if handler := self.handlers.get(RequestKind(kind)):
            handler(Request(turn, mine, unanimous))

    def _round(self, call: str, request: int, values: tuple[int, ...], more: str = "") -> tuple[bool, int, list[int]]:
        code = zlib.crc32((call + more).encode())
        listeners = list(self._listeners.values())
        state = sum(listener.before_agreement() for listener in listeners) % _NO_REQUEST
        with self._waiting_in(call):
            numbers = [code, -code, state, -state, -request, *values, *[0] * (_VALUES - len(values))]
            highest, lowest, most, least, first, *largest = self._largest(numbers)
        for listener in listeners:
            listener.after_agreement(agreed=most == -least)
        return highest == -lowest, -first, largest[: len(values)]

    def _largest(self, numbers: list[int]) -> list[int]:
        """The elementwise maximum over ranks."""
        if self._links is not None:
            with self._links.in_use():
                messages = self._links.exchange(_MESSAGE.pack(*numbers))
            return [*map(max, map(int, numbers), *map(_MESSAGE.unpack, messages))]
        # In log2(size) exchanges. gloo's ring all-reduce takes 2 * size.
        own, heard = np.array(numbers, np.int64), np.empty(len(numbers), np.int64)
        for doublings in range((self.size - 1).bit_length()):
            ahead, behind = ((self.rank + sign * 2**doublings) % self.size for sign in (1, -1))
            hearing = self.group.recv([torch.from_numpy(heard)], behind, 0)
            telling = self.group.send([torch.from_numpy(own)], ahead, 0)
            hearing.wait()
            telling.wait()
            np.maximum(own, heard, out=own)
        return own.tolist()

    @contextmanager
    def _waiting_in(self, call: str) -> Iterator[None]:
        try:
            with torch.inference_mode(False):  # gloo writes its results from a thread that is not in that mode
                yield
        except RuntimeError as error:
            raise dist.DistError(
                f"Rank {self.rank} waited in {call}, at {users_place()}, and some rank did not come. {error}"
            ) from error
