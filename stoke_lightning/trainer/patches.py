"""Every change that this package makes to Lightning: the table of patches, and the subclasses that a run puts in.

Both are checked as this package is imported, so a Lightning that has moved a target fails at once.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from enum import Enum
from functools import cache, wraps
from typing import Any, TypeVar

import lightning
import torchmetrics.metric
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import BaseFinetuning, ModelCheckpoint
from lightning.pytorch.core import saving
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from lightning.pytorch.trainer.connectors.callback_connector import _CallbackConnector
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.data_connector import _DataConnector
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.tuner.lr_finder import _LRCallback

from stoke_lightning.lightnings.names import LIGHTNING_ROOTS
from stoke_lightning.utils.overrides import overriding, overriding_class, wrap

C = TypeVar("C", bound=type)
Wrapper = Callable[..., Any]


def _require(owner: Any, name: str, why: str) -> None:
    if not hasattr(owner, name):
        raise ImportError(
            f"stoke-lightning needs `{getattr(owner, '__name__', type(owner).__name__)}.{name}` ({why}), which is not "
            f"there with Lightning {lightning.__version__}. Install the versions that stoke-lightning requires."
        )


class Patch(Enum):
    """The owner, its function, and what the patch is for. A wrapper gets the original function first."""

    # For the life of the process. Each does nothing for a Trainer without a Stoke strategy, precision or callback.
    CONNECTOR_INIT = _AcceleratorConnector, "__init__", "to resolve our names: there is no registry of precisions"
    TRAINER_INIT = Trainer, "__init__", "to widen the annotation by which LightningCLI parses `precision`"
    CALLBACKS_INIT = _CallbackConnector, "on_trainer_init", "to add the global callbacks"
    RUN = Trainer, "_run", "to leave the stack of `on_enter_fit`"
    ATTACH_CALLBACKS = _CallbackConnector, "_attach_model_callbacks", "to call `on_enter_fit` before `setup`"
    RUN_STAGE = Trainer, "_run_stage", "to turn the extra hooks on while the loops run"
    STRATEGY_HOOK = call, "_call_strategy_hook", "for the extra hooks around forward, under any strategy"
    MODULE_HOOK = call, "_call_lightning_module_hook", "for the extra hooks around schedulers and `zero_grad`"
    CALLBACK_HOOKS = call, "_call_callback_hooks", "for our callbacks, whose order must not matter"
    SAVE = Trainer, "save_checkpoint", "to meet the other ranks before the tensors are collected"
    DUMP_CHECKPOINT = _CheckpointConnector, "dump_checkpoint", "for `postprocess_checkpoint` and hyperparameters"
    OPEN_CHECKPOINT = _CheckpointConnector, "resume_start", "for the hooks around the opening of a checkpoint"
    LOAD_FROM_CHECKPOINT = saving, "_load_state", "to load plain keys into a module with compiled parts"
    READ_FOR_MODULE = saving, "pl_load", "for `load_from_checkpoint` to read OmegaConf's containers in our files"

    # For one run under a Stoke strategy.
    PREPARE_LOADER = _DataConnector, "_prepare_dataloader", "to choose the samplers"
    PICKLE_DATAMODULE = LightningDataModule, "__reduce_ex__", "to keep the run out of a loader's spawned workers"
    SIGTERM = _SignalConnector, "_sigterm_notifier_fn", "to stop without a collective in the signal handler"
    REQUEUE = _SignalConnector, "_slurm_sigusr_handler_fn", "to requeue without a save in the signal handler"
    UPDATE_LOGS = _ResultCollection, "update_metrics", "to reduce logged values by key, not by the order of calls"
    READ_LOGS = _ResultCollection, "metrics", "to reduce an epoch's values when they are first read"
    GATHER_METRIC = torchmetrics.metric, "gather_all_tensors", "for ranks whose metric has seen no sample"
    CHANGE_METRIC = torchmetrics.Metric, "__setattr__", "to notice an update with a batch that a group of ranks shares"
    SHARE_METRIC_STATE = torchmetrics.MetricCollection, "_compute_groups_create_state_ref", "to share no repeated batch"
    MONITOR_STEP = ModelCheckpoint, "on_train_batch_end", "to have all ranks' logs before it ranks a step"
    SAVE_ON_EXCEPTION = ModelCheckpoint, "on_exception", "to leave out a save that would hang or keep bad weights"
    CALLBACK_EPOCH_END = Callback, "on_train_epoch_end", "to finish an epoch whose batches all ran before a resume"
    MODULE_EPOCH_END = LightningModule, "on_train_epoch_end", "as for a callback's"
    MODULE_TO_CPU = LightningModule, "cpu", "to tear down a module that a failure left on the meta device"
    FINETUNING_FILTER = BaseFinetuning, "filter_on_optimizer", "to compare parameters by identity, not by value"
    LR_FINDER_LOSS = _LRCallback, "on_train_batch_end", "to follow the mean loss of all ranks"
    LOG = _ResultCollection, "log", "to add to a resumed epoch's values, and to join the parts of `stoke_dp`"

    # While one of our callbacks, commands or loads needs it.
    OPTIMIZER_STEP = Precision, "optimizer_step", "for the hooks after a step, under any precision"
    BEFORE_CLIPPING = Precision, "_after_closure", "to edit gradients before any hook sees them"
    CLIP = Precision, "clip_gradients", "the same under manual optimization"
    FIRST_SIGHT_OF_BATCH = Precision, "convert_input", "for `stoke verify` to record the batches"
    TRAINING_STEP = Strategy, "training_step", "to count FLOPs, and for `stoke verify` to weigh losses"
    BACKWARD = Strategy, "backward", "to count FLOPs, and for `stoke verify` to scale losses"
    WRITE_CHECKPOINT = Strategy, "save_checkpoint", "to save chosen parts"
    REMOVE_CHECKPOINT = Strategy, "remove_checkpoint", "to keep it out of the training time"
    FIND_CHECKPOINT = _CheckpointConnector, "_restore_modules_and_callbacks", "to resume from the latest by default"
    RESTORE_MODEL = _CheckpointConnector, "restore_model", "to load loosely once, or to fill a meta module"
    RESTORE_OPTIMIZERS = _CheckpointConnector, "restore_training_state", "to load loosely once"
    LOAD_STATE_DICT = LightningModule, "load_state_dict", "to rename the keys within `load_from_checkpoint`"

    def __init__(self, owner: Any, target: str, why: str) -> None:
        _require(owner, target, why)
        self.owner, self.target = owner, target

    @property
    def original(self) -> Any:
        """Without an earlier `install`, so that a reload replaces a wrapper and does not wrap it."""
        return inspect.unwrap(getattr(self.owner, self.target), stop=lambda function: not hasattr(function, "stoke"))

    def install(self, wrapper: Wrapper) -> None:
        """For good."""
        patched = _calling(wrapper, self.original)
        vars(patched)["stoke"] = True
        setattr(self.owner, self.target, patched)

    def on(self, instance: object, wrapper: Wrapper, until: ExitStack) -> None:
        """On one object, or on the owner if that is a Python module."""
        wrap(until, instance, **{self.target: wrapper})

    def once(self, instance: object, wrapper: Wrapper) -> None:
        """For the next call."""

        def first_call(*args: Any, **kwargs: Any) -> Any:
            until.close()
            return wrapper(*args, **kwargs)

        self.on(instance, first_call, until := ExitStack())

    def on_class(self, wrapper: Wrapper, until: ExitStack, cls: type | None = None) -> None:
        """On the owner or a subclass, where Lightning makes the object itself or calls the class."""
        cls = cls or self.owner
        patched: Any = _calling(wrapper, getattr(cls, self.target))
        is_static = isinstance(inspect.getattr_static(cls, self.target), staticmethod)
        until.enter_context(overriding_class(cls, **{self.target: staticmethod(patched) if is_static else patched}))


def _calling(wrapper: Wrapper, original: Any) -> Wrapper:
    @wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return patched


def setting(instance: object, /, **values: Any) -> Any:
    """A context in which one of Lightning's objects has other values for attributes that it must have already."""
    for name in values:
        _require(instance, name, "to set it for a while")
    return overriding(instance, **values)


