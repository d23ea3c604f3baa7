"""Agreement on the host that costs nothing until some rank needs it.

Every rank counts the *marks* that it passes: points of the run that all reach in the same order. A rank that must know
what the others do at a mark asks, and their mailbox threads answer. Between two marks, ranks may take *turns*, to find
out whether all of them want the same collective. Both go through the key-value store, since a rank must be able to stop
waiting: another may be in a collective of the user's.
"""

import json
import secrets
import threading
import time
from contextlib import suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from stoke_lightning.distributed.agreement import Agreement
from stoke_lightning.distributed.mailbox import Mailbox
from stoke_lightning.distributed.places import by_rank, users_place
from stoke_lightning.distributed.shared_memory import collectives_so_far

AGREEMENT = "a call that needs all ranks"
# How long a rank waits for a turn, and how long before it asks the others' threads.
_TURN_SECONDS, _ASK_SECONDS = 2, 0.002
_ASK_AGAIN_SECONDS = 0.25
# Posted in place of an entry: the turn is cancelled for all, the rank cannot reach the mark, or it stopped waiting.
_CALLED_OFF, _CANNOT_COME, _GONE = "called off", "cannot come", "gone"
_MARK = -1
_MARKS_KEPT = 4096
_MARKS_IN_A_ROUND = 2**32


class Post(NamedTuple):
    """What one rank did at a mark. Only one that waited there has a `note` and a `place`."""

    rank: int
    label: str
    note: Any
    place: str


def mismatch_error(posts: list[Post], advice: str = "") -> RuntimeError:
    states = {post.rank: f"in {post.label}" + (post.place and f", at {post.place}") for post in posts}
    return RuntimeError(
        f"Collective mismatch: the ranks would wait for each other in different collectives. {by_rank(states)}{advice}"
    )


