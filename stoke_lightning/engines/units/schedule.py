"""Making sure that ranks gather and reduce the same unit, with no message while each step goes like the last."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from stoke_lightning.distributed.turns import Post, Turns, mismatch_error

END = "the end of a step"
_CALL = "a call of "
_ADVICE = (
    " With gradients, all ranks must call the same units in the same order, and their losses must depend on the same "
    "ones. Put a choice that differs between ranks inside a unit, and other calls under `torch.no_grad()`."
)


class Schedule:
    """All ranks expect the same next mark. One that does as expected goes ahead, and any other asks first.

    So no rank starts a collective that another will not join.
    """

    def __init__(self, turns: Turns, join: Callable[[str], None]) -> None:
        """`join` takes part in the gather of a unit that only other ranks call."""
        self._turns, self._join = turns, join
        self._expected: dict[tuple[str, int], str] = {}
        self._last, self._counts = (END, 0), Counter[str]()
        # What the other ranks wait in, while this one makes a call of its own.
        self._owed: tuple[str, list[Post]] | None = None

    def call(self, unit: str) -> bool:
        """Whether all ranks gather that unit now. If not, this rank must get it alone."""
        return self._agree(_CALL + unit, None)[0]

    def mark(self, label: str, note: Any = None) -> list[Post] | None:
        return self._agree(label, note)[1]

    def _agree(self, label: str, note: Any) -> tuple[bool, list[Post] | None]:
        while True:
            chosen, posts = self._owed or self._next(label, note)
            self._owed = None
            if chosen == label:
                return True, posts
            if not posts:  # the others are in a collective of the user's
                return False, None
            if label.startswith(_CALL) and not chosen.startswith(_CALL):
                self._owed, self._turns.diverged = (chosen, posts), True
                return False, posts
            if label.startswith(_CALL) or not chosen.startswith(_CALL):
                raise mismatch_error(posts, _ADVICE)
            self._join(chosen.removeprefix(_CALL))

    def _next(self, label: str, note: Any) -> tuple[str, Any]:
        expected = self._expected.get(self._last)
        note = False if note is None and label != expected else note
        posts, chosen = self._turns.mark(label, note, optional=label.startswith(_CALL)), label
        if posts == []:
            return "", posts
        if posts is not None:
            labels = {post.label for post in posts}
            # A rank that did not wait is in its collective already.
            gone_ahead = {post.label for post in posts if post.note is None}
            calls = {its for its in labels if its.startswith(_CALL)}
            if max(len(labels - calls), len(calls), len(gone_ahead)) > 1:
                raise mismatch_error(posts, _ADVICE)
            chosen = min(gone_ahead or calls or labels)
            self._expected[self._last] = chosen
        self._counts[chosen] += 1
        self._last = chosen, self._counts[chosen]
        if chosen == END:
            self._last, self._counts = (END, 0), Counter()
        return chosen, posts
