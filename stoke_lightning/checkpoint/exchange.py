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
from stoke_lightning.modules.pages import LARGE_BYTES
from stoke_lightning.modules.staging import passing_buffer
from stoke_lightning.sharding.layout import Interleaved, Span, even_spans
from stoke_lightning.sharding.shards import Shard, ShardView
from stoke_lightning.sharding.tensor import ShardedTensor

_REQUEST, _VERDICT, _DATA = range(3)
_DONE = -1
_ALL = 2**62
_FAILED_WAIT_SECONDS = 3
_RUN_BYTES = 2**20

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
    was_fetched: bool = False

    @property
    def nbytes(self) -> int:
        return self.shard.shape.numel() * self.dtype.itemsize

    @property
    def is_small(self) -> bool:
        return self.nbytes < LARGE_BYTES and bool(self.shard.spans)

    def spans_within(self, start: int, stop: int) -> list[Span]:
        spans = (Span(span.rank, max(span.start, start), min(span.stop, stop)) for span in self.shard.spans)
        return [span for span in spans if span.start < span.stop]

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
        self._fetched_ahead: dict[int, Tensor] = {}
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
                    self._send(torch.tensor([_DONE, 0, 0, 0]), rank, _REQUEST)
            self._server.join(wait)
        self.offers, self._fetched_ahead = [], {}

    def fetch(self, offer: Offer, start: int, stop: int) -> Tensor:
        if self._ended:
            raise RuntimeError(f"The save that {offer.shard.name!r} was part of has failed, so its values are gone.")
        if not offer.is_small:
            return self._fetch([offer], start, stop)[0]
        if offer.number not in self._fetched_ahead:
            run = self._run_from(offer)
            self._fetched_ahead.update(zip((its.number for its in run), self._fetch(run, 0, _ALL), strict=True))
        return self._fetched_ahead.pop(offer.number)[start:stop]

    def _run_from(self, first: Offer) -> list[Offer]:
        """A message costs more than a small tensor's bytes, so those that follow come along, each at most once."""
        run, nbytes = [first], 0
        first.was_fetched = True
        for offer in map(self.offers.__getitem__, range(first.number + 1, len(self.offers))):
            if offer.was_fetched or nbytes > _RUN_BYTES:
                break
            if offer.is_small:
                run.append(offer)
                offer.was_fetched, nbytes = True, nbytes + offer.nbytes
        return run

    def _fetch(self, offers: list[Offer], start: int, stop: int) -> list[Tensor]:
        """Those elements of each, in one message from each rank that holds some."""
        wholes = [passing_buffer(min(stop, offer.shard.shape.numel()) - start, offer.dtype) for offer in offers]
        parts: dict[int, list[Tensor]] = {}
        for offer, whole in zip(offers, wholes, strict=True):
            for rank, low, high in offer.spans_within(start, stop):
                if rank == self.peers.rank:
                    whole[low - start : high - start].copy_(offer.local(low, high))
                else:
                    parts.setdefault(rank, []).append(whole[low - start : high - start].view(torch.uint8))
        for rank in parts:
            self._send(torch.tensor([offers[0].number, offers[-1].number, start, stop]), rank, _REQUEST)
        if failed := [rank for rank, its in parts.items() if not self._receive(its, rank)]:
            raise RuntimeError(f"The ranks {failed} could not send their part of {offers[0].shard.name!r}.")
        return wholes

    def _receive(self, parts: list[Tensor], rank: int) -> bool:
        verdict, sizes = torch.zeros(1, dtype=torch.bool, device="cpu"), [part.numel() for part in parts]
        dist.recv(verdict, rank, self.peers.group, _VERDICT)
        if verdict:
            joined = parts[0] if len(parts) == 1 else parts[0].new_empty(sum(sizes))
            dist.recv(joined, rank, self.peers.group, _DATA)
            if len(parts) > 1:
                torch.split_with_sizes_copy(joined, sizes, out=parts)
        return bool(verdict)

    def _send(self, tensor: Tensor, rank: int, tag: int) -> None:
        dist.send(tensor, rank, self.peers.group, tag)

    def _serve(self) -> None:
        request, waiting = torch.zeros(4, dtype=torch.int64), self.peers.size - 1
        with suppress(RuntimeError):  # a rank is gone, which the main thread finds out too
            while waiting:
                asker = dist.recv(request, None, self.peers.group, _REQUEST)
                if request[0] == _DONE:
                    waiting -= 1
                    continue
                joined = _or_none(self._own_bytes, *request.tolist())
                self._send(torch.tensor([joined is not None]), asker, _VERDICT)
                if joined is not None:
                    self._send(joined, asker, _DATA)

    def _own_bytes(self, first: int, last: int, start: int, stop: int) -> Tensor:
        with self._changed:  # the asker may be further along in the save
            self._changed.wait_for(lambda: last < len(self.offers) or self._ended)
            offers = [self.offers[number] for number in range(first, last + 1)]
        parts = [
            offer.local(low, high).to("cpu", offer.dtype).view(torch.uint8)
            for offer in offers
            if offer.is_small or first == last
            for rank, low, high in offer.spans_within(start, stop)
            if rank == self.peers.rank
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def _or_none(function: Callable[..., Tensor], *args: int) -> Tensor | None:
    try:
        return function(*args)
    except Exception:
        logging.getLogger(__name__).exception("This rank cannot send its part of a checkpoint.")
        return None
