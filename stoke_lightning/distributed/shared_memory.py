"""A process group for the CPU ranks of one machine, whose tensors pass through shared memory.

A collective is a series of rounds. In each, a rank fills its slot, tells the others, and reads their slots once they
have told it. It has two slots and alternates: whoever has begun the next round has read all of the last.
"""

import mmap
import os
import socket
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]

from stoke_lightning.distributed.links import Links

BACKEND = "stoke_shared_memory"
# It stays in the CPU's cache between the write and the read.
_SLOT_BYTES = 2**20
# Up to here, a second round costs more than it does for every rank to add up everything.
_SMALL_BYTES = 2**17
# By default group, how many collectives this rank has entered in shared memory.
_ENTERED: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def collectives_so_far() -> int:
    """Those of all ranks that this one has entered, here and in the default group."""
    world: Any = dist.group.WORLD
    return world._get_sequence_number_for_group() + _ENTERED.get(world, 0)


class SharedMemoryGroup(dist.ProcessGroup):
    """Its collectives are over when they return. All ranks get the same bits from a sum."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self.links = Links(store, rank, size, timeout.total_seconds())
        self._rank, self._size = rank, size
        self._others = [other for other in range(size) if other != rank]
        self._rounds = 0
        self._call, self._code = "", b""
        with torch.inference_mode(False):
            self._memory = torch.frombuffer(self._map(2 * size * _SLOT_BYTES), dtype=torch.uint8)

    def _map(self, nbytes: int) -> mmap.mmap:
        """It has no name, so it goes with the last rank, and a container's small /dev/shm does not limit it."""
        if self._rank == 0:
            os.ftruncate(descriptor := os.memfd_create("stoke"), nbytes)
            for link in self.links.sockets.values():
                socket.send_fds(link, [b"memory"], [descriptor])
        else:
            [descriptor] = socket.recv_fds(self.links.sockets[0], 16, 1)[1]
        try:
            return mmap.mmap(descriptor, nbytes)
        finally:
            os.close(descriptor)

    # Rounds

    @contextmanager
    def _collective(self, call: str) -> Iterator[None]:
        world = dist.group.WORLD
        _ENTERED[world] = _ENTERED.get(world, 0) + 1
        self._call, self._code = call, zlib.crc32(call.encode()).to_bytes(4, "little")
        with self.links.in_use(), torch.inference_mode():  # in which any tensor may be written
            yield

    def _slots(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Those of the next round, as one row for each rank."""
        self._rounds += 1
        start = self._rounds % 2 * self._size * _SLOT_BYTES // dtype.itemsize
        return self._memory.view(dtype).as_strided((self._size, numel), (numel, 1), start)

    def _meet(self) -> None:
        if any(code != self._code for code in self.links.exchange(self._code)):
            raise RuntimeError(f"Collective mismatch: rank {self._rank} is in {self._call}, and another rank is not.")

    def _gather(self, parts: Sequence[Tensor], wholes: Sequence[Tensor]) -> None:
        """Each of `wholes` has a row for every rank."""
        for own, rows, sizes in _in_rounds(parts, wholes, _SLOT_BYTES):
            slots = self._slots(sum(sizes), own[0].dtype)
            torch.cat(own, out=slots[self._rank])
            self._meet()
            torch.split_with_sizes_copy(slots, sizes, 1, out=rows)

    def _scatter(self, parts: Sequence[Tensor], wholes: Sequence[Tensor], combine: Callable[..., Any]) -> None:
        rank, size = self._rank, self._size
        for own, rows, sizes in _in_rounds(parts, wholes, _SLOT_BYTES // size):
            slots = self._slots(size * sum(sizes), own[0].dtype).view(size, size, -1)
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

    def _reduce_all(self, flat: Tensor, combine: Callable[..., Any]) -> None:
        slots = self._slots(len(flat), flat.dtype).unbind()
        slots[self._rank].copy_(flat)
        self._meet()
        total = slots[0]
        for slot in slots[1:]:
            total = combine(total, slot, out=flat)

    # Several tensors in one collective, with no buffer to pack them in. A whole has a row for each rank.

    def gather_each(self, parts: Sequence[Tensor], wholes: Sequence[Tensor]) -> None:
        with self._collective(f"an all-gather of {_outline(wholes)}"):
            self._gather(parts, wholes)

    def reduce_scatter_each(self, parts: Sequence[Tensor], wholes: Sequence[Tensor]) -> None:
        with self._collective(f"a reduce-scatter of {_outline(wholes)}"):
            self._scatter(parts, wholes, torch.add)

    # What `torch.distributed` and DistributedDataParallel call

    def allreduce(self, tensors: Any, options: Any = None) -> dist.Work:  # type: ignore[override]
        combine = _combining(options)
        with self._collective(f"an all-reduce ({combine.__name__}) of {_outline(tensors)}"), _flat(tensors) as flat:
            if flat.nbytes > _SMALL_BYTES:
                body = len(flat) - len(flat) % self._size
                step = _SLOT_BYTES // flat.itemsize // self._size * self._size
                for chunk in flat[:body].split(step):
                    rows = chunk.view(self._size, -1)
                    self._scatter([own := rows[self._rank]], [rows], combine)
                    self._gather([own], [rows])
                flat = flat[body:]
            if len(flat):
                self._reduce_all(flat, combine)
        return _done(tensors)

    def reduce(self, tensors: Any, options: Any) -> dist.Work:  # type: ignore[override]
        root, combine = options.rootRank, _combining(options)
        with self._collective(f"a reduction of {_outline(tensors)} to rank {root}"), _flat(tensors) as flat:
            for chunk in _chunks(flat):
                slots = self._slots(len(chunk), chunk.dtype)
                if self._rank != root:
                    slots[self._rank].copy_(chunk)
                self._meet()
                for other in self._others if self._rank == root else ():
                    combine(chunk, slots[other], out=chunk)
        return _done(tensors)

    def broadcast(self, tensors: Any, options: Any) -> dist.Work:  # type: ignore[override]
        root = options.rootRank
        with self._collective(f"a broadcast of {_outline(tensors)} from rank {root}"), _flat(tensors) as flat:
            for chunk in _chunks(flat):
                slot = self._slots(len(chunk), chunk.dtype)[root]
                if self._rank == root:
                    slot.copy_(chunk)
                self._meet()
                if self._rank != root:
                    chunk.copy_(slot)
        return _done(tensors)

    def allgather(self, outputs: Any, tensors: Any, options: Any = None) -> dist.Work:
        with self._collective(f"an all-gather of {_outline(tensors)}"), _flat(tensors) as flat:
            self._gather([flat], [rows := flat.new_empty(self._size, len(flat))])
            for output, row in zip(outputs[0], rows, strict=True):
                output.data.copy_(row.view(output.shape))
        return _done(outputs[0])

    def getBackendName(self) -> str:
        return BACKEND

    group_name = property(lambda self: dist.distributed_c10d._world.pg_names[self])  # type: ignore[assignment]


def _outline(tensors: Sequence[Tensor]) -> str:
    return f"{sum(map(Tensor.numel, tensors))} values of {tensors[0].dtype}"


def _combining(options: Any) -> Callable[..., Any]:
    if options is None or options.reduceOp == dist.ReduceOp.SUM:
        return torch.add
    if options.reduceOp == dist.ReduceOp.MAX:
        return torch.maximum
    raise ValueError("The group in shared memory reduces only by SUM and MAX. Use the default process group.")


@contextmanager
def _flat(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    [tensor] = tensors
    data = tensor.data  # as under gloo, a collective leaves the version counter alone
    dense = data.contiguous()
    yield dense.view(-1)
    if dense is not data:
        data.copy_(dense)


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


def _done(tensors: list[Tensor]) -> dist.Work:
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    future.set_result(tensors)
    return _create_work_from_future(future)
