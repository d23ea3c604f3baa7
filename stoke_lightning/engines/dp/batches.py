"""Splitting a batch into parts along its first dimension, and joining what the parts return."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoke_lightning.distributed.weighting import weighted_mean

_ARRAYS = (Tensor, np.ndarray)
_ADVICE = "Use strategy='stoke_ddp', where each rank loads batches of its own."


def _children(data: Any) -> dict[Any, Any] | None:
    """None for a leaf."""
    if isinstance(data, Mapping):
        return dict(data)
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        return {field.name: getattr(data, field.name) for field in dataclasses.fields(data)}
    return dict(enumerate(data)) if isinstance(data, (list, tuple)) else None


def _rebuilt(like: Any, children: dict[Any, Any]) -> Any:
    if isinstance(like, (list, tuple)):
        return getattr(like, "_make", type(like))(children.values())
    if isinstance(like, Mapping) and not isinstance(like, MutableMapping):
        return type(like)(children)  # type: ignore[call-arg]
    twin = copy.copy(like)
    for key, child in children.items():
        if isinstance(twin, MutableMapping):
            twin[key] = child
        else:
            object.__setattr__(twin, key, child)  # the dataclass may be frozen
    return twin


def _leaves(data: Any, path: str) -> Iterator[tuple[str, Any]]:
    children = _children(data)
    if children is None:
        yield path, data
    for key, child in (children or {}).items():
        yield from _leaves(child, f"{path}[{key!r}]")


def _has_rows(data: Any) -> bool:
    return isinstance(data, _ARRAYS) and data.ndim > 0


def _lists_samples(data: Any, rows: int) -> bool:
    """Whether it has an item for each row. It may also happen to have as many columns as there are rows."""
    if type(data) not in (list, tuple) or len(data) != rows:
        return False
    return not all((_has_rows(item) or isinstance(item, tuple)) and len(item) == rows for item in data)


def part_sizes(batch: Any, devices: int) -> list[int]:
    """As even as they can be, the larger first, and none empty."""
    sizes: dict[int, str] = {}
    for path, leaf in _leaves(batch, "batch"):
        if _has_rows(leaf):
            sizes.setdefault(len(leaf), path)
        elif not isinstance(leaf, Tensor) and callable(getattr(leaf, "to", None)):
            raise TypeError(f"strategy='stoke_dp' cannot split {path}, which is a {type(leaf).__name__}. {_ADVICE}")
    if len(sizes) != 1:
        found = ", ".join(f"{path} has {size}" for size, path in sizes.items()) or "this one has none"
        raise ValueError(f"strategy='stoke_dp' splits a batch whose tensors have equal rows, and {found}. {_ADVICE}")
    (rows,) = sizes
    return [rows // devices + (index < rows % devices) for index in range(min(rows, devices))]


def split(batch: Any, sizes: Sequence[int], devices: Sequence[torch.device]) -> list[Any]:
    """The batch is on the first device, but for tensors that the user's hooks have left on the host."""
    rows = sum(sizes)

    def take(data: Any, span: slice, device: torch.device) -> Any:
        if isinstance(data, Tensor):
            # Views would share a version counter, and an edit in place of one would fail the backward of another.
            part = data[span] if data.ndim else data
            return part.to(device if data.device == devices[0] else data.device, copy=True)
        plain = not any(isinstance(leaf, _ARRAYS) for _, leaf in _leaves(data, ""))
        if _has_rows(data) or (plain and _lists_samples(data, rows)):
            return data[span]
        children = _children(data)
        return data if children is None else _rebuilt(data, {k: take(v, span, device) for k, v in children.items()})

    spans = [slice(*edges) for edges in pairwise(accumulate(sizes, initial=0))]
    return [take(batch, span, device) for span, device in zip(spans, devices, strict=False)]


def join(parts: Sequence[Any], sizes: Sequence[int], weights: Sequence[Any], device: torch.device, path: str) -> Any:
    """What the step would have returned for the whole batch. Floating scalars are taken to be means."""
    first = parts[0]
    if any(type(part) is not type(first) for part in parts):
        raise _unlike(path, [type(part).__name__ for part in parts])
    if isinstance(first, _ARRAYS):
        return _join_arrays(parts, weights, device, path)
    if isinstance(first, (float, np.floating)):
        # The step has read the number from its device, so reading the weights adds no wait.
        values = [torch.tensor(part, dtype=torch.float64, device="cpu") for part in parts]
        return float(weighted_mean(values, [float(weight) for weight in weights], values[0].device))
    per_sample = isinstance(first, list) or (isinstance(first, tuple) and all(isinstance(item, str) for item in first))
    if per_sample and all(map(_lists_samples, parts, sizes)):
        return _moved(type(first)(chain(*parts)), device)
    children = [its for its in map(_children, parts) if its is not None]
    if not children:
        if any(part != first for part in parts):
            raise _unlike(path, parts)
        return first
    if any(its.keys() != children[0].keys() for its in children):
        raise _unlike(path, [list(its) for its in children])
    joined = {k: join([its[k] for its in children], sizes, weights, device, f"{path}[{k!r}]") for k in children[0]}
    return _rebuilt(first, joined)


def _join_arrays(parts: Sequence[Any], weights: Sequence[Any], device: torch.device, path: str) -> Any:
    if len({(part.ndim, part.shape[1:]) for part in parts}) > 1:
        raise _unlike(path, [tuple(part.shape) for part in parts])
    first = parts[0]
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    device = first.device if first.is_cpu else device
    if first.ndim:
        return torch.cat([part.to(device) for part in parts])
    if first.is_floating_point():
        return weighted_mean(parts, weights, device).to(first.dtype)
    return torch.stack([part.to(device) for part in parts]).sum()


def _moved(data: Any, device: torch.device) -> Any:
    if isinstance(data, Tensor):
        return data if data.is_cpu else data.to(device)
    children = _children(data)
    return data if children is None else _rebuilt(data, {key: _moved(child, device) for key, child in children.items()})


def _unlike(path: str, found: Sequence[Any]) -> ValueError:
    return ValueError(
        f"strategy='stoke_dp' cannot join {path}, which is {' and '.join(map(repr, found))} for the parts of one "
        "batch. Return tensors with a row for each sample, means as floats, and counts as integer tensors."
    )
