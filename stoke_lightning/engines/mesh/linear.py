"""Tensor parallelism: a linear layer that computes with this rank's slice of its weight."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stoke_lightning.distributed.mesh import Axis
from stoke_lightning.engines.mesh.collectives import Join, Share, Split, Sum
from stoke_lightning.engines.mesh.styles import Style
from stoke_lightning.utils.overrides import overriding

# Gives this rank's slice of each sliced parameter, or None while the layers have whole weights.
Slices = Callable[[], Mapping[Tensor, Tensor] | None]


class SlicedLayers:
    """Those of one block."""

    def __init__(self, axis: Axis, slices: Slices) -> None:
        self._axis, self._slices = axis, slices
        # The last input of a column layer. The next ones often have it too, and one all-reduce then serves them all.
        self._shared: tuple[Tensor, int, Tensor] | None = None

    def forget(self) -> None:
        self._shared = None

    @torch.compiler.disable
    def forward(self, layer: nn.Module, style: Style, original: Callable[..., Tensor], input: Tensor) -> Tensor:
        """The layer's own `forward` runs, so that casts and float8 apply."""
        if (slices := self._slices()) is None:
            return original(input)
        axis, params = self._axis, layer._parameters
        own: dict[str, Any] = {name: slices[param] for name, param in params.items() if param in slices}  # type: ignore[index]
        if style.is_column:
            with overriding(layer, **own):
                output = original(self._share(input))
            return Join.apply(output, axis, -1, [output.shape[-1]] * axis.size, 1) if style.is_closed else output
        if style.is_closed:
            input = Split.apply(input, axis, -1, [input.shape[-1] // axis.size] * axis.size, 1)
        self.forget()
        with overriding(layer, **own, bias=None):
            output = Sum.apply(original(input), axis, 1)
        bias: Any = layer.bias
        return output if bias is None else output.add_(bias.to(output.dtype))

    def _share(self, input: Tensor) -> Tensor:
        if not (input.requires_grad and torch.is_grad_enabled()):
            return input
        if self._shared is None or self._shared[0] is not input or self._shared[1] != input._version:
            self._shared = input, input._version, Share.apply(input, self._axis, 1)
        return self._shared[2]
