"""Plain functions over the private parts of a Trainer, for the layers above this package."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, get_args

import torch
from lightning.fabric.connector import _convert_precision_to_unified_args
from lightning.fabric.plugins.precision.precision import _PRECISION_INPUT_STR, _PRECISION_INPUT_STR_ALIAS
from lightning.fabric.utilities.device_dtype_mixin import _DeviceDtypeModuleMixin
from lightning.fabric.utilities.distributed import _destroy_dist_connection as destroy_process_group
from lightning.fabric.utilities.optimizer import _optimizers_to_device as optimizers_to_device
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import LayerSync, Precision
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer.states import RunningStage
from torch.optim import Optimizer

from stoke_lightning.lightnings.classes import adopt, is_instance
from stoke_lightning.trainer.patches import Patch, setting

__all__ = ["destroy_process_group", "optimizers_to_device"]

# Makes objects that were made for the other Lightning fit this one's Trainer.
adopted = partial(adopt, Trainer.__module__.partition(".")[0])


def extend_trainer(
    resolve: Callable[[dict[str, Any]], None], check: Callable[[Strategy], None], precision_type: type
) -> None:
    """Let `resolve` edit the accelerator arguments of each new Trainer, and `check` see the strategy that results.

    Lightning has no precision registry, and checks `precision=` against a fixed `Literal`.
    """

    def init(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.apply_defaults()
        resolve(adopted(bound.arguments))
        original(**bound.arguments)
        check(args[0].strategy)

    Patch.CONNECTOR_INIT.install(init)

    # LightningCLI parses `precision` by its annotation. The decorated constructor shares this dict.
    annotations = inspect.unwrap(Patch.TRAINER_INIT.original).__annotations__
    annotations["precision"] = annotations["precision"] | str | precision_type


def is_precision_flag(precision: str) -> bool:
    return precision in (*get_args(_PRECISION_INPUT_STR), *get_args(_PRECISION_INPUT_STR_ALIAS))


def standard_precision(precision: Any) -> str | None:
    """Lightning's own spelling of one of its precision flags (16 gives "16-mixed"), or None if it has no such flag."""
    try:
        return _convert_precision_to_unified_args(precision)
    except ValueError:
        return None


def given_precision(strategy: Strategy) -> Precision | None:
    return strategy._precision_plugin


def trainer_of(module: LightningModule) -> Trainer | None:
    """None also for the plain module of an own loop."""
    return getattr(module, "_trainer", None)


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """The Trainer does not declare the attribute; a connector sets it."""
    return vars(trainer)["callbacks"]


def layer_sync(strategy: Strategy) -> LayerSync | None:
    return getattr(strategy, "_layer_sync", None)


def set_layer_sync(strategy: Strategy, sync: LayerSync) -> None:
    vars(strategy)["_layer_sync"] = sync


def loaded_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """Empty unless a run is starting from one."""
    return trainer._checkpoint_connector._loaded_checkpoint


def set_dtype(module: torch.nn.Module, dtype: torch.dtype) -> None:
    """Set what `LightningModule.dtype` reports, without casting anything."""
    for child in module.modules():
        if is_instance(child, _DeviceDtypeModuleMixin):
            vars(child)["_dtype"] = dtype


def run_step_hooks(precision: Precision, module: LightningModule, optimizer: Optimizer) -> None:
    """`on_before_optimizer_step`, then `configure_gradient_clipping`."""
    precision._after_closure(module, optimizer)


def is_logging_step(trainer: Trainer) -> bool:
    return bool(trainer.loggers) and trainer._logger_connector.should_update_logs


def logging_step(trainer: Trainer) -> int:
    """The loggers' axis: the accumulation windows that are over, or under manual optimization the batches."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def batch_index(trainer: Trainer, *, in_epoch: bool = True) -> int:
    """Of the latest training batch: within its epoch, or among all."""
    loop = trainer.fit_loop.epoch_loop
    return loop.batch_idx if in_epoch else loop.total_batch_idx


def log_metrics(trainer: Trainer, metrics: dict[str, Any], *, after_step: bool = False) -> None:
    """Write to the loggers now, on Lightning's step axis. `after_step`: the loop has counted the last step already."""
    step = max(logging_step(trainer) - after_step, 0)
    row: dict[str, Any] = {**metrics, "epoch": trainer.current_epoch}
    trainer._logger_connector.log_metrics(row, step)


def ends_window(trainer: Trainer) -> bool:
    """Whether the current training batch is the last of its accumulation window."""
    return not trainer.fit_loop._should_accumulate()


def expected_logging_steps(trainer: Trainer) -> float:
    """Where `logging_step` ends in this fit, or infinity."""
    steps = trainer.estimated_stepping_batches
    if steps == trainer.max_steps and not trainer.lightning_module.automatic_optimization:
        steps /= max(len(trainer.optimizers), 1)  # `max_steps` counts the steps of every optimizer
    return math.inf if steps < 0 else steps


def logging_as(trainer: Trainer, hook: str) -> AbstractContextManager[None]:
    """A context in which `self.log` works as in that hook of Lightning's."""
    return setting(trainer.lightning_module, _current_fx_name=hook)


@contextmanager
def logging_as_validation(trainer: Trainer) -> Iterator[None]:
    """Between training batches: what is logged goes out at once, and not only on a logging step."""
    connector = trainer._logger_connector
    with (
        setting(connector, _first_loop_iter=None, _current_fx=None),
        setting(trainer.state, stage=RunningStage.VALIDATING),
        logging_as(trainer, "on_validation_epoch_end"),
    ):
        yield
        connector.log_eval_end_metrics(connector.update_eval_epoch_metrics())
        connector.reset_results()


def validation_interval(trainer: Trainer) -> int | float | None:
    """Batches, or a share of an epoch. None if it is a time."""
    return trainer.val_check_interval if vars(trainer)["_val_check_time_interval"] is None else None


def is_tearing_down(trainer: Trainer) -> bool:
    return trainer.lightning_module._current_fx_name == "teardown"


def train_on(trainer: Trainer, batches: Iterable[Any], until: ExitStack) -> None:
    """Train on other batches. The user's code still gets its own loader from `train_dataloader`."""
    until.enter_context(setting(trainer.fit_loop._data_source, instance=batches))
