"""The base of the strategies: it runs an `Engine` inside Lightning's Trainer."""

import importlib.util
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, ClassVar

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    SingleDeviceStrategy,
    SingleDeviceXLAStrategy,
    Strategy,
    XLAStrategy,
)
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.base import Engine
from stoke_lightning.modules.meta import Blanks
from stoke_lightning.optim.step import StepOptions
from stoke_lightning.precision.base import StokePrecision, ranks_of
from stoke_lightning.strategies.checkpointing import CheckpointingStrategy
from stoke_lightning.trainer import internals
from stoke_lightning.trainer.callbacks import averages_weights, correct_callbacks, has_users_hook
from stoke_lightning.trainer.empty_batches import EmptyBatches
from stoke_lightning.trainer.loaders import Loaders, keep_the_run_from_workers
from stoke_lightning.utils.overrides import overriding
from stoke_lightning.utils.settings import flag, norm_order


def require(package: str, strategy_name: str, install: str) -> None:
    """Fail at construction if an engine is missing, without importing it."""
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(
            f"strategy={strategy_name!r} needs {package}. Install it with: {install}", name=package
        )


def parse_step_options(clip_norm_type: Any, fuse_optimizer: Any) -> StepOptions:
    return StepOptions(norm_order("clip_norm_type", clip_norm_type), flag("fuse_optimizer", fuse_optimizer))


def holds_whole_module(strategy: Strategy) -> bool:
    """Whether this is one of Lightning's own strategies that leave the parameters alone."""
    others = (StokeStrategy, DeepSpeedStrategy, SingleDeviceXLAStrategy, XLAStrategy)
    return isinstance(strategy, (SingleDeviceStrategy, DDPStrategy)) and not isinstance(strategy, others)


def steps_by_hand(module: torch.nn.Module) -> bool:
    """Whether the user's code calls backward and the step: under manual optimization, or in a loop of their own."""
    return not getattr(module, "automatic_optimization", False)


def refuse_a_sharded_module(module: torch.nn.Module) -> None:
    for name, param in module.named_parameters():
        if (
            type(param).__name__ in ("DTensor", "FlatParameter")
            or hasattr(param, "ds_id")
            or hasattr(param, "_is_sharded")
        ):
            raise ValueError(
                f"{name!r} is sharded already, and a Stoke strategy shards the module itself. Build it plainly and "
                "pass strategy='stoke_fsdp', whose `units` setting names the modules to shard."
            )


