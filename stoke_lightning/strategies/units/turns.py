"""How ranks in an evaluation step agree on which units to gather. It runs on the hosts, so it waits for no device."""

import time
from typing import Any

import torch.distributed as dist

# A rank that needs a unit waits this long for the others, and one that only helps somewhat longer.
_ASKER_SECONDS, _HELPER_SECONDS = 2, 10
_CALLED_OFF = b"called off"


class Turns:
    """Through the key-value store, since a rank must be able to stop waiting: another may be in a user's collective."""

    def __init__(self, store: Any, size: int) -> None:
        self._store, self._size = store, size
        self._turn = 0

    def take(self, wish: int | None) -> list[int] | None:
        """The units that some rank wishes for. None, on every rank, if they cannot gather together now."""
        if self._size == 1:
            return [] if wish is None else [wish]
        self._turn += 1
        store, (wishes, count, verdict) = self._store, self._keys(self._turn)
        group: Any = dist.group.WORLD
        store.append(wishes, f"{group._get_sequence_number_for_group()}:{'' if wish is None else wish} ")
        if store.add(count, 1) == self._size:
            places, units = zip(*(entry.split(b":") for entry in store.get(wishes).split()), strict=True)
            # A host runs ahead of its device, so it may have passed a collective that another has yet to reach.
            outcome = b" ".join([b"gather", *set(units)]) if len(set(places)) == 1 else _CALLED_OFF
            for key in self._keys(self._turn - 1):
                store.delete_key(key)
        else:
            self._wait_for(verdict, _HELPER_SECONDS if wish is None else _ASKER_SECONDS)
            outcome = _CALLED_OFF
        outcome = store.compare_set(verdict, "", outcome.decode())  # the first verdict stands
        return None if outcome == _CALLED_OFF else sorted(map(int, outcome.split()[1:]))

    @staticmethod
    def _keys(turn: int) -> list[str]:
        return [f"turn/{turn}/{name}" for name in ("wishes", "count", "verdict")]

    def _wait_for(self, key: str, seconds: float) -> None:
        """The store's own `wait` logs a warning when its time is up."""
        start = time.monotonic()
        while not self._store.check([key]) and (waited := time.monotonic() - start) < seconds:
            time.sleep(min(waited / 8, 0.01))
