"""With tensor or context parallelism, a group of ranks trains on one batch, which must count once.

The first rank of the group leads: the others take its batch and random state, and what they add to a metric is undone.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_mean

from stoke_lightning.checkpoint.random_state import collect_random_state, restore_random_state
from stoke_lightning.data.digests import UNPICKLABLE, quick_digest
from stoke_lightning.distributed.agreement import Agreement
from stoke_lightning.distributed.mesh import Axis
from stoke_lightning.trainer.callbacks import has_users_hook
from stoke_lightning.trainer.patches import Patch


def ranks_per_batch(trainer: Trainer) -> int:
    return getattr(trainer.strategy, "ranks_per_batch", 1)


def data_place(trainer: Trainer) -> tuple[int, int]:
    """Which of how many parts of the training data this rank reads."""
    each = ranks_per_batch(trainer)
    return trainer.global_rank // each, trainer.world_size // each


def repeats_its_leader(trainer: Trainer) -> bool:
    return trainer.training and trainer.global_rank % ranks_per_batch(trainer) > 0


class Batches:
    """What the training loop tells. Without a mesh, each rank has its own."""

    def fetch(self, fetch: Callable[[], Any], is_dealt_by_us: bool) -> Any:
        """`is_dealt_by_us`: whether the ranks of a group are known to read the same samples."""
        return fetch()

    def before_step(self) -> None:
        """After the hooks at the batch's start, in which one rank alone may draw random numbers."""

    def count_once(self) -> None:
        """Before a checkpoint may hold the metrics."""


class SharedBatches(Batches):
    def __init__(self, trainer: Trainer, axis: Axis, agreement: Agreement, until: ExitStack) -> None:
        """`axis` has a gloo group."""
        self._trainer, self._axis, self._agreement = trainer, axis, agreement
        # By `id`, since metrics overload `==`: each that training has changed, and its state before that.
        self._before: dict[int, tuple[Metric, dict[str, Any]]] = {}
        # What the latest reset has taken out of that.
        self._reset: dict[int, tuple[Metric, dict[str, Any]]] = {}
        if axis.place:
            Patch.CHANGE_METRIC.on_class(self._note_change, until)
            Patch.SHARE_METRIC_STATE.on_class(self._before_sharing, until)
            until.callback(self.count_once)

    def fetch(self, fetch: Callable[[], Any], is_dealt_by_us: bool) -> Any:
        """The batches may differ by random augmentation, and the random state by code that only one rank has run."""
        try:
            batch = [fetch()]
        except StopIteration:
            batch = []
        self._agreement.agree_on("the comparison of a group's batches")  # another rank may need this one first
        try:
            digest, can_be_sent = quick_digest(batch), True
        except UNPICKLABLE:
            tensors: list[Tensor] = []
            apply_to_collection(batch, Tensor, tensors.append, allow_frozen=True)
            digest, can_be_sent = quick_digest(tensors), False
        drawn = self._trainer.strategy.engine.random_digest()  # type: ignore[attr-defined]
        lengths_differ, kinds_differ, batches_differ, draws_differ = self._compare(
            len(batch), can_be_sent, digest, drawn
        )
        if draws_differ:
            raise RuntimeError(
                "In the last step, the ranks of a tensor or context group drew different dropout masks, since some had "
                "drawn random numbers alone before. In `training_step`, put such code within `torch.random.fork_rng()`."
            )
        if lengths_differ or (batches_differ and not is_dealt_by_us):
            raise RuntimeError(
                "The ranks of a tensor or context group got different training batches, and they must work on the same "
                "one. Leave the split to the Trainer, or split the data in `train_dataloader` by the `rank` and "
                "`num_replicas` of `trainer.distributed_sampler_kwargs`, with one seed on all ranks."
            )
        if batches_differ and (kinds_differ or not can_be_sent):
            raise RuntimeError(
                "The ranks of a tensor or context group got different training batches, and the first rank's cannot "
                "be pickled for the others. Keep functions and open files out of a batch."
            )
        if batches_differ:
            batch = self._of_the_leader(batch)
        if not batch:
            raise StopIteration
        return batch[0]

    def before_step(self) -> None:
        if has_users_hook(self._trainer, "on_train_batch_start"):
            self._compare()

    def _compare(self, *numbers: int) -> list[int]:
        """Which of them differ within the group. It leaves all ranks with the first one's random state."""
        device = self._trainer.strategy.root_device
        state = collect_random_state(device)
        own = torch.tensor([quick_digest(state), *numbers], device="cpu")
        extremes = torch.stack([own, -own])
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self._axis.group)
        states_differ, *differ = extremes.sum(0).tolist()
        if states_differ:
            restore_random_state(self._of_the_leader(state), device)
        return differ

    def _of_the_leader(self, value: Any) -> Any:
        sent = [value]
        dist.broadcast_object_list(sent, group=self._axis.group, group_src=0)
        return sent[0]

    def _note_change(self, original: Callable[..., None], metric: Metric, name: str, value: Any) -> None:
        if "_defaults" in vars(metric) and not isinstance(metric, _ResultMetric):
            if name == "_update_count":  # an update and a reset both set it before they touch the state
                self._note_count(metric, value)
            elif name == "_should_unsync" and not value:  # the reset just before was `forward`'s, which keeps the state
                self._before |= self._reset
            elif name == "_cache" and value is not None:  # its states are about to be reduced
                self._undo(metric)
                value = metric._copy_state_dict()
        original(metric, name, value)

    def _note_count(self, metric: Metric, count: int) -> None:
        key, self._reset = id(metric), {}
        if not self._trainer.training:
            self._undo(metric)
        elif metric.sync_on_compute and key not in self._before:
            # A mean over ranks is right with repeats, and would be wrong with zeros.
            states = {
                name: getattr(metric, name) for name, how in metric._reductions.items() if how is not dim_zero_mean
            }
            kept = {name: [*its] if isinstance(its, list) else its.clone() for name, its in states.items()}
            self._before[key] = metric, kept
        if count == 0 and metric._should_unsync and key in self._before:  # a reset also ends what was there before
            self._reset = {key: self._before.pop(key)}

    def _before_sharing(
        self, original: Callable[..., None], metrics: MetricCollection, *args: Any, **kwargs: Any
    ) -> None:
        """The members of a compute group are about to take the state of its first."""
        for metric in metrics.children():
            self._undo(metric)
        original(metrics, *args, **kwargs)

    def _undo(self, metric: object) -> None:
        if id(metric) in self._before:
            vars(metric).update(self._before.pop(id(metric))[1])

    def count_once(self) -> None:
        for metric, _ in [*self._before.values()]:
            self._undo(metric)
