"""The base of the precision plugins: it hands Lightning's backward, step and clip calls to the shared step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from torch.optim import Optimizer

from stoke_lightning.checkpoint.section import section_to_read
from stoke_lightning.engines.base import Engine
from stoke_lightning.engines.ddp import StockEngine
from stoke_lightning.lightnings.classes import EitherLightning
from stoke_lightning.modules.arrival import Arrival
from stoke_lightning.modules.casting import HALF_TYPES, Casting, cast_floats
from stoke_lightning.optim.scaler import LossScaler
from stoke_lightning.optim.step import OptimizerStep, StepOptions
from stoke_lightning.precision.cpu_autocast import fp32_operations
from stoke_lightning.trainer import internals
from stoke_lightning.trainer.callbacks import has_hooks_within_the_step
from stoke_lightning.trainer.loops.epoch import hold_schedulers
from stoke_lightning.trainer.loops.optimization import own_the_optimization
from stoke_lightning.trainer.patches import specialize
from stoke_lightning.trainer.run import Run, ranks_of
from stoke_lightning.trainer.state import SavesMasters, load_section, save_section


def product_type(precision: str) -> torch.dtype:
    """The type that one of Lightning's precision flags, such as "bf16-mixed", multiplies in."""
    kind = precision.partition("-")[0]
    return {"16": torch.float16, "bf16": torch.bfloat16, "64": torch.float64}.get(kind, torch.float32)


