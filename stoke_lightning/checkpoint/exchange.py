"""Putting sharded tensors into a checkpoint without gathering them.

While a save lasts, a thread on each rank serves that rank's shards on request. So the writer fetches one tensor at a
time, and a user's hook may read any tensor on any one rank, with no collective that the others would have to match.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import ref

import torch
import torch.distributed as dist
from torch import Tensor

from stoke_lightning.checkpoint.deferred import Deferred, settle
from stoke_lightning.checkpoint.peers import Peers
from stoke_lightning.checkpoint.tree import map_tensors, tensors_in
from stoke_lightning.modules.staging import passing_buffer
from stoke_lightning.sharding.layout import Interleaved, Span, even_spans
from stoke_lightning.sharding.shards import Shard, ShardView
from stoke_lightning.sharding.tensor import ShardedTensor

_REQUEST, _VERDICT, _DATA = range(3)
_DONE = -1
_FAILED_WAIT_SECONDS = 3

_CURRENT: ContextVar["Exchange | None"] = ContextVar("exchange", default=None)


def current_exchange() -> "Exchange":
    """That of the save in progress. Without one, this rank has whole tensors, and works alone."""
    return _CURRENT.get() or Exchange(Peers(), splits_writes=False)


def for_checkpoint(view: ShardView, shard: Shard, part: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """The whole of a tensor that is laid out like the master. Every rank must call it.

    Outside a save, or for another checkpoint plugin than ours, it is gathered at once, and only rank 0 gets it.
    """
    exchange = _CURRENT.get()
    if exchange is not None:
        return exchange.defer(shard, part, dtype)
    whole = view.gather(shard, part, dtype)
    return on_host(whole) if view.ranks.rank == 0 else None


def state_for_checkpoint(view: ShardView, shard: Shard, state: ShardedTensor, dtype: torch.dtype) -> Tensor | None:
    """As `for_checkpoint`, for any sharded tensor in the parameter's optimizer state."""
    value = state.value
    if not value.layout.spans:
        return state.plain().to("cpu", dtype)
    if not state.covers:
        return state.within(value.layout.gather(value.local, view.ranks, value.local.dtype)).to("cpu", dtype, copy=True)
    return for_checkpoint(view, replace(shard, shape=state.shape, layout=value.layout), value.local, dtype)


