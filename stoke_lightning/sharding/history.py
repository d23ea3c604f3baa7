"""The shards that another rank may ask for: those of live values, and those that were overwritten or freed lately."""

import threading
from weakref import ref

import torch
from torch import Tensor

from stoke_lightning.sharding.values import Name, Value

_EVENTS_KEPT = 16

# A shard, and on a device the event after which it may be read.
Found = tuple[Tensor, torch.Event | None]


class History:
    def __init__(self, device: torch.device | None) -> None:
        """`device` is None if reads need no device synchronization: on CPU, or with one rank."""
        self._device = device
        # Held while a shard is looked up and copied, and while the shard behind a name changes.
        self.lock = threading.RLock()
        # The number of times that the engine has written weights or gradients.
        self.generation = 0
        # Whether some rank has ever fetched, alone, a gradient or another value that the engine frees.
        self.is_watched = False
        self.kept_bytes = 0
        self._live: dict[int, ref[Value]] = {}
        # Shards that the user overwrote or dropped since the last rank agreement, and dropped ones of the engine.
        self._kept: dict[Name, Found] = {}
        self._freed: dict[Name, Found] = {}
        # For a weight that the user has written, the generation and the shard of each earlier key.
        self._earlier: dict[int, tuple[int, Tensor]] = {}
        self._complete: dict[int, torch.Event | None] = {}

    def values(self) -> list[Value]:
        """The live values that all ranks are known to have."""
        return [value for reference in list(self._live.values()) if (value := reference()) is not None]

    def add(self, value: Value) -> None:
        value.shared, self._live[id(value)] = True, ref(value)

    def remove(self, value: Value, *, keep: bool) -> None:
        if id(value) in self._live:
            if keep:
                (self._freed if value.held else self._kept)[value.name] = value.local, self._event(value)
            value.shared = False
            del self._live[id(value)]

    def keep_copy(self, value: Value, nbytes: int) -> None:
        """Keep the shard for other ranks before the user overwrites it. `nbytes` is the same on all ranks."""
        with self.lock:
            self.kept_bytes += nbytes
            self._kept.setdefault(value.name, (value.local.clone(), self._record()))
            if value.held:
                self._earlier.setdefault(value.key, (self.generation, value.local))

    def note_written(self, values: list[Value]) -> None:
        event = self._record() if values else None
        for value in values:
            value.written, value.written_in = event, self.generation

    def next_generation(self) -> None:
        with self.lock:
            self._complete[self.generation + 1] = self._record()
            self._complete.pop(self.generation - _EVENTS_KEPT, None)
            self.generation += 1

    def forget_gradients(self) -> None:
        self._freed = {}

    def forget(self) -> None:
        """Drop the old shards. Call it only when no rank is behind this one."""
        self._kept, self._freed, self._earlier, self.kept_bytes = {}, {}, {}, 0

    def find(self, name: Name) -> Found | None:
        key, generation = name
        if found := self._kept.get(name):
            return found
        same_key = [value for value in self.values() if value.key == key]
        self.is_watched |= all(value.held and not value.is_weight for value in same_key)
        for value in same_key:
            if value.name == name:
                return value.local, self._event(value)
        if found := self._kept.get(name) or self._freed.get(name):  # the main thread may have dropped it meanwhile
            return found
        # The engine overwrites nothing before a collective that the asker has yet to join. This host may be past that
        # collective, but its device is not.
        later = [(self.generation, value.local) for value in same_key if value.held]
        for its_generation, local in [self._earlier[key]] if key in self._earlier else later:
            if generation < its_generation:
                return local, self._complete.get(generation)
        return None

    def _event(self, value: Value) -> torch.Event | None:
        by_engine = value.held and value.written_in != self.generation
        return self._complete.get(self.generation) if by_engine else value.written

    def _record(self) -> torch.Event | None:
        return None if self._device is None else torch.accelerator.current_stream(self._device).record_event()
