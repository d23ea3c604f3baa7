"""`stoke_amp` and `stoke_bf16`: torch's autocast on fp32 weights."""

import torch

from stoke_lightning.optim.scaler import LossScaler
from stoke_lightning.precision.base import StokePrecision
from stoke_lightning.precision.cpu_autocast import UNSUPPORTED
from stoke_lightning.precision.scale_settings import loss_scale_value, scale_bounds
from stoke_lightning.utils.settings import checked, flag, integer, number


class StokeAMPPrecision(StokePrecision):
    """fp16 autocast with loss scaling, on CPU too.

    Args:
        init_scale: The first scale. By default 65536, or the nearest value within the bounds.
        growth_factor: Multiplies the scale after `growth_interval` clean steps.
        backoff_factor: Multiplies the scale after an overflow.
        growth_interval: Clean steps between growths.
        static_scale: A fixed scale, in place of the dynamic one. Steps that overflow are still skipped.
        min_scale: The least dynamic scale.
        max_scale: The greatest dynamic scale.
        log_scale: Log `loss_scale` on the Trainer's logging steps.
    """

    name = "stoke_amp"
    precision = "16-mixed"
    autocast_dtype = torch.float16
    cpu_fp32_operations = UNSUPPORTED

    @checked
    def __init__(
        self,
        *,
        init_scale: float | None = None,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        static_scale: float | None = None,
        min_scale: float | None = None,
        max_scale: float | None = None,
        log_scale: bool = False,
    ) -> None:
        super().__init__()
        self.log_scale = flag("log_scale", log_scale)
        least, most = scale_bounds("min_scale", min_scale, "max_scale", max_scale)
        self.scaler = LossScaler(
            growth_factor=number("growth_factor", growth_factor, "a finite number above 1", lambda x: 1 < x < 2**127),
            backoff_factor=number("backoff_factor", backoff_factor, "a number between 0 and 1", lambda x: 0 < x < 1),
            growth_interval=integer("growth_interval", growth_interval, 1, 2**31 - 1),
            min_scale=least,
            max_scale=most,
        )
        if static_scale is not None:
            if init_scale is not None or self.scaler != LossScaler():
                raise ValueError(
                    f"static_scale={static_scale!r} fixes the scale, so init_scale, growth_factor, backoff_factor, "
                    "growth_interval, min_scale and max_scale would have no effect. Pass one kind or the other."
                )
            self.scaler = LossScaler(loss_scale_value("static_scale", static_scale), dynamic=False)
        elif init_scale is not None:
            self.scaler.init_scale = first = loss_scale_value("init_scale", init_scale)
            if not (least or first) <= first <= (most or first):
                raise ValueError(
                    f"init_scale={init_scale!r} lies outside min_scale={min_scale!r} and max_scale={max_scale!r}. "
                    "Pass a value between them."
                )


class StokeBF16Precision(StokePrecision):
    """bf16 autocast. bf16 has fp32's range, so there is no loss scale."""

    name = "stoke_bf16"
    precision = "bf16-mixed"
    autocast_dtype = torch.bfloat16

    @checked
    def __init__(self) -> None:
        super().__init__()
