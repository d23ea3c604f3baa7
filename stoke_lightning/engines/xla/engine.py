"""XLA records the operations, and runs them at each step's end."""

from collections.abc import Iterator
from contextlib import contextmanager

from stoke_lightning.engines.base import Engine
from stoke_lightning.engines.xla import runtime


class XLAEngine(Engine):
    """The one rank holds every tensor whole. Under SPMD, the compiler adds the reductions between devices."""

    def after_step(self) -> None:
        runtime.mark_step()

    @contextmanager
    def evaluation_step(self) -> Iterator[None]:
        yield
        runtime.mark_step()
