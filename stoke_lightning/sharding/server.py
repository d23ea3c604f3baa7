"""Reading a whole tensor on one rank alone, with no collective that the others would have to match.

A thread on each other rank sends its shard through the host. That is slow, so it is used only where no collective can.
"""

import threading
import time
from contextlib import nullcontext, suppress
from enum import IntEnum

import torch
from torch import Tensor

from stoke_lightning.distributed.places import users_place
from stoke_lightning.distributed.shared_memory import collectives_so_far
from stoke_lightning.distributed.turns import Turns
from stoke_lightning.sharding.history import History
from stoke_lightning.sharding.values import Content

# The group's other messages have tag 0.
_TAG = 1


class _Answer(IntEnum):
    FOLLOWS = 0
    NOT_YET = 1
    NEVER = 2


class MissingShard(RuntimeError):
    """Another rank does not have its shard of a tensor that this rank reads."""


def one_rank_write_error(place: str) -> MissingShard:
    return MissingShard(
        f"A sharded tensor was written at {place}, and not in the same way on every rank. Each rank holds a part of "
        "it, so all must make that write, with the same values. Or write to a copy, such as `tensor.cpu().clone()`."
    )


class ShardServer:
    def __init__(self, turns: Turns, rank: int, history: History) -> None:
        self._turns, self._rank, self._history = turns, rank, history
        self._receiving = threading.Lock()
        if turns.agreement is not None:
            self._group, self._timeout = turns.agreement.group, turns.agreement.timeout
            turns.mailbox.handlers["fetch"] = self._send

    def fetch(self, content: Content, *, may_come: bool) -> Tensor:
        """The whole tensor, flat, on the host. `may_come`: whether another rank may have yet to compute its part."""
        with torch.inference_mode(False):
            whole = torch.empty(content.layout.numel, dtype=content.dtype, device="cpu")
        for rank, start, stop in (span for span in content.layout.spans if span.start < span.stop):
            if rank != self._rank:
                with self._receiving:
                    found = self._receive(rank, content, whole[start:stop], may_come)
            else:
                with self._history.lock:
                    if found := (own := self._history.find(content.name)) is not None:
                        assert own is not None
                        whole[start:stop] = own[0]
            if not found and content.place:
                raise one_rank_write_error(content.place)
            if not found:
                raise MissingShard(
                    f"Rank {self._rank} alone read a sharded tensor at {users_place()}, and rank {rank} had freed or "
                    "overwritten its part by then. Read it on every rank, or in a hook such as `on_after_backward`."
                )
        with torch.inference_mode(False):
            return content.layout.in_order(whole)

    def _receive(self, rank: int, content: Content, part: Tensor, may_come: bool) -> bool:
        with torch.inference_mode(False):
            answer = torch.zeros(1, dtype=torch.uint8, device="cpu")
        start = time.monotonic()
        while (waited := time.monotonic() - start) < self._timeout:
            self._turns.mailbox.send(rank, "fetch", self._rank, self._turns.clock, collectives_so_far(), *content.name)
            self._group.recv([answer], rank, _TAG).wait()
            if int(answer) == _Answer.FOLLOWS:
                self._group.recv([part.view(torch.uint8)], rank, _TAG).wait()
            if int(answer) != _Answer.NOT_YET or not may_come:
                break
            time.sleep(min(waited / 8, 0.05))
        return int(answer) == _Answer.FOLLOWS

    def _send(self, asker: int, clock: int, collectives: int, key: int, generation: int) -> None:
        # Read before the lookup, since the main thread keeps running.
        is_ahead = self._turns.clock > clock or collectives_so_far() > collectives
        with self._history.lock:
            found = self._history.find((key, generation))
            shard = None if found is None else _host_copy(*found)
        answer = _Answer.FOLLOWS if shard is not None else _Answer.NEVER if is_ahead else _Answer.NOT_YET
        with suppress(RuntimeError):  # the asker is gone, which the main thread finds out too
            self._group.send([torch.tensor([answer], dtype=torch.uint8, device="cpu")], asker, _TAG).wait()
            if shard is not None:
                self._group.send([shard.view(torch.uint8)], asker, _TAG).wait()


def _host_copy(shard: Tensor, written: torch.Event | None) -> Tensor:
    """Copy on a side stream: the compute stream may be blocked by a collective that waits for the asking rank."""
    with nullcontext() if shard.is_cpu else torch.Stream(shard.device) as stream:
        if stream is not None and written is not None:
            stream.wait_event(written)
        return shard.detach().to("cpu", copy=True)
