"""Norms, sums and the like of whole tensors: each rank reduces its shards, and one collective joins the results."""

import math
from typing import Any

import torch
from torch import Tensor

from stoke_lightning.sharding.ops.calls import Call
from stoke_lightning.sharding.ops.elementwise import base_name

_NORMS = ("linalg_vector_norm", "norm")
_JOINS: dict[str, Any] = {
    **dict.fromkeys(("sum", "mean", "count_nonzero"), torch.sum),
    **dict.fromkeys(("max", "amax", "any"), torch.amax),
    **dict.fromkeys(("min", "amin", "all"), torch.amin),
}
_MOST_DIMENSIONS = 8


def is_reduction(op: Any) -> bool:
    return op.namespace == "aten" and base_name(op) in (*_NORMS, *_JOINS) and len(op._schema.returns) == 1


def reduce(call: Call) -> Any:
    """NotImplemented unless every result is one number, and all ranks are here."""
    views, name = call.views, base_name(call.op)
    first, ledger = views[0], views[0].value.ledger
    if call.written or ledger.closed or len(views) < len(call.tensors):
        return NotImplemented
    if len(views) > 1 and not isinstance(call.args[0], list):
        return NotImplemented
    if not all(v.covers and v.numel() and v.dtype == first.dtype and v.ndim <= _MOST_DIMENSIONS for v in views):
        return NotImplemented
    # Run the operator on a small sample, to learn the result's type and shape and whether it is a full reduction.
    sample, listed = torch.ones((2,) * first.ndim, dtype=first.dtype, device="cpu"), isinstance(call.args[0], list)
    like = call.op([sample] if listed else sample, *call.args[1:], **call.kwargs)
    like = like[0] if listed else like
    if like.numel() > 1 or any(v.value.lost for v in views) or not ledger.together(f"reduce {call.key()}"):
        return NotImplemented

    order = 2 if name not in _NORMS or len(call.args) < 2 or call.args[1] is None else call.args[1]
    # In half precision, the parts would be rounded before they are joined.
    is_float = like.is_floating_point() or like.is_complex()
    dtype = torch.promote_types(like.dtype, torch.float32) if is_float else torch.int64
    nothing = torch.full((), _neutral(name, order, dtype), dtype=dtype, device=ledger.ranks.device)
    shards = [view.value.local for view in views]
    counted = [bool(view.value.local.numel()) and view.value.layout.counts_on(ledger.ranks.rank) for view in views]
    parts = iter(_parts(name, order, [shard for shard, counts in zip(shards, counted, strict=True) if counts], dtype))
    with torch.inference_mode(False):
        own = torch.stack([next(parts).to(nothing) if counts else nothing for counts in counted])
        rows = ledger.ranks.all_gather(own).view(-1, len(views))
    is_norm = name in _NORMS and order != 0
    joined: Any = torch.linalg.vector_norm(rows, order, 0) if is_norm else _JOINS.get(name, torch.sum)(rows, 0)
    joined = (joined / first.numel() if name == "mean" else joined).to(like.dtype)
    return torch.ops.aten.unbind_copy(joined) if listed else joined.reshape(like.shape)


def _parts(name: str, order: float, shards: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    if name in _NORMS:
        wide = None if not shards or shards[0].is_complex() else torch.promote_types(shards[0].dtype, dtype)
        return list(torch._foreach_norm(shards, order, dtype=wide)) if shards else []
    if name in ("sum", "mean"):
        return [shard.sum(dtype=dtype) for shard in shards]
    return [getattr(torch, name)(shard) for shard in shards]


def _neutral(name: str, order: float, dtype: torch.dtype) -> float:
    """The identity element, which a rank sends if it has nothing to contribute."""
    greatest = math.inf if dtype.is_floating_point else torch.iinfo(torch.int64).max
    if name in ("min", "amin", "all") or (name in _NORMS and order < 0):
        return greatest
    return -greatest if name in ("max", "amax") else 0
