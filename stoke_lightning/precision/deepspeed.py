"""`stoke_deepspeed` and `stoke_deepspeed_bf16`: half-precision weights with fp32 masters, as DeepSpeed trains."""

from collections.abc import Mapping
from typing import Any

import torch

from stoke_lightning.modules.casting import Casting
from stoke_lightning.optim.scaler import LossScaler
from stoke_lightning.precision.base import StokePrecision
from stoke_lightning.precision.scale_settings import loss_scale_value
from stoke_lightning.utils.settings import checked, flag, integer, number


class StokeDeepSpeedPrecision(StokePrecision):
    """fp16 weights, fp32 masters and loss scaling. The settings have the names of DeepSpeed's `fp16` section.

    Args:
        loss_scale: A fixed scale. By default, or with 0, it is dynamic.
        initial_scale_power: The first dynamic scale is 2 to this power. By default 16.
        loss_scale_window: Clean steps between doublings. By default 1000.
        hysteresis: The scale halves from this overflow on, counted from its last doubling. By default 1.
        min_loss_scale: The least dynamic scale. By default 1.
        log_scale: Log `loss_scale` on the Trainer's logging steps.
    """

    name = "stoke_deepspeed"
    precision = "16-mixed"
    casting = Casting(torch.float16, keep_batchnorm=True, outputs=torch.float32)

    @checked
    def __init__(
        self,
        *,
        loss_scale: float | None = None,
        initial_scale_power: int | None = None,
        loss_scale_window: int | None = None,
        hysteresis: int | None = None,
        min_loss_scale: float | None = None,
        log_scale: bool = False,
    ) -> None:
        super().__init__()
        self.log_scale = flag("log_scale", log_scale)
        self._given: dict[str, Any] = {}
        if loss_scale is not None:
            dynamic = number("loss_scale", loss_scale, "a number from 0 up", lambda x: x >= 0) == 0
            self._given["loss_scale"] = 0 if dynamic else loss_scale_value("loss_scale", loss_scale, also="0 or ")
        if min_loss_scale is not None:
            self._given["min_loss_scale"] = loss_scale_value("min_loss_scale", min_loss_scale)
        for name, value, least, most in (
            ("initial_scale_power", initial_scale_power, 0, 127),
            ("loss_scale_window", loss_scale_window, 1, 2**31 - 1),
            ("hysteresis", hysteresis, 1, 2**31 - 1),
        ):
            if value is not None:
                self._given[name] = integer(name, value, least, most)
        if self._given.get("loss_scale") and len(self._given) > 1:
            raise ValueError(
                f"loss_scale={loss_scale!r} fixes the scale, so the settings of a dynamic one would have no effect. "
                "Pass one kind or the other."
            )
        self.take_config({})

    def take_config(self, section: Mapping[str, Any]) -> None:
        """Add the `fp16` section of a DeepSpeed config."""
        for key, value in section.items():
            if self._given.setdefault(key, value) != value:
                raise ValueError(
                    f"The DeepSpeed config has fp16.{key}={value!r}, and the precision {self._given[key]!r}. Give one."
                )
        given = self._given
        if given.get("loss_scale"):
            self.scaler = LossScaler(given["loss_scale"], dynamic=False)
        else:
            self.scaler = LossScaler(
                2.0 ** given.get("initial_scale_power", 16),
                growth_interval=given.get("loss_scale_window", 1000),
                min_scale=given.get("min_loss_scale", 1.0) or None,
                hysteresis=given.get("hysteresis", 1),
            )


class StokeDeepSpeedBF16Precision(StokePrecision):
    """bf16 weights and fp32 masters. bf16 has fp32's range, so there is no loss scale."""

    name = "stoke_deepspeed_bf16"
    precision = "bf16-mixed"
    casting = Casting(torch.bfloat16, keep_batchnorm=True, outputs=torch.float32)

    @checked
    def __init__(self) -> None:
        super().__init__()
