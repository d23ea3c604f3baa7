"""`stoke_apex*`: APEX's opt levels on native torch. NVIDIA removed `apex.amp`, and it never ran on CPU."""

from typing import Any, NamedTuple

import torch

from stoke_lightning.modules.casting import Casting
from stoke_lightning.optim.scaler import LossScaler
from stoke_lightning.precision.base import StokePrecision
from stoke_lightning.precision.cpu_autocast import SENSITIVE, UNSUPPORTED
from stoke_lightning.precision.scale_settings import loss_scale_value, scale_bounds
from stoke_lightning.utils.settings import checked, choice, flag, optional_dtype


class _Level(NamedTuple):
    half_weights: bool
    keep_batchnorm_fp32: bool
    master_weights: bool
    loss_scale: float | str | None


_LEVELS = {
    "O0": _Level(False, False, False, None),
    "O1": _Level(False, False, False, "dynamic"),
    "O2": _Level(True, True, True, "dynamic"),
    "O3": _Level(True, False, False, 1.0),
}
_MAX_LOSS_SCALE = 2.0**24
_OUTPUT_TYPES = ("float16", "bfloat16", "float32", "float64")


class StokeApexPrecision(StokePrecision):
    """APEX's opt levels. A setting that is given overrides the level's.

    Args:
        opt_level: O0 (fp32), O1 (casts for each operation), O2 (fp16 weights, fp32 masters) or O3 (fp16 only).
        keep_batchnorm_fp32: At O2 and O3, leave BatchNorm layers in fp32.
        master_weights: At O2 and O3, let the optimizer update fp32 copies of the weights.
        loss_scale: "dynamic", or a fixed scale. Steps that overflow are skipped with either.
        cast_model_outputs: The type of what the model returns, such as "float32".
        min_loss_scale: The least dynamic scale.
        max_loss_scale: The greatest dynamic scale.
        scaler_per_loss: Give the n-th `manual_backward` of each batch a dynamic scale of its own.
        log_scale: Log `loss_scale` on the Trainer's logging steps.
    """

    @checked
    def __init__(
        self,
        opt_level: str = "O1",
        *,
        keep_batchnorm_fp32: bool | str | None = None,
        master_weights: bool | str | None = None,
        loss_scale: float | str | None = None,
        cast_model_outputs: str | torch.dtype | None = None,
        min_loss_scale: float | None = None,
        max_loss_scale: float = _MAX_LOSS_SCALE,
        scaler_per_loss: bool = False,
        log_scale: bool = False,
    ) -> None:
        super().__init__()
        self.opt_level = choice("opt_level", opt_level, _LEVELS)
        self.name = f"stoke_apex_{self.opt_level.lower()}"
        self.precision = "32-true" if self.opt_level == "O0" else "16-true" if self.opt_level == "O3" else "16-mixed"
        if self.opt_level == "O1":
            self.autocast_dtype, self.cpu_fp32_operations = torch.float16, (*UNSUPPORTED, *SENSITIVE)
        level = _LEVELS[self.opt_level]

        outputs = optional_dtype("cast_model_outputs", cast_model_outputs, _OUTPUT_TYPES)
        masters = self._weight_setting("master_weights", master_weights) or not level.half_weights
        self.casting = Casting(
            weights=torch.float16 if level.half_weights else None,
            masters=masters,
            rounds_all=not masters,
            keep_batchnorm=self._weight_setting("keep_batchnorm_fp32", keep_batchnorm_fp32),
            outputs=outputs or (torch.float32 if level.half_weights else None),
        )

        least, most = scale_bounds("min_loss_scale", min_loss_scale, "max_loss_scale", max_loss_scale)
        per_loss = flag("scaler_per_loss", scaler_per_loss)
        scale = level.loss_scale if loss_scale is None else loss_scale
        if isinstance(scale, str) and scale.strip().lower() == "dynamic":
            self.scaler = LossScaler(min_scale=least, max_scale=most, per_loss=per_loss)
        elif least is not None or most != _MAX_LOSS_SCALE or per_loss:
            raise ValueError(
                "min_loss_scale, max_loss_scale and scaler_per_loss need a dynamic scale, and "
                f"opt_level={self.opt_level!r} with loss_scale={loss_scale!r} has none. Pass loss_scale='dynamic'."
            )
        elif scale is not None:
            self.scaler = LossScaler(loss_scale_value("loss_scale", scale, also="'dynamic' or "), dynamic=False)

        self.log_scale = flag("log_scale", log_scale)
        if self.log_scale and self.scaler is None:
            raise ValueError("log_scale=True has nothing to log at opt_level='O0'. Pass a loss_scale, or leave it out.")

    def _weight_setting(self, name: str, value: Any) -> bool:
        level = _LEVELS[self.opt_level]
        if value is None:
            return getattr(level, name)
        if not level.half_weights:
            raise ValueError(
                f"{name}={value!r} has no meaning at opt_level={self.opt_level!r}, whose weights are fp32 already. "
                "Leave it out, or use opt_level='O2'."
            )
        return flag(name, value)
