"""Statistics of a tensor that comes in parts: over batches, and over ranks."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from stoke_lightning.distributed.ranks import Ranks

STATISTICS = ("mean", "std", "min", "max", "norm", "count")


def named_tensors(name: str, data: Any, separator: str = ".") -> Iterator[tuple[str, Tensor]]:
    """The tensors in any nesting of mappings, sequences and dataclasses, each with the path that leads to it."""
    items: Any = ()
    if isinstance(data, Tensor):
        yield name, data
    elif isinstance(data, Mapping):
        items = data.items()
    elif dataclasses.is_dataclass(data) and not isinstance(data, type):
        items = ((field.name, getattr(data, field.name)) for field in dataclasses.fields(data))
    elif isinstance(data, (list, tuple)):
        items = zip(getattr(data, "_fields", range(len(data))), data, strict=True)
    for key, item in items:
        yield from named_tensors(f"{name}{separator}{key}", item, separator)


def dense(tensor: Tensor) -> Tensor:
    """The values of a tensor of any layout."""
    tensor = tensor.detach()
    if tensor.is_nested:
        return torch.cat([part.reshape(-1) for part in tensor.unbind()])
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


class Statistics:
    """Collects parts without waiting for the device, and combines them in `take`."""

    def __init__(self) -> None:
        # For each part, its size, and its mean, variance, least and greatest value.
        self._parts: dict[str, list[tuple[int, Tensor]]] = {}

    def add(self, name: str, part: Tensor) -> None:
        values = dense(part)
        if values.numel():
            values = values.abs() if values.is_complex() else values
            values = values.to(torch.promote_types(values.dtype, torch.float32))
            variance, mean = torch.var_mean(values, correction=0)
            self._parts.setdefault(name, []).append((values.numel(), torch.stack([mean, variance, *values.aminmax()])))

    def take(self, ranks: Ranks, wanted: Collection[str]) -> dict[str, float]:
        """The statistics over all ranks, as `<name>/<statistic>`. Every rank must call it, even with no parts."""
        parts, self._parts = self._parts, {}
        own = {name: [[size, *row.tolist()] for size, row in its] for name, its in parts.items()}
        joined: dict[str, list[list[float]]] = {}
        for found in ranks.all_gather_object(own):
            for name, rows in found.items():
                joined.setdefault(name, []).extend(rows)
        results = {name: _join(rows) for name, rows in joined.items()}
        return {f"{name}/{key}": result[key] for name, result in results.items() for key in wanted}


def _join(rows: list[list[float]]) -> dict[str, float]:
    sizes, means, variances, lows, highs = torch.tensor(rows, dtype=torch.float64, device="cpu").unbind(1)
    count = float(sizes.sum())
    mean = (sizes * means).sum() / count
    variance = float((sizes * (variances + (means - mean).square())).sum()) / count
    norm = float((sizes * (variances + means.square())).sum().sqrt())
    extremes = {"min": float(lows.min()), "max": float(highs.max())}
    return {"mean": float(mean), "std": math.sqrt(variance), "norm": norm, "count": count, **extremes}


def running_average(average: Tensor, losses: Tensor, weight: float) -> Tensor:
    """An infinite or NaN loss shows in the average, which then starts again and does not stay NaN for good."""
    return torch.where(average.isfinite(), weight * losses + (1 - weight) * average, losses)