class StokeStrategy(CheckpointingStrategy):
    """A subclass also derives from the Lightning strategy that starts its processes, and supplies `make_engine`."""

    strategy_name: str
    wrap_order: ClassVar[tuple[str, ...]] = Engine.wrap_order
    step_options: StepOptions
    pad_evaluation = False
    # These two exist during a run.
    _loaders: Loaders
    _empty_batches: EmptyBatches

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.until_teardown = ExitStack()
        self._evaluation = ExitStack()
        self._blanks = Blanks()

    def make_engine(self, ranks: Ranks, module: LightningModule) -> Engine:
        """The engine for one `fit`."""
        return Engine(ranks)

    def make_evaluation_engine(self, ranks: Ranks, module: LightningModule) -> Engine:
        """The engine for one `validate`, `test` or `predict`."""
        return Engine(ranks)

    def host_tensor(self, like: Tensor) -> Tensor:
        """Storage for a parameter that was built on the meta device."""
        return torch.empty_like(like, device="cpu")

    def building(self) -> AbstractContextManager[None]:
        """Around code that makes or fills the whole parameters of the plain module."""
        return nullcontext()

    @property
    def own_devices(self) -> list[torch.device]:
        """The distinct devices that this process computes on."""
        return [self.root_device]

    def choose_accelerator(self, given: str | Accelerator) -> str | Accelerator:
        """What the Trainer's `accelerator` means under this strategy."""
        return given

    def choose_devices(self, given: list[int] | str | int) -> list[int] | str | int:
        """What its `devices` means."""
        return given

    def check_engine(self, device: torch.device) -> None:
        """Raise an `ImportError` if the engine is installed, and cannot run on this kind of device."""

    def check_devices(self) -> None:
        """Raise if the strategy cannot use the devices that the Trainer gave it."""

    def refuses(self, precision: StokePrecision) -> str | None:
        """Why these settings cannot run with this precision and what can, or None if they can."""
        return None

    def hides_weights(self) -> str | None:
        """Why `parameters()` are not the exact weights during a fit, or None if they are."""
        precision = self.stoke_precision
        return None if precision.casting.weights is None else f"precision={precision.name!r} rounds them"

    def refuses_callback(self, callback: Callback) -> str | None:
        """Why it would go wrong under this strategy and what works, or None."""
        if averages_weights(callback) and (reason := self.hides_weights()):
            return f"it averages the module's parameters, and {reason}. Use stoke_lightning.callbacks.WeightEMA."
        return None

    def prepare_layers(self, ranks: Ranks, until: ExitStack) -> None:
        """Change layers of the plain module for one `fit`."""

    @property
    def engine(self) -> Engine:
        assert self.stoke_precision.run.engine is not None
        return self.stoke_precision.run.engine

    # Setting up and tearing down

    def setup_environment(self) -> None:
        super().setup_environment()
        if self.lightning_module is not None and (trainer := internals.trainer_of(self.lightning_module)):
            self.start_run(trainer)

    def start_run(self, trainer: Trainer) -> None:
        """Before the users' `setup` hooks, which may ask for the loaders."""
        for callback in internals.callbacks_of(trainer) if trainer.state.fn == TrainerFn.FITTING else ():
            if reason := self.refuses_callback(callback):
                raise ValueError(f"{type(callback).__name__} cannot run under {self.strategy_name!r}: {reason}")
        until = self.until_teardown
        loaders, empty = Loaders(trainer, self.pad_evaluation, until), EmptyBatches(trainer, until)
        until.enter_context(overriding(self, _loaders=loaders, _empty_batches=empty))
        keep_the_run_from_workers(trainer, until)
        correct_callbacks(trainer, until)

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None and self.lightning_module is not None
        self.accelerator.setup(trainer)
        module, precision, ranks = self.lightning_module, self.stoke_precision, ranks_of(self)
        refuse_a_sharded_module(module)
        self._allocate()
        with self.building():
            self._blanks.initialise(module)
            precision.prepare_module(module)
        self.model_to_device()
        if trainer.state.fn != TrainerFn.FITTING:
            precision.start(trainer, self.make_evaluation_engine(ranks, module), [])
            return
        self.follow(trainer, self._loaders, self.until_teardown)
        self.prepare_layers(ranks, self.until_teardown)
        self.setup_optimizers(trainer)
        internals.optimizers_to_device(self.optimizers, self.root_device)
        precision.start(trainer, self.make_engine(ranks, module), self.optimizers)
        precision.start_training(trainer, self.step_options)
        self.model = self.engine.model

    def _allocate(self) -> None:
        assert self.lightning_module is not None
        self._blanks.allocate(self.lightning_module, self.host_tensor)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self._allocate()
        with self.building():
            super().load_model_state_dict(checkpoint, strict)

    def teardown(self) -> None:
        self.model = self.lightning_module
        self._evaluation.close()
        # First, since gathering the masters needs the module on its device.
        with self.until_teardown:
            self.precision_plugin.teardown()
        module = self.lightning_module
        # Lightning moves the module to the CPU, which fails for one that an exception left on the meta device.
        hollow = module is not None and any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers()))
        with overriding(module, cpu=lambda: module) if hollow else nullcontext():
            super().teardown()

    # Running steps

    def block_backward_sync(self) -> AbstractContextManager[None]:
        self._refresh_wrapper()  # which must not happen inside `no_sync`
        # That hook must see the gradient of the whole batch.
        assert self.lightning_module is not None
        looks = has_users_hook(self.lightning_module.trainer, "on_after_backward")
        return nullcontext() if looks else self.engine.no_sync()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._refresh_wrapper()
        self.engine.before_forward()
        module: Any = self.engine.module
        # Lightning reaches `training_step` through a wrapper by replacing `forward`, and leaves a bound method there.
        with nullcontext() if self.model is module else overriding(module, forward=module.forward):
            output = super().training_step(*args, **kwargs)
        if module.automatic_optimization and not self.keeps_batch(has_loss=output is not None):
            output = None
        self.engine.after_forward(backward_follows=module.automatic_optimization and output is not None)
        return output

    def keeps_batch(self, has_loss: bool) -> bool:
        return has_loss

    def _refresh_wrapper(self) -> None:
        self.engine.refresh_wrapper()
        self.model = self.engine.model

    def on_train_start(self) -> None:
        self.finish_loading()

    def on_train_end(self) -> None:
        self.engine.sync_buffers()

    # Evaluation bypasses the wrapper: it has no gradients to reduce, and ranks may run different numbers of batches.

    def evaluation_step(self) -> AbstractContextManager[None]:
        return self.engine.evaluation_step()

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self.lightning_module is not None
        with self.evaluation_step(), self.precision_plugin.val_step_context():
            return self.lightning_module.validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.evaluation_step():
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.evaluation_step():
            return super().predict_step(*args, **kwargs)

    def _start_evaluating(self) -> None:
        """Lightning calls it after the callbacks, which may have put other weights in."""
        self.finish_loading()
        self.engine.sync_buffers()
        self._evaluation.enter_context(self.engine.evaluating())

    def _stop_evaluating(self) -> None:
        self._evaluation.close()
        self.engine.after_evaluation()

    on_validation_start = on_test_start = on_predict_start = _start_evaluating
    on_validation_end = on_test_end = on_predict_end = _stop_evaluating
