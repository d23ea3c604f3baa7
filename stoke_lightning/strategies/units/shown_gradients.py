"""Lightning clears gradients between forward and backward, when `layer.weight` in the root is a gathered copy."""

import warnings
from collections.abc import Mapping

from torch import Tensor

from stoke_lightning.core.shards import put_grad


class ShownGradients:
    """Puts each parameter's `.grad` on its copy for that time, so that what a hook does to it is not lost."""

    def __init__(self) -> None:
        self._shown: list[tuple[Tensor, Tensor, Tensor | None]] = []
        warnings.filterwarnings("ignore", "The .grad attribute of a Tensor that is not a leaf", module=__name__)

    def show(self, weights: Mapping[Tensor, Tensor]) -> None:
        for param, weight in weights.items():
            if param.grad is not None:
                put_grad(weight, param.grad)
                self._shown.append((param, weight, weight.grad))

    def take_back(self) -> None:
        for param, weight, shown in self._shown:
            if weight.grad is None:
                param.grad = None
            elif weight.grad is not shown:
                put_grad(param, weight.grad)
            weight.grad = None
        self._shown = []
