"""Within an optimizer's step, ranks run the same operations, and so need no agreement before each collective."""

from stoke_lightning.distributed.places import users_place
from stoke_lightning.distributed.turns import Turns

_MOST_KNOWN = 2**16


class Lockstep:
    """Checks that ranks run the same operations. A sequence that has matched once is not compared again."""

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self._known: set[int] = set()
        self._trace = 0
        self.operations = 0

    def start(self) -> None:
        self._trace = self.operations = 0

    def note(self, operation: tuple[int, ...]) -> None:
        self._trace, self.operations = hash((self._trace, operation)), self.operations + 1

    def check(self) -> None:
        """Call it before each collective, and at the end of the step."""
        posts = self._turns.mark("an optimizer's step", None if self._trace in self._known else self._trace)
        if posts is None:
            return
        if any(post.note != self._trace for post in posts):
            raise RuntimeError(
                f"The optimizer's step does not run the same operations on every rank, at {users_place()}. It cannot "
                "share out its work itself under a strategy that shards. Use its version for a single device, whose "
                "work the strategy shares out."
            )
        self._known = self._known if len(self._known) < _MOST_KNOWN else set()
        self._known.add(self._trace)
