"""The share of the devices' peak that goes into the model's forward and backward passes."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule, Trainer

from stoke_lightning.callbacks.common import Printer
from stoke_lightning.callbacks.profiling.rate import TimesTraining, untimed
from stoke_lightning.precision.base import product_type
from stoke_lightning.strategies.base import StokeStrategy
from stoke_lightning.trainer.patches import Patch
from stoke_lightning.trainer.ranks.groups import ranks_per_batch
from stoke_lightning.utils.overrides import within
from stoke_lightning.utils.settings import checked, choice, positive

if TYPE_CHECKING:
    from stoke_lightning.callbacks.profiling.flop_count import FlopCount

_SOURCES = {"given": "as given", "table": "from Lightning's table", "measured": "measured"}


class FlopUtilization(TimesTraining):
    """Counts the FLOPs of the first training batch, and logs the job's FLOP/s and their share of the peak.

    Args:
        peak_flops: One device's FLOP/s, or "table" for Lightning's table of GPUs, or "measure" to time matrix
            products. "auto" takes the table where it lists the device, and measures elsewhere.
        flops_per_sample: Forward and backward, for a model whose kernels torch cannot count. Nothing is counted then.
        every_n_steps: By default the Trainer's `log_every_n_steps`. It also reports when training ends.
        warmup_batches: The first batches of a fit, which are counted and compiled, are not timed.
        batch_size_fn: Gives the samples in one rank's batch, as a number or a 0-d tensor. By default the length of
            its first tensor.
        prog_bar: Show the utilization in the progress bar too.
        ranks: Where to print the count and the peak: a rank, a list of ranks (which may be empty) or "all".
    """

    worker_results = ("flops_per_sample", "flops_per_sec", "flop_utilization", "peak_flops", "peak_source", "_seconds")

    @checked
    def __init__(
        self,
        peak_flops: float | str = "auto",
        *,
        flops_per_sample: float | None = None,
        every_n_steps: int | None = None,
        warmup_batches: int = 2,
        batch_size_fn: Callable[[Any], Any] | None = None,
        prog_bar: bool = False,
        ranks: int | Sequence[int] | str = 0,
    ) -> None:
        self._peak_setting = _peak_setting(peak_flops)
        self._given_count = None if flops_per_sample is None else positive("flops_per_sample", flops_per_sample)
        super().__init__(every_n_steps, warmup_batches, batch_size_fn, prog_bar)
        self._print = Printer(ranks)
        self._count: FlopCount | None = None
        self._until_counted = ExitStack()

    def _reset(self) -> None:
        super()._reset()
        # As of the latest report. The peak is that of all ranks together.
        self.flops_per_sample: float | None = self._given_count
        self.flops_per_sec: float | None = None
        self.flop_utilization: float | None = None
        self.peak_flops: float | None = None
        self.peak_source: str | None = None
        self._seconds = 0.0
        # The FLOPs and the samples of this rank's counted batch, and its devices' peak.
        self._own: list[float] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._print.check(trainer)
        super().on_train_start(trainer, pl_module)
        self._until_end.enter_context(self._until_counted)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._own or self._given_count is not None:
            return
        from stoke_lightning.callbacks.profiling.flop_count import FlopCount

        self._until_counted.close()  # a batch that ends the epoch has no end hook
        self._count = count = FlopCount()
        self._until_counted.callback(setattr, self, "_count", None)
        Patch.TRAINING_STEP.on(trainer.strategy, within(count.in_model), self._until_counted)
        Patch.BACKWARD.on(trainer.strategy, within(count.in_model), self._until_counted)
        Patch.OPTIMIZER_STEP.on(trainer.precision_plugin, within(count.in_optimizer), self._until_counted)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        count = self._count
        self._until_counted.close()
        # A batch that was skipped had no backward pass, so the next one is counted.
        if not self._own and batch is not None and (outputs or not pl_module.automatic_optimization):
            with untimed(trainer):
                self._take(trainer, count, float(self._size(batch)) / ranks_per_batch(trainer))
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def _take(self, trainer: Trainer, count: "FlopCount | None", samples: float) -> None:
        if not samples:
            return
        flops, dtype = (self._given_count or 0) * samples, product_type(str(trainer.precision))
        if count is not None:
            flops, dtype = count.by_dtype.total(), max(count.by_dtype, key=count.by_dtype.__getitem__, default=dtype)
            if trainer.is_global_zero and (count.uncounted or not flops):
                missing = ", ".join(sorted(count.uncounted)) or "any operation of this model"
                warnings.warn(
                    f"FlopUtilization reports too little: torch has no FLOP formula for {missing}. Pass "
                    "flops_per_sample.",
                    stacklevel=2,
                )
        peak, self.peak_source = self._find_peak(trainer.strategy.root_device, dtype)
        devices = len(trainer.strategy.own_devices) if isinstance(trainer.strategy, StokeStrategy) else 1
        self._own = [flops, samples, peak * devices]
        summary = f"FLOPs: {flops / samples:.4g} a sample. Peak: {peak:.4g} a second for each device"
        self._print(trainer, [f"{summary} in {str(dtype).removeprefix('torch.')}, {_SOURCES[self.peak_source]}."])

    def _find_peak(self, device: torch.device, dtype: torch.dtype) -> tuple[float, str]:
        from stoke_lightning.callbacks.profiling.flop_count import listed_peak, measured_peak

        if not isinstance(self._peak_setting, str):
            return self._peak_setting, "given"
        if self._peak_setting != "measure" and (listed := listed_peak(device, dtype)):
            return listed, "table"
        if self._peak_setting == "table":
            name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
            raise ValueError(
                f"peak_flops='table', and Lightning's table has no entry for {name} in {dtype}. Pass the device's "
                "FLOP/s, or 'measure'."
            )
        return measured_peak(device, dtype), "measured"

    def _own_values(self) -> list[float]:
        return [*self._own, 0.0] if self._own else [0.0, 0.0, 0.0, 1.0]

    def _metrics(self, samples: float, seconds: float, sums: list[float]) -> dict[str, float]:
        flops, counted_samples, peak, ranks_without_count = sums
        if ranks_without_count:
            return {}
        self.flops_per_sample, self.peak_flops, self._seconds = flops / counted_samples, peak, seconds
        self.flops_per_sec = self.flops_per_sample * samples / seconds
        self.flop_utilization = 100 * self.flops_per_sec / peak
        return {"flops/utilization": self.flop_utilization, "flops/per_sec": self.flops_per_sec}

    @property
    def perf_metrics(self) -> dict[str, Any]:
        if self.flops_per_sec is None or self.peak_flops is None:
            return {}
        return {
            "total_flops": self.flops_per_sec * self._seconds,
            "available_flops": self.peak_flops * self._seconds,
            **{name: getattr(self, name) for name in ("flops_per_sample", "peak_flops", "peak_source")},
        }


def _peak_setting(value: Any) -> float | str:
    try:
        if isinstance(value, str) and value.strip().isalpha():
            return choice("peak_flops", value, ("auto", "table", "measure"))
        return positive("peak_flops", value)
    except ValueError:
        raise ValueError(
            f"peak_flops={value!r} is not valid: pass one device's FLOP/s, such as 989e12, or 'auto', 'table' or "
            "'measure'."
        ) from None
