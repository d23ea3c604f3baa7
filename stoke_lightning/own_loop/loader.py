"""The loader that `Stoke.DataLoader` makes."""

from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler

from stoke_lightning.own_loop.status import StokeStatus

_POSITIONAL = (
    *("shuffle", "sampler", "batch_sampler", "num_workers", "collate_fn", "pin_memory", "drop_last", "timeout"),
    *("worker_init_fn", "multiprocessing_context", "generator"),
)


class _OnDevice(DataLoader):
    device: torch.device

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return (move_data_to_device(batch, self.device) for batch in super().__iter__())


def by_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Positional arguments come in torch's order, without `batch_size`."""
    if len(args) > len(_POSITIONAL):
        raise TypeError(f"DataLoader takes at most {len(_POSITIONAL)} positional arguments after the dataset.")
    return dict(**dict(zip(_POSITIONAL, args, strict=False)), **kwargs)


def make_loader(dataset: Any, status: StokeStatus, device: torch.device, arguments: dict[str, Any]) -> DataLoader:
    if arguments.get("batch_sampler") is None:
        if arguments.setdefault("batch_size", status.batch_size) not in (None, status.batch_size):
            raise ValueError(f"batch_size={arguments['batch_size']} is not batch_size_per_device={status.batch_size}.")
        order = arguments.get("sampler")
    else:
        order = getattr(arguments["batch_sampler"], "sampler", arguments["batch_sampler"])
    undivided = order is None or type(order) in (RandomSampler, SequentialSampler)
    if status.world_size > 1 and undivided and not isinstance(dataset, IterableDataset):
        raise TypeError(
            "Every rank would load the same samples. Pass sampler=DistributedSampler(dataset), or a "
            "BucketedDistributedSampler."
        )
    if not arguments.get("num_workers") and arguments.get("prefetch_factor") == 2:  # once torch's default
        del arguments["prefetch_factor"]
    loader = _OnDevice(dataset, **arguments)
    loader.device = device
    return loader
