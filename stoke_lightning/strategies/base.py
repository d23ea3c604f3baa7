"""The base of the strategies: it runs an `Engine` inside Lightning's Trainer."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    SingleDeviceStrategy,
    SingleDeviceXLAStrategy,
    Strategy,
    XLAStrategy,
)
from lightning.pytorch.trainer.states import TrainerFn
from torch.optim import Optimizer

from stoke_lightning.checkpoint.exchange import with_deferred_shards
from stoke_lightning.checkpoint.peers import Peers
from stoke_lightning.checkpoint.section import section_to_read, section_to_write
from stoke_lightning.checkpoint.storage.mapped import DeferringCopies
from stoke_lightning.checkpoint.storage.records import checking_together
from stoke_lightning.distributed.agreement import Agreement
from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.base import Engine
from stoke_lightning.engines.compiling import compile_blocks
from stoke_lightning.engines.units.choice import choose_blocks
from stoke_lightning.lightnings.classes import EitherLightning
from stoke_lightning.modules.meta import Blanks
from stoke_lightning.modules.names import with_keys_of, with_plain_keys
from stoke_lightning.optim.step import StepOptions
from stoke_lightning.precision.base import StokePrecision, product_type
from stoke_lightning.strategies.checks import check_packed_weights, refuse_a_sharded_module, refuse_unknown_tensors
from stoke_lightning.trainer import finetuning, internals, state
from stoke_lightning.trainer.callbacks import averages_weights, correct_callbacks, has_users_hook
from stoke_lightning.trainer.checkpoint_io import StokeCheckpointIO
from stoke_lightning.trainer.checkpoints import given_checkpoint_io, refuse_links_to_unfinished_saves
from stoke_lightning.trainer.loops import own_the_loops
from stoke_lightning.trainer.loops.epoch import EpochLoop
from stoke_lightning.trainer.patches import Patch
from stoke_lightning.trainer.run import Run, ranks_of
from stoke_lightning.utils.overrides import overriding


def holds_whole_module(strategy: Strategy) -> bool:
    """Whether this is one of Lightning's own strategies that leave the parameters alone."""
    others = (StokeStrategy, DeepSpeedStrategy, SingleDeviceXLAStrategy, XLAStrategy)
    return isinstance(strategy, (SingleDeviceStrategy, DDPStrategy)) and not isinstance(strategy, others)


