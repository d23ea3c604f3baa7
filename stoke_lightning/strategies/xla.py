"""`stoke_xla`: one process that records its operations, and has XLA run them on one device or split over several."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.strategies import SingleDeviceXLAStrategy
from torch import Tensor

from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.base import Engine
from stoke_lightning.engines.xla import runtime
from stoke_lightning.engines.xla.engine import XLAEngine
from stoke_lightning.engines.xla.moving import move_module, on_host, split_batch
from stoke_lightning.engines.xla.normalising import correct_norms
from stoke_lightning.modules.casting import refuse_overlapping_parameters
from stoke_lightning.precision.base import StokePrecision
from stoke_lightning.strategies.checks import parse_step_options, require
from stoke_lightning.strategies.families.one_process import OneProcessStrategy
from stoke_lightning.strategies.launch.xla_accelerator import XLAHostAccelerator, choose_accelerator
from stoke_lightning.trainer import internals
from stoke_lightning.trainer.callbacks import averages_weights
from stoke_lightning.utils.settings import checked

# By name, since callbacks import strategies.
_REFUSED_CALLBACKS = {
    "WeightCompression": "it tells edits from rounding by rounding twice, and two compiled graphs need not round "
    "alike. Use strategy='stoke_single' or 'stoke_ddp'.",
    "FlopUtilization": "it measures against one CPU or CUDA device. Use RateProfiler.",
    "OpProfiler": "it would time the recording of operations, not their run. Use Lightning's XLAProfiler.",
}


def _refusal(callback: Callback) -> str | None:
    ours = (cls.__name__ for cls in type(callback).__mro__ if cls.__module__.startswith("stoke_lightning."))
    return next((_REFUSED_CALLBACKS[name] for name in ours if name in _REFUSED_CALLBACKS), None)


class StokeXLAStrategy(OneProcessStrategy):
    """XLA's CPU devices or the TPUs of one machine. With several, each batch is split among them.

    Args:
        clip_norm_type: The order of the norm that `gradient_clip_val` limits; may be `inf`.
    """

    strategy_name = "stoke_xla"
    # So a half-precision module becomes fp32, frozen weights included.
    has_masters = False
    runs_4bit_layers = False
    wrap_order = ("place", "optimizer")

    @checked
    def __init__(self, *, clip_norm_type: float | str = 2.0) -> None:
        require("torch_xla", self.strategy_name, 'pip install "torch-xla==2.9.*" "torch==2.9.*"')
        super().__init__()
        self.step_options = parse_step_options(clip_norm_type, fuse_optimizer=False)  # the compiler fuses

    def make_engine(self, ranks: Ranks, module: LightningModule) -> Engine:
        return XLAEngine(ranks)

    # What it runs on and with

    def choose_accelerator(self, given: str | Accelerator) -> Accelerator:
        return choose_accelerator(given)

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[0] if self.parallel_devices else torch.device("xla", 0)

    @property
    def _kind(self) -> str:
        return "CPU" if isinstance(self.accelerator, XLAHostAccelerator) else "TPU"

    def check_devices(self) -> None:
        if self.num_nodes > 1:
            raise ValueError(
                f"strategy='stoke_xla' runs in one process, and the Trainer was given num_nodes={self.num_nodes}. "
                "Pass num_nodes=1, or Lightning's strategy='xla'."
            )

    def refuses(self, precision: StokePrecision) -> str | None:
        if precision.precision == "64-true" and self._kind == "TPU":
            return "TPUs have no fp64 arithmetic. Use precision='32-true', or accelerator='cpu'."
        casts = precision.casting.weights or precision.casting.outputs
        if precision.scaler or casts or precision.autocast_dtype == torch.float16:
            return "XLA runs without fp16, loss scaling, master weights and cast outputs. Use precision='stoke_bf16'."
        return None

    def refuses_callback(self, callback: Callback) -> str | None:
        if averages_weights(callback):
            return "its copy of the module loses its ties on the way to XLA. Use stoke_lightning.callbacks.WeightEMA."
        return _refusal(callback)

    # A run

    def start_run(self, trainer: Trainer) -> None:
        for callback in internals.callbacks_of(trainer):  # the base class asks only before a fit
            if reason := _refusal(callback):
                raise ValueError(f"{type(callback).__name__} cannot run under {self.strategy_name!r}: {reason}")
        super().start_run(trainer)

    def setup_environment(self) -> None:
        runtime.start(self._kind, self.parallel_devices)
        super().setup_environment()

    def setup(self, trainer: Trainer) -> None:
        runtime.seed_from_host()
        correct_norms(self.run.until_teardown)
        # Autograd makes its device threads at a process's first backward. If XLA started later, it has none.
        self.run.until_teardown.enter_context(torch.autograd.set_multithreading_enabled(False))
        super().setup(trainer)

    def model_to_device(self) -> None:
        module = self.lightning_module
        assert module is not None
        if not any(param.device.type == "xla" for param in module.parameters()):
            refuse_overlapping_parameters(module, "the move to XLA")
        self.run.until_teardown.callback(move_module, module, torch.device("cpu"))
        self.run.until_teardown.callback(runtime.mark_step)
        move_module(module, self.root_device)

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        # What callbacks and loggers recorded since the last step would make this batch's graph a new one.
        runtime.mark_step()
        batch = super().batch_to_device(batch, device, dataloader_idx)
        if len(self.parallel_devices) > 1:
            split_batch(batch, len(self.parallel_devices))
        return batch

    def post_backward(self, closure_loss: Tensor) -> None:
        """Inside a window no step follows, and whoever read the loss would run the forward pass twice."""
        module = self.lightning_module
        if module is not None and module.automatic_optimization and not internals.ends_window(module.trainer):
            runtime.mark_step()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        runtime.mark_step()
        super().save_checkpoint(on_host(checkpoint), filepath, storage_options)


# Lightning gives an XLA accelerator only to its own XLA strategies. Deriving from this one would bring its precision
# and checkpoint plugins, and start the runtime before the number of devices is known.
SingleDeviceXLAStrategy.register(StokeXLAStrategy)
