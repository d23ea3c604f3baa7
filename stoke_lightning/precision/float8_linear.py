"""A float8 `forward` for a plain `nn.Linear`. torchao's own conversion replaces the layer, and so loses its hooks."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchao.float8 import Float8LinearConfig
from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args


class Float8Product:
    def __init__(self, recipe: str, emulate: bool) -> None:
        # The weight's gradient sums over the rows of the batch, whose number the kernel needs padded.
        self._config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=emulate, pad_inner_dim=True)
        self._kernels = Float8Linear(1, 1, device="meta", config=self._config).linear_mm_config

    def __call__(self, inputs: Tensor, weight: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        with torch.autocast(inputs.device.type, enabled=False):
            product = matmul_with_hp_or_float8_args.apply(rows, weight.t(), self._kernels, self._config)
        # torchao returns a view, which autograd would not let an in-place activation change.
        result: Tensor = torch.ops.aten._unsafe_view(product, (*inputs.shape[:-1], product.shape[-1]))
        return result


class Float8Forward:
    """Following autocast leaves alone what the user keeps in fp32, such as a router, and calls outside the steps."""

    def __init__(self, layer: nn.Linear, product: Float8Product, *, follows_autocast: bool) -> None:
        self._layer, self._product, self._follows_autocast = layer, product, follows_autocast

    def __call__(self, input: Tensor) -> Tensor:
        layer, device_type = self._layer, input.device.type
        in_autocast = torch.is_autocast_enabled(device_type)
        if not input.numel() or (self._follows_autocast and not in_autocast):  # no rows, so no scale
            return nn.Linear.forward(layer, input)
        output = self._product(input.to(torch.get_autocast_dtype(device_type)) if in_autocast else input, layer.weight)
        return output if layer.bias is None else output + layer.bias.to(output.dtype)

    def __reduce__(self) -> Any:
        """A copy of the layer outlives the run, so it is plain."""
        return partial, (nn.Linear.forward, self._layer)