def checked_subclass(cls: C) -> C:
    """Make sure that Lightning still has each method that is marked `@override`."""
    base = next(base for base in cls.__mro__ if base.__module__.partition(".")[0] in LIGHTNING_ROOTS)
    for ours in cls.__mro__[: cls.__mro__.index(base)]:
        for name, method in vars(ours).items():
            if getattr(method, "__override__", False):
                _require(base, name, f"which {cls.__name__} overrides")
    return cls


def specialize(instance: object, subclass: type, until: ExitStack) -> None:
    """Make an object of the Trainer's an instance of our subclass, with its state and all references to it."""
    if not isinstance(instance, subclass):
        _refuse_bypasses(instance, subclass)
        until.callback(setattr, instance, "__class__", type(instance))
        instance.__class__ = _combined(type(instance), subclass)  # type: ignore[arg-type]


def _refuse_bypasses(instance: object, ours: type) -> None:
    """A user's own version of one of our methods would silently take its place, unless it calls `super()`."""
    classes = [cls for cls in ours.__mro__ if cls.__module__.startswith("stoke_lightning.")]
    names = {
        name
        for cls in classes
        for name, value in vars(cls).items()
        if inspect.isfunction(value) or isinstance(value, property)
    }
    theirs = [cls for cls in type(instance).__mro__ if cls not in ours.__mro__]
    for owner in (instance, *theirs):
        for name in sorted(names & vars(owner).keys()):
            code = getattr(inspect.unwrap(vars(owner)[name]), "__code__", None)
            if owner is instance or code is None or "super" not in code.co_names:
                raise TypeError(
                    f"`{type(instance).__name__}.{name}` would bypass the one of stoke-lightning's {ours.__name__}, "
                    "which the run needs. Define it in a subclass and call `super()` there, or give it another name."
                )


@cache
def _combined(theirs: type, ours: type) -> type:
    """A user's own subclass comes first, and reaches ours by `super()`. Profilers show the name, so it stays."""
    return type(theirs.__name__, (ours,) if issubclass(ours, theirs) else (theirs, ours), {})
