"""Moving tensors between the ranks of one Linux machine through shared memory.

A collective is a series of rounds. In each, a rank fills its slot, tells the others, and reads their slots once they
have told it. It has two slots and alternates: whoever has begun the next round has read all of the last.
"""

import ctypes
import mmap
import os
import socket
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from stoke_lightning.distributed.links import Links

# It stays in the CPU's cache between the write and the read.
_SLOT_BYTES = 2**20
# Up to here, or between two ranks, a second round costs more than it does for every rank to add up everything.
_SMALL_BYTES = 2**17
_CLOSE_ON_EXEC = 1

# Such as `torch.add`.
Combine = Callable[..., Any]


class Slots:
    """Every rank must make it. Its tensors are flat, but for wholes, which have a row for each rank."""

    def __init__(self, links: Links) -> None:
        self.links, self._rank, self._size = links, links.rank, links.size
        self._others = [other for other in range(links.size) if other != links.rank]
        self._rounds, self._call, self._code = 0, "", b""
        with torch.inference_mode(False):
            self._memory = torch.frombuffer(self._map(2 * links.size * _SLOT_BYTES), dtype=torch.uint8)

    def _map(self, nbytes: int) -> mmap.mmap:
        """It has no name, so it goes with the last rank, and a container's small /dev/shm does not limit it."""
        if self._rank == 0:
            descriptor = ctypes.CDLL(None).memfd_create(b"stoke", _CLOSE_ON_EXEC)  # conda's Python lacks it in `os`
            os.ftruncate(descriptor, nbytes)
            for link in self.links.sockets.values():
                socket.send_fds(link, [b"memory"], [descriptor])
        else:
            [descriptor] = socket.recv_fds(self.links.sockets[0], 16, 1)[1]
        try:
            return mmap.mmap(descriptor, nbytes)
        finally:
            os.close(descriptor)

    @contextmanager
    def within(self, call: str) -> Iterator[None]:
        """Around the rounds of one collective. `call` must read the same on all ranks."""
        self._call, self._code = call, zlib.crc32(call.encode()).to_bytes(4, "little")
        with self.links.in_use(), torch.inference_mode():  # in which any tensor may be written
            yield

    def tell(self) -> None:
        self.links.tell(self._code)

    def hear(self) -> None:
        if any(code != self._code for code in self.links.hear(len(self._code))):
            raise RuntimeError(f"Collective mismatch: rank {self._rank} is in {self._call}, and another rank is not.")

    def _meet(self) -> None:
        self.tell()
        self.hear()

    def _next_slots(self, numel: int, dtype: torch.dtype) -> Tensor:
        self._rounds += 1
        start = self._rounds % 2 * self._size * _SLOT_BYTES // dtype.itemsize
        return self._memory.view(dtype).as_strided((self._size, numel), (numel, 1), start)

    def gather(self, parts: Sequence[Tensor], wholes: Sequence[Tensor]) -> None:
        for own, rows, sizes in _in_rounds(parts, wholes, _SLOT_BYTES):
            slots = self._next_slots(sum(sizes), own[0].dtype)
            torch.cat(own, out=slots[self._rank])
            self._meet()
            torch.split_with_sizes_copy(slots, sizes, 1, out=rows)

    def reduce_scatter(self, parts: Sequence[Tensor], wholes: Sequence[Tensor], combine: Combine) -> None:
        rank, size = self._rank, self._size
        for own, rows, sizes in _in_rounds(parts, wholes, _SLOT_BYTES // size):
            slots = self._next_slots(size * sum(sizes), own[0].dtype).view(size, size, -1)
            if len(rows) == 1:  # its own row need not go through the slot
                for other in self._others:
                    slots[rank, other].copy_(rows[0][other])
                total, result = rows[0][rank], own[0]
            else:
                total = result = torch.cat(rows, 1, out=slots[rank])[rank]
            self._meet()
            for other in self._others:
                total = combine(total, slots[other, rank], out=result)
            if len(rows) > 1:
                torch.split_with_sizes_copy(result, sizes, out=own)

    def all_reduce(self, flat: Tensor, combine: Combine) -> None:
        """All ranks get the same bits."""
        if flat.nbytes > _SMALL_BYTES and self._size > 2:
            body = len(flat) - len(flat) % self._size
            for chunk in flat[:body].split(_SLOT_BYTES // flat.itemsize // self._size * self._size):
                rows = chunk.view(self._size, -1)
                self.reduce_scatter([own := rows[self._rank]], [rows], combine)
                self.gather([own], [rows])
            flat = flat[body:]
        for chunk in _chunks(flat) if len(flat) else ():
            total, *rest = slots = self._next_slots(len(chunk), chunk.dtype).unbind()
            slots[self._rank].copy_(chunk)
            self._meet()
            for slot in rest:
                total = combine(total, slot, out=chunk)

    def reduce(self, flat: Tensor, root: int, combine: Combine) -> None:
        for chunk in _chunks(flat):
            slots = self._next_slots(len(chunk), chunk.dtype)
            if self._rank != root:
                slots[self._rank].copy_(chunk)
            self._meet()
            for other in self._others if self._rank == root else ():
                combine(chunk, slots[other], out=chunk)

    def broadcast(self, flat: Tensor, root: int) -> None:
        for chunk in _chunks(flat):
            slot = self._next_slots(len(chunk), chunk.dtype)[root]
            if self._rank == root:
                slot.copy_(chunk)
            self._meet()
            if self._rank != root:
                chunk.copy_(slot)


def _chunks(flat: Tensor) -> Sequence[Tensor]:
    return [flat] if flat.nbytes <= _SLOT_BYTES else flat.split(_SLOT_BYTES // flat.itemsize)


def _in_rounds(
    parts: Sequence[Tensor], wholes: Sequence[Tensor], nbytes: int
) -> Iterator[tuple[list[Tensor], list[Tensor], list[int]]]:
    """Parts, their wholes and their lengths, of at most `nbytes`: small ones together, and large ones in pieces."""
    room = nbytes // parts[0].itemsize
    own: list[Tensor] = []
    rows: list[Tensor] = []
    sizes: list[int] = []
    for part, whole in zip(parts, wholes, strict=True):
        if (size := part.numel()) > room:
            for piece, its_rows in zip(part.split(room), whole.split(room, 1), strict=True):
                yield [piece], [its_rows], [piece.numel()]
            continue
        if sum(sizes) + size > room:
            yield own, rows, sizes
            own, rows, sizes = [], [], []
        own.append(part)
        rows.append(whole)
        sizes.append(size)
    if own:
        yield own, rows, sizes
