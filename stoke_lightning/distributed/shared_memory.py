"""A process group for the CPU ranks of one machine, whose tensors pass through shared memory."""

from collections.abc import Callable, Sequence
from concurrent import futures
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from stoke_lightning.distributed.links import Links
from stoke_lightning.distributed.slots import Combine, Slots

BACKEND = "stoke_shared_memory"
# How long an asynchronous reduction waits for the other ranks before a thread takes it over.
_PATIENCE_SECONDS = 0.2
# By default group, how many collectives this rank has entered in shared memory.
_ENTERED: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def collectives_so_far() -> int:
    """Those of all ranks that this one has entered, here and in the default group."""
    world: Any = dist.group.WORLD
    return world._get_sequence_number_for_group() + _ENTERED.get(world, 0)


class _Work(dist.Work):
    """torch's own wrapper of a future does not raise its error in `wait`."""

    def __init__(self, future: torch.futures.Future[list[Tensor]]) -> None:
        super().__init__()
        self._future = future

    def wait(self, timeout: Any = None) -> bool:
        self._future.wait()
        return True

    def is_completed(self) -> bool:
        """FairScale takes a completed reduction's result without a `wait`."""
        return self._future.done() and self.wait()

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        return self._future


class SharedMemoryGroup(dist.ProcessGroup):
    """The calling thread carries out a collective, since handing it over would cost more than most of them take."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self.links = Links(store, rank, size, timeout.total_seconds())
        self._slots = Slots(self.links)
        self._thread = futures.ThreadPoolExecutor(1, "stoke-reductions")
        self._last_handed_over: futures.Future[None] | None = None

    def _enter(self) -> None:
        world = dist.group.WORLD
        _ENTERED[world] = _ENTERED.get(world, 0) + 1

    def _run(self, call: str, collective: Callable[[], None]) -> None:
        self._enter()
        if self._last_handed_over is not None:
            futures.wait([self._last_handed_over])
        with self._slots.within(call):
            collective()

    def _start(self, call: str, collective: Callable[[], None], tensors: list[Tensor], options: Any) -> dist.Work:
        """A rank that is late may be in a collective of another group, which this one has yet to reach in backward."""
        if not getattr(options, "asyncOp", True):
            self._run(call, collective)
            return _done(tensors)
        self._enter()
        slots, has_told = self._slots, self._last_handed_over is None or self._last_handed_over.done()
        if has_told:
            with slots.within(call):
                slots.tell()
                if self.links.all_tell_within(_PATIENCE_SECONDS):
                    slots.hear()
                    collective()
                    return _done(tensors)

        def finish() -> None:
            with slots.within(call):
                if not has_told:
                    slots.tell()
                slots.hear()
                collective()

        def result(_: Any) -> list[Tensor]:
            handed_over.result()
            return tensors

        over: torch.futures.Future[None] = torch.futures.Future()
        work = _Work(over.then(result))  # only an error in a callback reaches C++ as one
        handed_over = self._last_handed_over = self._thread.submit(finish)
        handed_over.add_done_callback(lambda _: over.set_result(None))
        return work

    # Several tensors in one collective, with no buffer to pack them in. A whole has a row for each rank.

    def gather_each(self, parts: Sequence[Tensor], wholes: Sequence[Tensor]) -> None:
        self._run(f"an all-gather of {_outline(wholes)}", lambda: self._slots.gather(parts, wholes))

    def reduce_scatter_each(self, parts: Sequence[Tensor], wholes: Sequence[Tensor]) -> None:
        call = f"a reduce-scatter of {_outline(wholes)}"
        self._run(call, lambda: self._slots.reduce_scatter(parts, wholes, torch.add))

    # What `torch.distributed` and DistributedDataParallel call

    def allreduce(self, tensors: Any, options: Any = None) -> dist.Work:  # type: ignore[override]
        combine = _combining(options)
        call = f"an all-reduce ({combine.__name__}) of {_outline(tensors)}"
        return self._start(call, _in_place(tensors, self._slots.all_reduce, combine), tensors, options)

    def reduce(self, tensors: Any, options: Any) -> dist.Work:  # type: ignore[override]
        root = options.rootRank
        collective = _in_place(tensors, self._slots.reduce, root, _combining(options))
        return self._start(f"a reduction of {_outline(tensors)} to rank {root}", collective, tensors, options)

    def broadcast(self, tensors: Any, options: Any) -> dist.Work:  # type: ignore[override]
        root = options.rootRank
        call = f"a broadcast of {_outline(tensors)} from rank {root}"
        self._run(call, _in_place(tensors, self._slots.broadcast, root))
        return _done(tensors)

    def allgather(self, outputs: Any, tensors: Any, options: Any = None) -> dist.Work:
        def gather(flat: Tensor) -> None:
            self._slots.gather([flat], [rows := flat.new_empty(self.links.size, len(flat))])
            for output, row in zip(outputs[0], rows, strict=True):
                output.data.copy_(row.view(output.shape))

        self._run(f"an all-gather of {_outline(tensors)}", _in_place(tensors, gather))
        return _done(outputs[0])

    def getBackendName(self) -> str:
        return BACKEND

    group_name = property(lambda self: dist.distributed_c10d._world.pg_names[self])


def _outline(tensors: Sequence[Tensor]) -> str:
    return f"{sum(map(Tensor.numel, tensors))} values of {tensors[0].dtype}"


def _combining(options: Any) -> Combine:
    if options is None or options.reduceOp == dist.ReduceOp.SUM:
        return torch.add
    if options.reduceOp == dist.ReduceOp.MAX:
        return torch.maximum
    raise ValueError("The group in shared memory reduces only by SUM and MAX. Use the default process group.")


def _in_place(tensors: Sequence[Tensor], function: Callable[..., None], *arguments: Any) -> Callable[[], None]:
    [tensor] = tensors
    data = tensor.data  # as under gloo, a collective leaves the version counter alone

    def collective() -> None:
        dense = data.contiguous()
        function(dense.view(-1), *arguments)
        if dense is not data:
            data.copy_(dense)

    return collective


def _done(tensors: list[Tensor]) -> dist.Work:
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    future.set_result(tensors)
    return _Work(future)
