"""The `forward` of a block whose work the ranks of a group share."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from stoke_lightning.distributed.mesh import Mesh
from stoke_lightning.engines.mesh.attention import SplitAttention
from stoke_lightning.engines.mesh.linear import SlicedLayers, Slices
from stoke_lightning.engines.mesh.randomness import RandomNumbers
from stoke_lightning.engines.mesh.sequence import Arguments, Cuts, call_in_parts
from stoke_lightning.engines.mesh.styles import Style
from stoke_lightning.engines.units.recomputing import checkpointed
from stoke_lightning.modules.forwards import replace_forward


class SplitBlock:
    def __init__(self, mesh: Mesh, device: torch.device, slices: Slices, *, recomputes: bool = False) -> None:
        self._mesh, self._device, self._recomputes = mesh, device, recomputes
        self._layers = SlicedLayers(mesh.tensor, slices)

    def slice_layers(self, styles: Mapping[nn.Module, Style], until: ExitStack) -> None:
        def sliced(layer: nn.Module, style: Style) -> Callable[..., Any]:
            return lambda original, input: self._layers.forward(layer, style, original, input)

        for layer, style in styles.items():
            replace_forward(layer, sliced(layer, style), until)

    def call(self, forward: Callable[..., Any], arguments: Arguments, cuts: Cuts | None) -> Any:
        """Without `cuts`, every rank has the whole sequence."""
        if cuts is None:
            return arguments.call(self.on_parts(forward, None), {})
        assert arguments.hidden is not None
        on_parts = partial(self.on_parts, forward, shape=arguments.tensors[arguments.hidden].shape, dim=cuts.dim)
        return call_in_parts(self._mesh.context, cuts, arguments, on_parts)

    def on_parts(
        self, forward: Callable[..., Any], sizes: Sequence[int] | None, shape: Sequence[int] = (), dim: int = 0
    ) -> Callable[..., Any]:
        """Checkpointing lies within the split, so that a rank keeps only its part of the input."""

        def run(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as stack:
                stack.callback(self._layers.forget)
                if sizes is not None:
                    numbers = RandomNumbers(self._mesh.context.place, self._device, shape, dim)
                    stack.enter_context(numbers.applied())
                    stack.enter_context(SplitAttention(self._mesh.context, sizes, numbers).applied())
                return forward(*args, **kwargs)

        return partial(checkpointed, run) if self._recomputes else run