class StokePrecision(Precision, EitherLightning):
    """fp32 training. A subclass states how it differs, through the attributes below."""

    # The name that reports show. `precision` stays the nearest of Lightning's strings, which other code may read.
    name = "32-true"
    autocast_dtype: torch.dtype | None = None
    casting = Casting()
    scaler: LossScaler | None = None
    log_scale = False
    # Operations that fp16 autocast runs in fp32 on CPU, besides torch's own choice.
    cpu_fp32_operations: tuple[str, ...] = ()

    def __init__(self) -> None:
        self.run = Run()
        self._device_type = "cpu"
        self._arrived_half = False
        self._arrived: dict[Tensor, torch.dtype] = {}
        self._loss_index = 0

    # Starting and ending a run

    def prepare_module(self, module: LightningModule, checkpoint: Mapping[str, Any]) -> None:
        """Give the plain module its types for the run. `checkpoint` is what it was loaded from, if anything."""
        arrival = Arrival(module, has_masters=getattr(self.run.strategy, "has_masters", True))
        self._arrived = arrival.types
        self.run.until_teardown.callback(arrival.restore, getattr(self.run.strategy, "building", nullcontext))
        optimized = {name for names in section_to_read(checkpoint).get("optimizer_parameters") or () for name in names}
        arrival.widen(checkpoint.get("state_dict", {}), optimized)
        if arrival.becomes_fp32:
            self._arrived_half = True
            internals.set_dtype(module, torch.float32)

    def casting_of_run(self) -> Casting:
        """Evaluating must not round the user's weights, whatever the level says about masters."""
        arrived, self._arrived = self._arrived, {}
        return replace(self.casting, arrived=arrived, masters=self.casting.masters or not self.run.fitting)

    def obstacle(self, device: torch.device) -> str | None:
        """What it needs in order to run on that device and does not have, with the remedy."""
        return None

    def new_run(self, strategy: Strategy, *, fitting: bool) -> Run:
        if obstacle := self.obstacle(strategy.root_device):
            raise ValueError(f"precision={self.name!r} {obstacle}")
        self.teardown()  # Lightning skips it if an `on_exception` hook raises, or a hook starts another run
        self.run = Run(strategy, self.run, fitting=fitting)
        return self.run

    def wrap(self, trainer: Trainer, engine: Engine, optimizers: Sequence[Optimizer]) -> None:
        """Have the engine wrap the module, until the teardown."""
        module, run, until = trainer.lightning_module, self.run, self.run.until_teardown
        until.callback(lambda: engine.unwrap(together=not trainer.interrupted))
        engine.wrap(module, optimizers, self.casting_of_run())
        run.engine = engine
        if engine.casting.weights is not None:
            until.callback(internals.set_dtype, module, module.dtype)  # type: ignore[arg-type]
            internals.set_dtype(module, engine.casting.weights)
        self.use_device(engine.ranks.device, until)

    def use_device(self, device: torch.device, until: ExitStack) -> None:
        self._device_type = device.type
        if self.cpu_fp32_operations and device.type == "cpu":
            until.enter_context(fp32_operations(self.cpu_fp32_operations))

    def start_training(self, trainer: Trainer, options: StepOptions) -> None:
        by_hand = not trainer.lightning_module.automatic_optimization
        options = replace(options, by_hand=by_hand, users_code=has_hooks_within_the_step(trainer))
        step = self.run.start_training(self.scaler, options, continues=trainer.global_step > 0)
        own_the_optimization(trainer, self.run.until_teardown)
        hold_schedulers(trainer, lambda: bool(step.last_skipped), self.run.until_teardown)

    def teardown(self) -> None:
        self.run.until_teardown.close()

    # Lightning's own strategies start a run through these two hooks. They reduce gradients themselves.

    def convert_module(self, module: nn.Module) -> nn.Module:
        assert isinstance(module, LightningModule)
        strategy = module.trainer.strategy
        run = self.new_run(strategy, fitting=module.trainer.state.fn == TrainerFn.FITTING)
        self.prepare_module(module, internals.loaded_checkpoint(module.trainer))
        strategy.model_to_device()
        self.wrap(module.trainer, StockEngine(ranks_of(strategy), lambda: strategy.model), [])
        if self.casting.weights is not None or any(param.dtype in HALF_TYPES for param in module.parameters()):
            specialize(strategy, SavesMasters, run.until_teardown)
        return module

    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        assert self.run.engine is not None and isinstance(self.run.engine.module, LightningModule)
        if self.run.fitting:
            self.start_training(self.run.engine.module.trainer, StepOptions())
        return model, optimizers, lr_schedulers

    # Forward

    def convert_input(self, data: Any) -> Any:
        return cast_floats(data, torch.float32, only=HALF_TYPES) if self._arrived_half else data

    def forward_context(self) -> AbstractContextManager[Any]:
        return self._autocast(enabled=True)

    @contextmanager
    def train_step_context(self) -> Iterator[None]:
        self._loss_index = 0
        with self.forward_context(), self.step.users.during_step():
            yield

    def _autocast(self, enabled: bool) -> AbstractContextManager[Any]:
        if self.autocast_dtype is None:
            return nullcontext()
        # A cached cast would outlive an optimizer step taken inside `training_step`.
        return torch.autocast(self._device_type, self.autocast_dtype, enabled=enabled, cache_enabled=False)

    # Backward and step. Under manual optimization they are called inside the forward context, so they leave it.

    @property
    def step(self) -> OptimizerStep:
        if self.run.step is None or not self.run.step.engine.wrapped:
            raise RuntimeError(
                "Gradients and optimizer steps exist only while `Trainer.fit` runs. Another run of the same Trainer, "
                "as from a hook, ends the fit."
            )
        return self.run.step

    def backward(  # type: ignore[override]
        self, tensor: Tensor, model: LightningModule, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        with self._autocast(enabled=False):
            self.step.backward(tensor, lambda loss: model.backward(loss, *args, **kwargs), self._loss_index)
        self._loss_index += 1

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Optimizer, model: LightningModule, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        def closure_in_autocast() -> Any:
            with self._autocast(enabled=not model.automatic_optimization):
                return closure()

        hooks = partial(internals.run_step_hooks, self, model, optimizer)
        with self._autocast(enabled=False):
            loss = self.step.step(optimizer, closure_in_autocast, hooks, **kwargs)
        if self.log_scale and self.scaler is not None and internals.is_logging_step(model.trainer):
            scales = self.scaler.scales
            names = ["loss_scale", *(f"loss_scale_{index}" for index in range(1, len(scales)))]
            internals.log_metrics(model.trainer, dict(zip(names, scales, strict=True)))
        return loss

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        self.step.clip_by_norm(_plain(optimizer), clip_val)

    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        self.step.clip_by_value(_plain(optimizer), clip_val)

    def unscale_gradients(self, optimizer: Optimizer) -> None:
        """Under manual optimization, make `p.grad` the true gradient before `optimizer.step()` would."""
        self.step.prepare(_plain(optimizer))

    # Checkpoints. `state_dict` stays empty: Lightning files it under the class name, where no other precision looks.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        save_section(self.run, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        load_section(self.run, checkpoint)


def _plain(optimizer: Optimizer) -> Optimizer:
    return optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