def with_deferred_shards(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Replace sharded tensors that the user put into the checkpoint. The writing rank fetches them by itself."""
    if not any(isinstance(tensor, ShardedTensor) for tensor in tensors_in(checkpoint)):
        return checkpoint

    def defer(_: Any, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, ShardedTensor):
            return tensor

        def read(start: int, stop: int) -> Tensor:
            tensor.value.ledger.turns.diverged = True  # the other ranks are busy saving, so try no collective
            return tensor.whole().reshape(-1)[start:stop].to("cpu", copy=True)

        return (
            read(0, tensor.numel()).view(tensor.shape)
            if _CURRENT.get() is None
            else Deferred(read, tensor.shape, tensor.dtype)
        )

    result: dict[str, Any] = map_tensors(checkpoint, defer)
    return result


def on_host(whole: Tensor) -> Tensor:
    """Move it to the host, without the all-gather's padding, which `torch.save` would store too."""
    return whole.to("cpu", copy=whole.untyped_storage().nbytes() > whole.nbytes)


def stays_as_it_is(view: ShardView) -> bool:
    """Whether the module's and the optimizers' own tensors can go into the checkpoint."""
    exchange = _CURRENT.get()
    return view.plain and not (exchange is not None and exchange.splits_writes)


@dataclass
class Offer:
    """This rank's shard of one checkpoint tensor, which others can fetch by its number, the same on every rank."""

    exchange: "Exchange"
    number: int
    shard: Shard
    part: Tensor | None
    dtype: torch.dtype

    def __call__(self, start: int, stop: int) -> Tensor:
        if not self.shard.spans:
            return self.local(start, stop).to("cpu", self.dtype)
        if isinstance(layout := self.shard.layout, Interleaved):
            return layout.read_in_order(partial(self.exchange.fetch, self), start, stop)
        return self.exchange.fetch(self, start, stop)

    def to_write(self, start: int, stop: int) -> Tensor:
        """Within this rank's `spans_to_write`."""
        return self(start, stop) if isinstance(self.shard.layout, Interleaved) else self.local(start, stop)

    def local(self, start: int, stop: int) -> Tensor:
        assert self.part is not None
        return self.part.detach().reshape(-1)[start - self.shard.offset : stop - self.shard.offset]

    def spans_to_write(self) -> list[Span]:
        """Which rank writes what. Unless ranks hold spans of it, it is split by rows, or goes to one if it is small."""
        size, shape = self.exchange.peers.size, self.shard.shape
        held = [] if isinstance(self.shard.layout, Interleaved) else [*self.shard.spans]
        spans = held or [Span(self.number % size, 0, shape.numel())]
        if not held and shape.numel() > 2**22:
            spans = even_spans(0, shape.numel(), -(-shape[0] // size) * shape[1:].numel(), size)
        return [span for span in spans if span.start < span.stop]


class Exchange:
    def __init__(self, peers: Peers, splits_writes: bool) -> None:
        self.peers = peers
        # Whether replicated tensors are deferred too, so that ranks can share the writing.
        self.splits_writes = splits_writes
        self.offers: list[Offer] = []
        self._lazy: list[ref[Tensor]] = []
        self._changed = threading.Condition()
        self._ended = False
        self._server: threading.Thread | None = None

    def defer(self, shard: Shard, part: Tensor | None, dtype: torch.dtype) -> Deferred:
        with self._changed:
            self.offers.append(offer := Offer(self, len(self.offers), shard, part, dtype))
            self._changed.notify()
        if shard.spans and self.peers.size > 1 and self._server is None:
            if not shard.weight.is_cpu:  # the thread works on another stream if the user has set one
                torch.accelerator.synchronize(shard.weight.device)
            self._server = threading.Thread(target=self._serve, name="stoke-checkpoint-parts", daemon=True)
            self._server.start()
        deferred = Deferred(offer, shard.shape, dtype)
        self._lazy.append(ref(deferred))
        return deferred

    def number_of(self, tensor: Tensor) -> int | None:
        """Its index in `offers`, if its values still are those of the ranks' shards."""
        source = tensor.source if isinstance(tensor, Deferred) and tensor.value is None else None
        return source.number if isinstance(source, Offer) and source.exchange is self else None

    @contextmanager
    def open(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        wait: float | None = _FAILED_WAIT_SECONDS
        try:
            yield
            settle(self._lazy)
            wait = None
        finally:
            _CURRENT.reset(token)
            self._close(wait)

    def _close(self, wait: float | None) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify()
        if self._server is not None:
            for rank in set(range(self.peers.size)) - {self.peers.rank}:
                with suppress(RuntimeError):  # a rank that is gone has been noticed elsewhere
                    self._send(torch.tensor([_DONE, 0, 0]), rank, _REQUEST)
            self._server.join(wait)
        self.offers = []

    def fetch(self, offer: Offer, start: int, stop: int) -> Tensor:
        if self._ended:
            raise RuntimeError(f"The save that {offer.shard.name!r} was part of has failed, so its values are gone.")
        whole = passing_buffer(stop - start, offer.dtype)
        ranges = [(span.rank, max(span.start, start), min(span.stop, stop)) for span in offer.shard.spans]
        ranges = [(rank, low, high) for rank, low, high in ranges if low < high]
        for rank, low, high in ranges:
            if rank != self.peers.rank:
                self._send(torch.tensor([offer.number, low, high]), rank, _REQUEST)
        failed = []
        for rank, low, high in ranges:
            part, verdict = whole[low - start : high - start], torch.zeros(1, dtype=torch.bool, device="cpu")
            if rank == self.peers.rank:
                part.copy_(offer.local(low, high))
                continue
            dist.recv(verdict, rank, self.peers.group, _VERDICT)
            if verdict:
                dist.recv(part.view(torch.uint8), rank, self.peers.group, _DATA)
            else:
                failed.append(rank)
        if failed:
            raise RuntimeError(f"The ranks {failed} could not send their part of {offer.shard.name!r}.")
        return whole

    def _send(self, tensor: Tensor, rank: int, tag: int) -> None:
        dist.send(tensor, rank, self.peers.group, tag)

    def _serve(self) -> None:
        request, waiting = torch.zeros(3, dtype=torch.int64), self.peers.size - 1
        with suppress(RuntimeError):  # a rank is gone, which the main thread finds out too
            while waiting:
                asker = dist.recv(request, None, self.peers.group, _REQUEST)
                number, start, stop = request.tolist()
                if number == _DONE:
                    waiting -= 1
                    continue
                part = _or_none(self._part, number, start, stop)
                self._send(torch.tensor([part is not None]), asker, _VERDICT)
                if part is not None:
                    self._send(part.view(torch.uint8), asker, _DATA)

    def _part(self, number: int, start: int, stop: int) -> Tensor:
        with self._changed:  # the asker may be further along in the save
            self._changed.wait_for(lambda: number < len(self.offers) or self._ended)
            offer = self.offers[number]
        return offer.local(start, stop).to("cpu", offer.dtype)


def _or_none(function: Callable[..., Tensor], *args: int) -> Tensor | None:
    try:
        return function(*args)
    except Exception:
        logging.getLogger(__name__).exception("This rank cannot send its part of a checkpoint.")
        return None
