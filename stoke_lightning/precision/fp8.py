"""`stoke_fp8`: the matrix products of large linear layers in float8, on fp32 weights."""

import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn

from stoke_lightning.modules.names import plain_name
from stoke_lightning.precision.base import StokePrecision
from stoke_lightning.utils.overrides import overriding
from stoke_lightning.utils.patterns import Patterns
from stoke_lightning.utils.settings import checked, choice, flag, integer

# The float8 kernels take only sides that are multiples of this.
_ALIGNMENT = 16


class StokeFP8Precision(StokePrecision):
    """torchao's float8 training for large `nn.Linear` layers, and bf16 autocast for the rest.

    Args:
        recipe: torchao's: "rowwise", "rowwise_with_gw_hp", which computes weight gradients in high precision, or
            "tensorwise", whose result depends on how the batch is split over ranks.
        min_features: Skip a layer with fewer inputs or outputs, since its casts cost more than its product saves.
        exclude: Skip the layers whose names match these patterns, such as "*.lm_head".
        autocast: With False, all else runs in fp32.
        emulate: Round to float8 and multiply in fp32. It runs on any device, and is slow.
    """

    name = "stoke_fp8"

    @checked
    def __init__(
        self,
        recipe: str = "rowwise",
        *,
        min_features: int = 1024,
        exclude: str | Sequence[str] = (),
        autocast: bool = True,
        emulate: bool = False,
    ) -> None:
        super().__init__()
        self.recipe = choice("recipe", recipe, ("rowwise", "rowwise_with_gw_hp", "tensorwise"))
        self.min_features = integer("min_features", min_features, 1)
        self.exclude = Patterns("exclude", exclude)
        self.emulate = flag("emulate", emulate)
        if flag("autocast", autocast):
            self.precision, self.autocast_dtype = "bf16-mixed", torch.bfloat16

    def obstacle(self, device: torch.device) -> str | None:
        if not (self.emulate or _has_float8(device)):
            return (
                f"needs a GPU with float8 (NVIDIA's from compute capability 8.9, AMD's from MI300), which {device} is "
                "not. Pass precision='stoke_bf16', or StokeFP8Precision(emulate=True) to try its rounding."
            )
        if importlib.util.find_spec("torchao") is None:
            return 'needs torchao. Install it with: pip install "stoke-lightning[fp8]"'
        return None

    def prepare_module(self, module: LightningModule, checkpoint: Mapping[str, Any]) -> None:
        from stoke_lightning.precision.float8_linear import Float8Forward, Float8Product

        super().prepare_module(module, checkpoint)
        product = Float8Product(self.recipe, self.emulate)
        for layer in self._choose_layers(module):
            forward = Float8Forward(layer, product, follows_autocast=self.autocast_dtype is not None)
            self.run.until_teardown.enter_context(overriding(layer, forward=forward))

    def _choose_layers(self, module: nn.Module) -> list[nn.Linear]:
        linear = {plain_name(name): layer for name, layer in module.named_modules() if isinstance(layer, nn.Linear)}
        excluded = self.exclude.select(linear)
        chosen = [layer for name, layer in linear.items() if name not in excluded and self._gains(layer)]
        if not chosen:
            raise ValueError(
                "precision='stoke_fp8' would change nothing: the module has no plain `nn.Linear` outside `exclude` "
                f"whose sides are multiples of {_ALIGNMENT} and at least min_features={self.min_features}. Pass "
                "precision='stoke_bf16', or StokeFP8Precision with a lower min_features."
            )
        return chosen

    def _gains(self, layer: nn.Linear) -> bool:
        """Attention never calls its output layer, and a layer with another `forward` computes something else."""
        is_called = not isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear)
        is_plain = getattr(layer.forward, "__func__", None) is nn.Linear.forward
        sides = layer.in_features, layer.out_features
        return is_called and is_plain and all(side >= self.min_features and side % _ALIGNMENT == 0 for side in sides)


def _has_float8(device: torch.device) -> bool:
    least = (9, 4) if torch.version.hip else (8, 9)
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= least
