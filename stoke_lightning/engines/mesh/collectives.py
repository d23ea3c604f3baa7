"""Autograd nodes between what every rank of a group has alike and what each has a part of.

The ranks compute the same loss, so the gradient of a tensor that they have alike is alike too. Each backward is
another of these nodes, which gives second derivatives.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stoke_lightning.distributed.mesh import Axis


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor


class Share(torch.autograd.Function):
    """Each rank is about to use the whole tensor for its part, so the gradient is their sum, times `factor`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: Axis, factor: float) -> Tensor:
        ctx.arguments = axis, factor
        return tensor.detach()  # not a view, so it may be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        axis, factor = ctx.arguments
        return _scaled(Sum.apply(grad, axis, 1 / factor), factor), None, None


class Sum(torch.autograd.Function):
    """The sum of the ranks' tensors. Each gets its gradient times `factor`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: Axis, factor: float) -> Tensor:
        ctx.arguments = axis, factor
        return axis.sum(tensor.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        axis, factor = ctx.arguments
        return _scaled(Share.apply(grad, axis, 1 / factor), factor), None, None


class Split(torch.autograd.Function):
    """This rank's part along `dim`, as a copy, so that the whole can be freed. The gradient is times `factor`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: Axis, dim: int, sizes: Sequence[int], factor: float) -> Tensor:
        ctx.arguments = axis, dim, sizes, factor
        return tensor.split([*sizes], dim)[axis.place].clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *place, factor = ctx.arguments
        return Join.apply(_scaled(grad, factor), *place, 1 / factor), None, None, None, None


class Join(torch.autograd.Function):
    """The ranks' parts, which have these sizes along `dim`, joined. The gradient is times `factor`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: Axis, dim: int, sizes: Sequence[int], factor: float) -> Tensor:
        ctx.arguments = axis, dim, sizes, factor
        shape = [*tensor.shape]
        shape[dim] = max(sizes)
        parts = tensor.new_empty(axis.size, *shape).unbind()
        own = parts[axis.place].zero_() if tensor.shape[dim] < shape[dim] else parts[axis.place]
        own.narrow(dim, 0, tensor.shape[dim]).copy_(tensor)
        dist.all_gather([*parts], own, group=axis.group)
        return torch.cat([part.narrow(dim, 0, size) for part, size in zip(parts, sizes, strict=True)], dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *place, factor = ctx.arguments
        return _scaled(Split.apply(grad, *place, 1 / factor), factor), None, None, None, None


class Exchange(torch.autograd.Function):
    """An all-to-all: each rank is sent `sent[rank]` of these rows, and `received[rank]` come from it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, axis: Axis, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        ctx.arguments = axis, received, sent
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), [*received], [*sent], group=axis.group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return Exchange.apply(grad, *ctx.arguments), None, None, None


def depends_on_a_part(loss: Tensor, axis: Axis, starts: Sequence[Any], opaque: Sequence[str] = ()) -> bool:
    """Whether a way leads to it from one of those functions on this axis, on which the ranks' parts are never joined.

    `opaque` names the nodes that may join them unseen.
    """
    opening, closing = (tuple(function._backward_cls for function in each) for each in (starts, (Join, Sum)))
    waiting: list[Any] = [loss.grad_fn]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) in seen or node.name() in opaque:
            continue
        seen.add(node)
        if not isinstance(node, opening + closing) or node.arguments[0] is not axis:
            waiting.extend(before for before, _ in node.next_functions)
        elif isinstance(node, opening):
            return True
    return False