class StokeStrategy(Strategy, EitherLightning):
    """A subclass also derives from the Lightning strategy that starts its processes, and supplies `make_engine`."""

    strategy_name: str
    wrap_order: ClassVar[tuple[str, ...]] = Engine.wrap_order
    step_options: StepOptions
    # Those of `torch.compile`, if each block is compiled.
    compile_arguments: dict[str, Any] | None = None
    pad_evaluation = False
    runs_4bit_layers = True
    # How many consecutive ranks train on the same batch.
    ranks_per_batch = 1
    # Whether all ranks are in `Trainer.save_checkpoint`. Users may also call the strategy's method, on one rank.
    saves_together = False
    _loaded_path: str | Path | None = None
    # The settings of `StokeCheckpointIO` that follow from the strategy's, each with the one that asks for it.
    checkpoint_settings: Mapping[str, tuple[Any, str]] = {}

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._evaluation = ExitStack()
        self._blanks = Blanks()

    def make_engine(self, ranks: Ranks, module: LightningModule) -> Engine:
        """The engine for one `fit`."""
        return Engine(ranks)

    def make_evaluation_engine(self, ranks: Ranks, module: LightningModule) -> Engine:
        """The engine for one `validate`, `test` or `predict`."""
        return Engine(ranks)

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

    def check_module(self, module: torch.nn.Module) -> None:
        """Raise if the plain module has tensors that this strategy cannot run."""
        refuse_a_sharded_module(module)
        refuse_unknown_tensors(module)
        check_packed_weights(module, self.strategy_name, self.runs_4bit_layers)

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
        if averages_weights(callback) and finetuning.saves_trainable_only(self.checkpoint_io):
            return "it cannot resume from trainable_only=True. Use stoke_lightning.callbacks.WeightEMA."
        return None

    def blocks(self, module: torch.nn.Module) -> list[torch.nn.Module]:
        """The modules that are compiled, checkpointed or gathered one by one."""
        return choose_blocks(module, None)

    def prepare_layers(self, ranks: Ranks, until: ExitStack) -> None:
        """Change layers of the plain module for one `fit`."""
        self._compile_blocks(until)

    def _compile_blocks(self, until: ExitStack) -> None:
        if self.compile_arguments is None:
            return
        assert self.lightning_module is not None
        if not (blocks := self.blocks(self.lightning_module)):
            raise ValueError(
                "The setting `compile` found no repeated modules to work on. Put the blocks in a ModuleList, name them "
                "in `units` if the strategy has that setting, or leave it out and call `torch.compile` on the model."
            )
        run = self.run

        def within_a_call() -> AbstractContextManager[torch.dtype | None]:
            return nullcontext() if run.engine is None else run.engine.cast.within_a_call()

        compile_blocks(blocks, self.compile_arguments, within_a_call, until)

    # The other ranks, of which there are none here

    def agree_on(self, call: str, *values: int, detail: str = "") -> list[int] | None:
        """Before a collective, check that all ranks are in `call`. Returns the largest values, if it has checked."""
        return None

    def host_group(self, purpose: str) -> dist.ProcessGroup | None:
        """A gloo group of all ranks, or None if there is one rank. Every rank must call it."""
        return None

    def agreement(self) -> Agreement | None:
        """None if there is one rank. Every rank must call it."""
        return None

    def peers(self) -> Peers:
        """The ranks that save together."""
        return Peers(self.host_group("checkpoints"))

    # The run

    @property
    def stoke_precision(self) -> StokePrecision:
        assert isinstance(self.precision_plugin, StokePrecision)
        return self.precision_plugin

    @property
    def run(self) -> Run:
        return self.stoke_precision.run

    @property
    def engine(self) -> Engine:
        assert self.run.engine is not None
        return self.run.engine

    # Setting up and tearing down

    def setup_environment(self) -> None:
        super().setup_environment()
        if self.lightning_module is not None and (trainer := internals.trainer_of(self.lightning_module)):
            self.start_run(trainer)

    def start_run(self, trainer: Trainer) -> None:
        """Before the users' `setup` hooks, which may ask for the loaders."""
        run = self.stoke_precision.new_run(self, fitting=trainer.state.fn == TrainerFn.FITTING)
        for callback in internals.callbacks_of(trainer) if run.fitting else ():
            if reason := self.refuses_callback(callback):
                raise ValueError(f"{type(callback).__name__} cannot run under {self.strategy_name!r}: {reason}")
        run.choose_samplers(trainer, self.pad_evaluation)
        correct_callbacks(trainer, run.until_teardown)
        own_the_loops(trainer, run)

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None and self.lightning_module is not None
        self.accelerator.setup(trainer)
        module, precision, ranks = self.lightning_module, self.stoke_precision, ranks_of(self)
        self._allocate()
        with self.building():
            self._blanks.initialise(module)
            precision.prepare_module(module, internals.loaded_checkpoint(trainer))
        self.model_to_device()
        if not self.run.fitting:
            self._compile_blocks(self.run.until_teardown)
            self._wrap(trainer, self.make_evaluation_engine(ranks, module), [])
            return
        if not isinstance(trainer.fit_loop.epoch_loop, EpochLoop):
            raise RuntimeError("A hook has replaced the Trainer's training loop. Replace it before calling `fit`.")
        refuse_links_to_unfinished_saves(trainer)
        self.run.follow_position(trainer)
        self.prepare_layers(ranks, self.run.until_teardown)
        self.setup_optimizers(trainer)
        internals.optimizers_to_device(self.optimizers, self.root_device)
        self._wrap(trainer, self.make_engine(ranks, module), self.optimizers)
        precision.start_training(trainer, self.step_options)
        self.model = self.engine.model
        if internals.layer_sync(self) is not None:
            self.run.lockstep.watch_batchnorm(module, self.run.until_teardown)

    def _wrap(self, trainer: Trainer, engine: Engine, optimizers: list[Optimizer]) -> None:
        """The engine may read this rank's shards from the checkpoint."""
        with nullcontext() if self._loaded_path is None else checking_together(self.peers()):
            self.stoke_precision.wrap(trainer, engine, optimizers)

    def _allocate(self) -> None:
        """The first look at the module as the user has built it, before a load or a cast."""
        module = self.lightning_module
        assert module is not None
        if self.run.engine is not None and self.run.engine.wrapped:  # a load in the middle of a run
            return
        self.check_module(module)
        if finetuning.saves_trainable_only(self.checkpoint_io):
            flag = self.stoke_precision.precision
            cast = product_type(flag) if flag.endswith("-true") and flag != "32-true" else None
            finetuning.note_base(module, self.peers(), self.root_device, cast)
        self._blanks.allocate(module)

    def teardown(self) -> None:
        self.model = self.lightning_module
        self._evaluation.close()
        self.precision_plugin.teardown()  # first, since gathering the masters needs the module on its device
        module = self.lightning_module
        with ExitStack() as until:
            if module is not None and any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers())):
                Patch.MODULE_TO_CPU.on(module, lambda _: module, until)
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
        if module.automatic_optimization and not self.run.lockstep.keeps_batch(output is not None, self.engine):
            output = None
        self.engine.after_forward(backward_follows=module.automatic_optimization and output is not None)
        return output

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

    # Checkpoints

    @property
    def checkpoint_io(self) -> CheckpointIO:
        given = given_checkpoint_io(self)
        if given is None:
            settings = {name: value for name, (value, _) in self.checkpoint_settings.items()}
            self.checkpoint_io = given = StokeCheckpointIO(**settings)
        elif isinstance(given, AsyncCheckpointIO):
            given.checkpoint_io = StokeCheckpointIO()  # which it takes only if it has none
        return given

    @checkpoint_io.setter
    def checkpoint_io(self, plugin: CheckpointIO) -> None:
        self._check_checkpoint_io(plugin)
        vars(Strategy)["checkpoint_io"].fset(self, plugin)

    def save_with(self, name: str, value: Any, asker: str) -> None:
        """One of the strategy's settings, `asker`, stands for this one of `StokeCheckpointIO`."""
        self.checkpoint_settings = {**self.checkpoint_settings, name: (value, asker)}
        if (given := given_checkpoint_io(self)) is not None:
            self._check_checkpoint_io(given)

    def _check_checkpoint_io(self, plugin: CheckpointIO) -> None:
        defaults = StokeCheckpointIO()  # any other plugin gets whole checkpoints, to write as one
        for name, (value, asker) in self.checkpoint_settings.items():
            if getattr(plugin if isinstance(plugin, StokeCheckpointIO) else defaults, name) != value:
                raise ValueError(
                    f"{asker} conflicts with the plugin {type(plugin).__name__}. Leave one out, or pass "
                    f"StokeCheckpointIO({name}={value!r})."
                )

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return with_plain_keys(state.module_state(self.run, self))

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return state.optimizer_state(self.run, optimizer)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        section_to_write(checkpoint)  # a file of weights alone carries the format version too
        if "current_model_state" in checkpoint:  # `WeightAveraging` has put its own copy's keys there
            checkpoint["state_dict"] = with_plain_keys(checkpoint["state_dict"])
        if self.is_global_zero or isinstance(self.checkpoint_io, StokeCheckpointIO):  # others write on rank 0 alone
            checkpoint = with_deferred_shards(checkpoint)
        if self.lightning_module is not None:
            trainable_only = finetuning.saves_trainable_only(self.checkpoint_io)
            checkpoint = finetuning.for_saving(checkpoint, self.run, self.lightning_module, trainable_only)
        save = partial(self.checkpoint_io.save_checkpoint, checkpoint, filepath, storage_options=storage_options)
        if not self.saves_together:
            super().save_checkpoint(checkpoint, filepath, storage_options)
        elif isinstance(self.checkpoint_io, StokeCheckpointIO):
            save()
        else:
            self.peers().first(save)

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint = super().load_checkpoint(checkpoint_path, weights_only=weights_only is not False)
        section_to_read(checkpoint, source=str(checkpoint_path))
        self._loaded_path = checkpoint_path
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self._allocate()
        with self.building(), state.naming_the_file(self._loaded_path):
            if "state_dict" not in checkpoint:
                raise ValueError("It holds no weights. Choose the parts that it has with LoadCheckpointStates.")
            assert self.lightning_module is not None
            # In place, since `WeightAveraging` loads both of these itself.
            edited: Any = checkpoint if isinstance(checkpoint, dict) else dict(checkpoint)
            for key in edited.keys() & {"state_dict", "current_model_state"}:
                edited[key] = with_keys_of(self.lightning_module, edited[key])
            with DeferringCopies(() if self._loaded_path is None else edited["state_dict"].values()):
                state.load_module_state(self.run, self, edited, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        with state.naming_the_file(self._loaded_path):
            state.load_optimizer_states(self.run, self.optimizers, checkpoint)

    def finish_loading(self) -> None:
        self._loaded_path = None
        if isinstance(self.checkpoint_io, StokeCheckpointIO):
            self.checkpoint_io.finish_loading()
