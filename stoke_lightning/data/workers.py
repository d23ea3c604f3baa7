"""Saving and restoring the random state of a loader's workers, so that random augmentation resumes too."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from stoke_lightning.checkpoint.random_state import collect_random_state, restore_random_state


@dataclass
class Reporting:
    """A collate function that sends the worker's state along with each batch."""

    collate: Callable[[Any], Any]

    def __call__(self, samples: Any) -> tuple[Any, int, dict[str, Any]]:
        batch, worker = self.collate(samples), get_worker_info()
        assert worker is not None
        return batch, worker.id, collect_random_state()


@dataclass
class Restoring:
    """A `worker_init_fn` that runs the user's, then restores the worker's saved random state."""

    init: Callable[[int], None] | None
    states: Mapping[int, Mapping[str, Any]]

    def __call__(self, worker: int) -> None:
        if self.init is not None:
            self.init(worker)
        if worker in self.states:
            restore_random_state(self.states[worker])


def start_from_batch(iterator: Any, batch: int) -> None:
    """Start idle workers mid-epoch, so that each batch goes to the same worker as in an uninterrupted run."""
    for _ in range(batch % iterator._num_workers):
        next(iterator._worker_queue_idx_cycle)
    for _ in range(iterator._prefetch_factor * iterator._num_workers):
        iterator._try_put_index()
