"""Lightning's `-true` precisions: one type for weights, inputs and arithmetic, with no masters and no loss scale."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal

from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import DoublePrecision, HalfPrecision

from stoke_lightning.modules.casting import Casting
from stoke_lightning.modules.quantized import packed_as_bytes
from stoke_lightning.precision.base import StokePrecision


class TruePrecision(StokePrecision):
    """Lightning's plugin of that name does the casting, and the shared step the rest."""

    casting = Casting(masters=False)

    def __init__(self, precision: Literal["64-true", "16-true", "bf16-true"]) -> None:
        super().__init__()
        self.name = self.precision = precision
        self._stock = DoublePrecision() if precision == "64-true" else HalfPrecision(precision)

    def prepare_module(self, module: LightningModule, checkpoint: Mapping[str, Any]) -> None:
        with packed_as_bytes(module):
            self._stock.convert_module(module)

    def tensor_init_context(self) -> AbstractContextManager[Any]:
        return self._stock.tensor_init_context()

    def module_init_context(self) -> AbstractContextManager[Any]:
        return self._stock.module_init_context()

    def forward_context(self) -> AbstractContextManager[Any]:
        return self._stock.forward_context()

    def convert_input(self, data: Any) -> Any:
        return self._stock.convert_input(data)
