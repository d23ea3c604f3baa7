"""Choosing the samplers, in place of Lightning, which shuffles all training data and pads evaluation data."""

import copy
import os
from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.data import _update_dataloader
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from stoke_lightning.data.bucketed import BucketedDistributedSampler
from stoke_lightning.data.order import sampler_of
from stoke_lightning.data.samplers import LOADERS_APART, Remainder, share_of
from stoke_lightning.data.shuffling import BufferedShuffleDataset, ClockedStream, Run, buffers_of
from stoke_lightning.data.streams import StreamShare, is_plain_stream, with_own_share, without_share
from stoke_lightning.trainer.patches import Patch
from stoke_lightning.trainer.ranks.groups import data_place
from stoke_lightning.utils.overrides import overriding


def default_seed() -> int:
    """That of `seed_everything` comes first, since Lightning returns to it on several ranks and not on one."""
    return int(os.environ.get("PL_GLOBAL_SEED", torch.initial_seed()))


def keep_the_run_from_workers(trainer: Trainer, until: ExitStack) -> None:
    """A spawned worker gets a pickle of the data module if that has the collate function, and a run has no pickle."""

    def without_trainer(original: Callable[..., Any], module: Any, protocol: int) -> Any:
        make, arguments, *rest = original(module, protocol)
        if rest and isinstance(rest[0], dict) and "trainer" in rest[0]:
            rest[0] = rest[0] | {"trainer": None}
        return make, arguments, *rest

    if (datamodule := getattr(trainer, "datamodule", None)) is not None:
        Patch.PICKLE_DATAMODULE.on_class(without_trainer, until, type(datamodule))


