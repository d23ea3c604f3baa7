"""Passing on the cause when a rank fails, and ending the ranks that would go on waiting for it.

It talks through the key-value store where the ranks met, which works while a collective hangs.
"""

import os
import re
import sys
import threading
import time
from collections.abc import Callable

import torch.distributed as dist

from stoke_lightning.core.places import by_rank, users_place

_POLL_SECONDS = 0.5
_ANSWER_SECONDS = 2
# From hearing of a failure to leaving by force. Most ranks get an error of their own well before.
_GRACE_SECONDS = 12
_LOST_CONTACT = re.compile(
    "gloo|NCCL|Horovod has been shut down|Connection (closed|reset) by peer|Timed out waiting|caused pair closure"
)
_NO_STORE = "The process where the ranks met is gone. That is rank 0, unless the launcher hosts the meeting point."


class Watch:
    """One run. `is_ending` tells whether this rank has an exception of its own, and `kill` ends its child ranks."""

    def __init__(
        self, run: int, needs_store: bool, is_ending: Callable[[], bool], kill: Callable[[], None] | None
    ) -> None:
        # Whether losing the store means that the job is lost.
        self.needs_store = needs_store
        self._store = dist.PrefixStore(f"stoke/{run}", dist.distributed_c10d._get_default_store())
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self._is_ending, self._kill = is_ending, kill
        self._watched = threading.get_ident()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="stoke-watch", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_ANSWER_SECONDS)

    def report(self, error: BaseException, call: str) -> str | None:
        """Tell the other ranks. If the error says only that contact was lost, returns what is known of the cause."""
        self.close()
        waited = isinstance(error, dist.DistError) or bool(_LOST_CONTACT.search(str(error)))
        state = f"waited in {call}" if waited else f"raised {type(error).__name__}: {str(error).rstrip('.')}"
        try:
            self._store.set(str(self._rank), state)
            self._store.compare_set("failure", "", by_rank({self._rank: state}))
            return by_rank(self._states()) if waited else None
        except RuntimeError:
            return f"{by_rank({self._rank: state})} {_NO_STORE}" if waited else None

    def _states(self) -> dict[int, str]:
        keys, deadline = [str(rank) for rank in range(self._size)], time.monotonic() + _ANSWER_SECONDS
        while not self._store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.05)
        silent = "no answer, so it was killed or has left the run"
        return {int(key): self._store.get(key).decode() if self._store.check([key]) else silent for key in keys}

    def _watch(self) -> None:
        news = self._wait_for_news()
        if news is None or self._closed.wait(_GRACE_SECONDS) or self._is_ending():
            return
        print(f"{news} Rank {self._rank}, {self._place()}, cannot go on and ends.", file=sys.stderr, flush=True)
        if self._kill is not None:
            self._kill()
        os._exit(1)

    def _wait_for_news(self) -> str | None:
        news = None
        try:
            while news is None and not self._closed.wait(_POLL_SECONDS):
                if self._store.check(["failure"]):
                    news = self._store.get("failure").decode()
                    self._store.compare_set(str(self._rank), "", self._place())
        except RuntimeError:
            return news or (_NO_STORE if self.needs_store else None)
        return news

    def _place(self) -> str:
        return f"still at {users_place(sys._current_frames().get(self._watched))}"
