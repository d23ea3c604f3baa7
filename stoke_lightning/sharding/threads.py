"""Reading a sharded tensor in another thread, as a save in the background does, while training goes on."""

import time

from torch import Tensor

from stoke_lightning.sharding.server import MissingShard
from stoke_lightning.sharding.values import Value

# Each rank agreement settles who has what, so a part that is missing for this long is gone.
_PATIENCE_SECONDS = 10


def read_in_background(value: Value) -> Tensor:
    """The whole tensor, flat. It takes no turn and no collective, which are the main thread's."""
    ledger, deadline = value.ledger, time.monotonic() + _PATIENCE_SECONDS
    while True:
        with ledger.reading_in_background:
            if not value.layout.spans:
                return value.local
            ledger.check_readable(value)
            content = value.content
            if value.read_in_background is not None and value.read_in_background[0] == content.name:
                return value.read_in_background[1]
            try:
                return ledger.alone(content, may_come=False)
            except MissingShard:
                if time.monotonic() > deadline:
                    raise
        time.sleep(0.01)


def pin_in_background(value: Value) -> Tensor:
    """The same, and it stays where it is."""
    name, whole = value.name, read_in_background(value)
    value.read_in_background = name, whole
    return whole
