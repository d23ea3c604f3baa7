"""Reading a sharded tensor in another thread, as a save in the background does, while training goes on."""

import time

from torch import Tensor

from stoke_lightning.sharding.server import MissingShard
from stoke_lightning.sharding.values import Value

# A rank agreement settles which shards exist, so one that is missing for this long is gone.
_PATIENCE_SECONDS = 10


def read_in_background(value: Value) -> Tensor:
    """The whole tensor, flat. It uses no turn and no collective, since only the main thread may."""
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
    """As `read_in_background`, and keeps the result alive so that its address stays valid."""
    name, whole = value.name, read_in_background(value)
    value.read_in_background = name, whole
    return whole
