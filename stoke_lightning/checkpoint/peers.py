"""The ranks that save a checkpoint together."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from stoke_lightning.checkpoint.section import NotACheckpoint

T = TypeVar("T")


def _kind_of(error: Exception) -> type[Exception]:
    """What the other ranks raise."""
    return next((kind for kind in (OSError, NotACheckpoint) if isinstance(error, kind)), RuntimeError)


class Peers:
    """They use a separate host process group, so a background save never interleaves with training's collectives."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If the work fails on any, it raises on all."""
        if self.size == 1:
            return [work()]
        result, failure = None, None
        try:
            result = work()
        except Exception as error:
            failure = error
        report = None if failure is None else (_kind_of(failure), f"{type(failure).__name__}: {failure}")
        outcomes: list[Any] = [None] * self.size
        dist.all_gather_object(outcomes, (result, report), group=self.group)
        if failure is not None:
            raise failure
        for rank, (_, report) in enumerate(outcomes):
            if report is not None:
                raise report[0](f"Rank {rank} failed with {report[1]}")
        return [result for result, _ in outcomes]

    def first(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and every rank gets its result or its failure."""
        results: list[Any] = self.each(work if self.rank == 0 else lambda: None)
        return results[0]