class Loaders:
    def __init__(self, trainer: Trainer, pad_evaluation: bool, until: ExitStack) -> None:
        self._trainer, self._pad_evaluation = trainer, pad_evaluation
        self._seed: int | None = None
        self._count = 0
        # Whether we have chosen which samples each rank trains on.
        self.deals_training_data = True
        # Weakly, since a loader that is made anew for each epoch may bring its own data.
        self._buffers: WeakSet[ClockedStream] = WeakSet()
        until.callback(self._release_buffers)
        Patch.PREPARE_LOADER.on(trainer._data_connector, self._prepare, until)

    @contextmanager
    def building(self, seed: int | None) -> Iterator[None]:
        """Around the making of the training loaders, whose seed a resumed run takes from the saved one."""
        self.deals_training_data = True
        with overriding(self, _seed=seed, _count=0):
            yield

    def _place(self, mode: RunningStage) -> tuple[int, int]:
        """Which of how many parts of the data this rank reads."""
        trainer = self._trainer
        return data_place(trainer) if mode == RunningStage.TRAINING else (trainer.global_rank, trainer.world_size)

    def _prepare(self, original: Callable[..., Any], loader: Any, shuffle: bool, mode: RunningStage) -> Any:
        loader = self._with_own_part(original, loader, shuffle, mode)
        if mode == RunningStage.TRAINING:
            self.deals_training_data &= _reads_part(loader, self._place(mode))
        return loader

    def _with_own_part(self, original: Callable[..., Any], loader: Any, shuffle: bool, mode: RunningStage) -> Any:
        self._count += 1
        indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        sampler = sampler_of(loader) if indexed else None
        predicting = mode == RunningStage.PREDICTING
        trainer, place = self._trainer, self._place(mode)
        if isinstance(getattr(loader, "batch_sampler", None), BucketedDistributedSampler):
            raise TypeError("Pass a BucketedDistributedSampler as the loader's sampler=, with the same batch_size.")
        # These two share out their samples themselves, whatever `use_distributed_sampler` says.
        if isinstance(sampler, BucketedDistributedSampler):
            own = sampler.for_run(*place, self._rest(loader, mode), whole=predicting)
            own.check(loader.batch_sampler)  # Lightning's teardown hides an error from the first `iter`
            return _with_sampler(loader, own, mode)
        if isinstance(getattr(loader, "dataset", None), StreamShare):  # a `CombinedLoader` keeps the last run's
            loader = without_share(loader)
        if buffers_of(loader):
            return self._with_buffers(original(loader, shuffle, mode), mode)
        if type(sampler) is DistributedSampler and sampler.num_replicas == trainer.world_size != place[1]:
            rank, ranks = place  # the user's own, which knows nothing of groups that share a batch
            regrouped: Any = DistributedSampler(
                sampler.dataset, ranks, rank, sampler.shuffle, sampler.seed, sampler.drop_last
            )
            return _with_sampler(loader, regrouped, mode)
        if not trainer._accelerator_connector.use_distributed_sampler:
            return original(loader, shuffle, mode)
        if trainer.world_size > 1 and is_plain_stream(loader):
            return self._with_share(original(loader, shuffle, mode), mode)
        if isinstance(sampler, DistributedSampler) and not predicting:
            return loader
        if not isinstance(sampler, Sized) or not self._needs_share(loader, sampler, mode):
            return original(loader, shuffle, mode)
        share = share_of(sampler, *place, self._seed_for(sampler, loader), self._rest(loader, mode))
        return _with_sampler(loader, share, mode)

    def _with_share(self, loader: Any, mode: RunningStage) -> Any:
        trainer: Any = self._trainer

        def gather(value: Any) -> list[Any]:
            trainer.strategy.agree_on("the comparison of the ranks' streams")
            return trainer.strategy.agreement().gather(value)

        run = Run(*self._place(mode), self._rest(loader, mode), loader.batch_size or 1)
        epoch = trainer.current_epoch if mode == RunningStage.TRAINING else 0
        return with_own_share(loader, run, self._seed_for(None, loader), epoch, gather)

    def _with_buffers(self, loader: Any, mode: RunningStage) -> Any:
        direct = None
        if isinstance(loader, DataLoader):
            loader = copy.copy(loader)
            loader._iterator = None  # workers that persist from before know nothing of this run
            if isinstance(loader.dataset, BufferedShuffleDataset):  # which another loader may have too
                direct = vars(loader)["dataset"] = copy.copy(loader.dataset)
        (rank, ranks), remainder = self._place(mode), self._rest(loader, mode)
        for buffer in buffers_of(loader):
            if mode == RunningStage.TRAINING or buffer not in self._buffers:
                buffer.join(Run(rank, ranks, remainder, (loader.batch_size or 1) if buffer is direct else 1))
                self._buffers.add(buffer)
        return loader

    def _release_buffers(self) -> None:
        for buffer in self._buffers:
            buffer.join(None)

    def _needs_share(self, loader: Any, sampler: Any, mode: RunningStage) -> bool:
        if isinstance(sampler, DistributedSampler):
            return False
        if self._trainer.world_size > 1:
            return True
        # One rank needs only the same random order.
        fixed = type(sampler) is SequentialSampler or hasattr(sampler, "state_dict")
        return mode == RunningStage.TRAINING and not fixed and _has_plain_batches(loader)

    def _seed_for(self, sampler: Any, loader: Any) -> int:
        # torchdata gives its sampler a generator with a seed of its own choice.
        generator = loader.generator if hasattr(loader, "state_dict") else getattr(sampler, "generator", None)
        seed = default_seed() if self._seed is None else self._seed
        if isinstance(generator, torch.Generator):
            seed = generator.initial_seed()
        return (self._trainer.strategy.broadcast(seed) + (self._count - 1) * LOADERS_APART) % 2**62

    def _rest(self, loader: Any, mode: RunningStage) -> Remainder:
        if mode != RunningStage.TRAINING and not self._pad_evaluation:
            return "keep"
        drops = getattr(getattr(loader, "batch_sampler", None), "drop_last", False)
        return "drop" if drops and mode != RunningStage.PREDICTING else "repeat"


def _reads_part(loader: Any, place: tuple[int, int]) -> bool:
    if not isinstance(loader, DataLoader):
        return False
    if isinstance(loader.dataset, IterableDataset):
        return getattr(loader.dataset, "is_shared", False) or isinstance(loader.dataset, BufferedShuffleDataset)
    sampler = sampler_of(loader)
    return (getattr(sampler, "rank", None), getattr(sampler, "num_replicas", None)) == place


def _with_sampler(loader: Any, sampler: Any, mode: RunningStage) -> Any:
    if mode == RunningStage.PREDICTING or not _has_plain_batches(loader):
        return _update_dataloader(loader, sampler, mode)
    twin, batches = copy.copy(loader), loader.batch_sampler
    batches = None if batches is None else type(batches)(sampler, batches.batch_size, batches.drop_last)
    vars(twin).update(sampler=sampler, batch_sampler=batches, _iterator=None)
    return twin


def _has_plain_batches(loader: Any) -> bool:
    """Whether the batch sampler, if any, is torch's or was made by the loader itself."""
    batches = loader.batch_sampler
    made_by_loader = isinstance(batches, BatchSampler) and loader.batch_size is not None
    return batches is None or type(batches) is BatchSampler or made_by_loader
