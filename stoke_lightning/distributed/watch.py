"""Passing on the cause when a rank fails, and ending the ranks that would go on waiting for it.

It uses the process group's key-value store, which works while a collective hangs.
"""

import math
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable

import torch
import torch.distributed as dist

from stoke_lightning.distributed.places import by_rank, users_place

_POLL_SECONDS = 0.5
_ANSWER_SECONDS = 2
# The time from learning of a failure to a forced exit. Most ranks get an error of their own well before.
_GRACE_SECONDS = 12
_LOST_CONTACT = re.compile(
    "gloo|NCCL|Horovod has been shut down|Connection (closed|reset) by peer|Timed out waiting|caused pair closure"
)
_NO_STORE = "The process where the ranks met is gone. That is rank 0, unless the launcher hosts the meeting point."


class Watch:
    """A thread that watches one run for failures on other ranks.

    Args:
        is_ending: Whether this rank has an exception of its own.
        all_failed: Whether the other ranks have one too, at the same collective.
        kill: Ends this rank's child ranks.
    """

    def __init__(
        self,
        run: int,
        device: torch.device,
        needs_store: bool,
        is_ending: Callable[[], bool],
        all_failed: Callable[[], bool],
        kill: Callable[[], None] | None,
    ) -> None:
        # Whether losing the store means that the job is lost.
        self.needs_store = needs_store
        self._store = dist.PrefixStore(f"stoke/{run}", dist.distributed_c10d._get_default_store())
        self._rank, self._size, self._device = dist.get_rank(), dist.get_world_size(), device
        self._is_ending, self._all_failed, self._kill = is_ending, all_failed, kill
        self._watched = threading.get_ident()
        self._error: BaseException | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="stoke-watch", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop the thread. After a failure, wait for its device check: a stalled device would block the exit too."""
        self._closed.set()
        self._thread.join(_ANSWER_SECONDS + (2 * _GRACE_SECONDS if self._may_stall else 0))

    def report(self, error: BaseException, call: str) -> str | None:
        """Tell the other ranks. If the error says only that contact was lost, returns what is known of the cause."""
        self._error = error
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
        deadline = math.inf if news is None else time.monotonic() + _GRACE_SECONDS
        while not self._is_ending() and not self._closed.wait(_POLL_SECONDS):
            if time.monotonic() > deadline:
                self._exit(f"{news} Rank {self._rank}, {self._place()}, cannot go on and ends.")
        if self._may_stall and not self._device_finishes() and not self._all_failed():
            cause = traceback.format_exception(self._error) if self._error else [f"{news} " if news else ""]
            self._exit(f"{''.join(cause)}Rank {self._rank} ends here: its device waits for a rank that is gone.")

    @property
    def _may_stall(self) -> bool:
        """Under NCCL a collective whose peer is gone raises nothing, and all that waits for the device blocks."""
        return self._device.type != "cpu" and self._is_ending()

    def _device_finishes(self) -> bool:
        probe = threading.Thread(target=torch.accelerator.synchronize, args=[self._device], daemon=True)
        probe.start()
        probe.join(_GRACE_SECONDS)
        return not probe.is_alive()

    def _exit(self, message: str) -> None:
        print(message, file=sys.stderr, flush=True)
        if self._kill is not None:
            self._kill()
        os._exit(1)

    def _wait_for_news(self) -> str | None:
        """Wait for another rank's failure message. Returns None once this rank is ending by itself."""
        news = None
        try:
            while news is None and not self._closed.wait(_POLL_SECONDS) and not self._is_ending():
                if self._store.check(["failure"]):
                    news = self._store.get("failure").decode()
                    self._store.compare_set(str(self._rank), "", self._place())
        except RuntimeError:
            return news or (_NO_STORE if self.needs_store else None)
        return news

    def _place(self) -> str:
        return f"still at {users_place(sys._current_frames().get(self._watched))}"