class Turns:
    """Every rank must create it at the same point. `agreement` is None if there is only one rank."""

    def __init__(self, agreement: Agreement | None) -> None:
        self.agreement, self.clock = agreement, 0
        # Whether a turn since the last mark has failed. Ranks may then be at different turns, so no more are tried.
        self.diverged = False
        self._taken = 0
        self._passed: list[tuple[int, str | None]] = [(-1, None)] * _MARKS_KEPT
        # Marks and turns that others have asked about before this rank got there.
        self._asked: set[tuple[int, int]] = set()
        # The keys that this rank has made in the store.
        self._made: list[str] = []
        self._lock = threading.Lock()
        if agreement is not None:
            run = agreement.agree_on("the start of an engine", secrets.randbits(62))[0]
            self._store: Any = dist.PrefixStore(f"stoke/{run}", dist.distributed_c10d._get_default_store())
            self.mailbox = Mailbox(self._store, agreement.rank)
            self.mailbox.handlers["turn"] = self._on_question

    def close(self) -> None:
        if self.agreement is not None:
            self.agreement = None
            with suppress(RuntimeError):
                self._store.set("closed", "")
            self.mailbox.close()

    def mark(self, label: str, note: Any = None, *, optional: bool = False) -> list[Post] | None:
        """Pass a mark. With a `note`, which JSON must be able to hold, wait for what every rank does here.

        A rank that is in a collective which this one has yet to reach cannot come. That is an error, unless the mark is
        `optional`: then it does not count, and the list is empty.
        """
        self._advance(self.clock + 1, label if note is None else None)
        if note is None:
            return None
        if self.agreement is None:
            return [Post(0, label, note, "")]
        entries = self._collect(_MARK, [label, note, users_place()], self.agreement.timeout)
        if entries is not None:
            return [Post(rank, *entry) for rank, entry in enumerate(entries)]
        if not optional:
            raise dist.DistError(
                f"Rank {self.agreement.rank} waited in {label}, at {users_place()}, and some rank did not come: it "
                "is in a collective that this one has not made, has left the run, or is stuck."
            )
        with self._lock:
            self.clock, self.diverged = self.clock - 1, True
        return []

    def enter_agreement(self) -> None:
        """A rank agreement counts as a mark, and makes the ranks' clocks equal again."""
        self._advance((self.clock // _MARKS_IN_A_ROUND + 1) * _MARKS_IN_A_ROUND, AGREEMENT)

    def take(self, wish: str, state: int, *, patience: int = 1) -> list[str] | None:
        """Take a turn, and return each rank's `wish`. All get None if they cannot run a collective together now.

        That happens if some rank does not take this turn, or if the ranks differ in `state`.
        """
        if self.agreement is None:
            return [wish]
        if self.diverged:
            return None
        number, self._taken = self._taken, self._taken + 1
        # A host runs ahead of its device, so it may have passed a collective that another has yet to reach.
        entries = self._collect(number, [wish, collectives_so_far(), state], patience * _TURN_SECONDS)
        self._asked.discard((self.clock, number))
        self.diverged = entries is None or len({tuple(entry[1:]) for entry in entries}) > 1
        return None if entries is None or self.diverged else [entry[0] for entry in entries]

    def forget(self, but: str = "") -> None:
        """Delete this rank's store keys of earlier turns, which all ranks must have passed."""
        made, self._made = self._made, [key for key in self._made if key == but]
        for key in made:
            if key != but:
                self._store.delete_key(key)

    def _advance(self, clock: int, label: str | None) -> None:
        with self._lock:
            self.clock, self._taken, self.diverged = clock, 0, False
            self._passed[clock % _MARKS_KEPT] = clock, label
            if not self._asked:
                return
            due = [question for question in self._asked if self._is_past(*question)]
            self._asked.difference_update(due)
        for question in due:
            self._answer(*question)

    def _collect(self, number: int, entry: list[Any], seconds: float) -> list[Any] | None:
        """Each rank's entry. The store orders what they post, so all agree on whether it was ever complete."""
        assert self.agreement is not None
        rank, size, key, start = (
            self.agreement.rank,
            self.agreement.size,
            f"turn/{self.clock}/{number}",
            time.monotonic(),
        )
        self._post(key, entry)
        next_question, gives_up = _ASK_SECONDS, False
        while True:
            entries: dict[int, Any] = {}
            is_hopeless = False
            for poster, posted in map(json.loads, self._store.get(key).splitlines()):
                if posted == _CALLED_OFF:
                    return None
                if posted == _GONE:
                    del entries[poster]
                elif posted != _CANNOT_COME:
                    entries[poster] = posted
                is_hopeless = (is_hopeless and poster != rank) or posted == _CANNOT_COME
                if len(entries) == size:
                    self.forget(but=key)
                    self._made = [key] if next(iter(entries)) == rank else []
                    return [entries[its] for its in range(size)]
            if gives_up:
                return None
            waited = time.monotonic() - start
            if waited > next_question and next(iter(entries)) == rank:
                next_question, self._made = waited + _ASK_AGAIN_SECONDS, list({*self._made, key})
                for other in set(range(size)) - entries.keys():
                    self.mailbox.send(other, "turn", self.clock, number, collectives_so_far())
            if (
                gives_up := is_hopeless
                or waited > seconds
                or (waited > _TURN_SECONDS and self._store.check(["closed"]))
            ):
                self._post(key, _GONE if number == _MARK else _CALLED_OFF)
            time.sleep(min(waited / 8, 0.01))  # the store's own `wait` logs a warning when its time is up

    def _post(self, key: str, entry: Any) -> None:
        if (agreement := self.agreement) is not None:
            self._store.append(key, json.dumps([agreement.rank, entry]) + "\n")

    # Answering for this rank, at marks and turns where it did not wait

    def _is_past(self, clock: int, number: int) -> bool:
        return self.clock >= clock if number == _MARK else self.clock > clock

    def _on_question(self, clock: int, number: int, collectives: int) -> None:
        is_ahead = collectives_so_far() > collectives  # before the clock is read, since the main thread goes on
        with self._lock:
            if not (is_past := self._is_past(clock, number)):
                self._asked.add((clock, number))
        if is_past:
            self._answer(clock, number)
        elif is_ahead and self._store.check([key := f"turn/{clock}/{number}"]):
            self._post(key, _CANNOT_COME if number == _MARK else _CALLED_OFF)

    def _answer(self, clock: int, number: int) -> None:
        key, (passed, label) = f"turn/{clock}/{number}", self._passed[clock % _MARKS_KEPT]
        if not self._store.check([key]):
            return
        if number != _MARK:
            self._post(key, _CALLED_OFF)
        elif passed != clock or label is not None:
            self._post(key, [label if passed == clock else AGREEMENT, None, ""])
