"""What the engines share whose ranks hold flat pieces of tensors."""

from collections.abc import Iterable

import torch
from torch import Tensor

from stoke_lightning.core.shards import put_grad


class Places:
    """Where an engine expects each weight. `RNN.flatten_parameters` and assignments to `.data` move it elsewhere."""

    def __init__(self, params: Iterable[Tensor]) -> None:
        self._places = {param: param.data for param in params if param.numel()}

    @torch.no_grad()
    def put_back(self) -> None:
        for param, place in self._places.items():
            if param.data_ptr() != place.data_ptr():
                param.data = place.copy_(param)


class GradientPieces:
    """Puts reduced pieces on the user's parameters.

    Some engines hand out views of a buffer that the next backward overwrites. Copying them right away would double
    the gradients' memory, so that is done only for those that outlive `zero_grad`, or if the user may keep them.
    """

    def __init__(self, *, borrowed: bool, kept_by_user: bool) -> None:
        self._borrowed, self._kept_by_user = borrowed, kept_by_user
        self._views: list[Tensor] = []

    def before_backward(self) -> None:
        for param in self._views:
            if param.grad is not None:
                param.grad.data = param.grad.clone()
        self._views = []

    def add(self, param: Tensor, piece: Tensor) -> None:
        if param.grad is not None:
            param.grad.add_(piece.to(param.grad.device))
        elif self._borrowed and self._kept_by_user:
            put_grad(param, piece.clone())
        else:
            put_grad(param, piece.detach())
            if self._borrowed:
                self._views.append(param)
