"""Calling the hooks that Lightning lacks. A Trainer without a callback that has them runs as it always does."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.callback_connector import _CallbackConnector
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from torch import Tensor
from torch.optim import Optimizer

from stoke_lightning.trainer.internals import callbacks_of, extend
from stoke_lightning.utils.overrides import overriding, wrap

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")
_EVALUATION_STARTS = ("on_validation_start", "on_test_start", "on_predict_start")
_EVALUATION_ENDS = ("on_validation_end", "on_test_end", "on_predict_end")

# What every new Trainer gets, by the id of its handle.
GLOBAL_CALLBACKS: OrderedDict[int, Callback] = OrderedDict()
# Closed when the Trainer's current run ends, in whatever way.
_UNTIL_RUN_ENDS: WeakKeyDictionary[Trainer, ExitStack] = WeakKeyDictionary()
# Of the Trainers that are in their loops. Several may be: in threads, or one within a hook of another.
_STAGES: dict[Trainer, "_Stage"] = {}


class HasExtraHooks(Callback):
    """`callbacks.StokeCallback` declares them."""


def install() -> None:
    extend(_CallbackConnector, "on_trainer_init", _add_global_callbacks)
    extend(Trainer, "_run", _run)
    extend(_CallbackConnector, "_attach_model_callbacks", _enter_fit)
    extend(Trainer, "_run_stage", _run_stage)
    extend(_CheckpointConnector, "resume_start", _load)
    extend(_CheckpointConnector, "dump_checkpoint", _dump)
    extend(call, "_call_strategy_hook", partial(_in_stage, _Stage._strategy_hook))
    extend(call, "_call_lightning_module_hook", partial(_in_stage, _Stage._module_hook))
    extend(call, "_call_callback_hooks", partial(_in_stage, _Stage._callback_hooks))


def _listeners(trainer: Trainer) -> list[HasExtraHooks]:
    return [callback for callback in callbacks_of(trainer) if isinstance(callback, HasExtraHooks)]


def _call(trainer: Trainer, hook: str, *args: Any) -> None:
    for callback in _listeners(trainer):
        getattr(callback, hook)(trainer, trainer.lightning_module, *args)


def logging_as(trainer: Trainer, hook: str) -> AbstractContextManager[None]:
    """A context in which `self.log` works as in that hook of Lightning's."""
    return overriding(trainer.lightning_module, _current_fx_name=hook)


@contextmanager
def logging_as_validation(trainer: Trainer) -> Iterator[None]:
    """Between training batches: what is logged goes out at once, and not only on a logging step."""
    connector = trainer._logger_connector
    with (
        overriding(connector, _first_loop_iter=None, _current_fx=None),
        overriding(trainer.state, stage=RunningStage.VALIDATING),
        logging_as(trainer, "on_validation_epoch_end"),
    ):
        yield
        connector.log_eval_end_metrics(connector.update_eval_epoch_metrics())
        connector.reset_results()


def has_step_hooks(optimizer: Optimizer) -> bool:
    """A wrapper may lack the place for them."""
    return hasattr(optimizer, "_optimizer_step_post_hooks")


def refuse_plain_steps(trainer: Trainer, asker: object, params: Iterable[Tensor], until: ExitStack) -> None:
    """A step that goes past Lightning's wrapper calls no hook, so a callback could not treat these parameters."""
    chosen, stepping = set(params), set()

    def step(original: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        stepping.add(optimizer)
        try:
            return original(optimizer, *args, **kwargs)
        finally:
            stepping.discard(optimizer)

    def check(optimizer: Optimizer, *_: Any) -> None:
        if optimizer not in stepping and any(p in chosen for group in optimizer.param_groups for p in group["params"]):
            raise RuntimeError(
                f"`{type(optimizer).__name__}.step()` was called directly, where {type(asker).__name__} cannot follow "
                "it. Step the optimizer that `self.optimizers()` returns."
            )

    wrap(until, trainer.precision_plugin, optimizer_step=step)
    for optimizer in filter(has_step_hooks, trainer.optimizers):
        until.enter_context(optimizer.register_step_pre_hook(check))


def skip_saves_on_exception(trainer: Trainer, reason: str) -> None:
    """For the exception that is being handled. An error from such a save would keep the run from its teardown."""

    def skip(until: ExitStack, *_: Any) -> None:
        until.close()
        warnings.warn(f"save_on_exception saves nothing. {reason}", stacklevel=2)

    for callback in trainer.checkpoint_callbacks:
        if getattr(callback, "save_on_exception", False):
            wrap(until := ExitStack(), callback, on_exception=partial(skip, until))


def validation_interval(trainer: Trainer) -> int | float | None:
    """Batches, or a share of an epoch. None if it is a time."""
    return trainer.val_check_interval if vars(trainer)["_val_check_time_interval"] is None else None


def loss_scale_left(trainer: Trainer, stepping: Optimizer | None) -> Tensor | float:
    """The scale that Lightning's own fp16 plugin leaves on gradients: outside a step, and for a fused optimizer."""
    scale = _stock_scale(trainer)
    left = stepping is None or getattr(stepping, "_step_supports_amp_scaling", False)
    return scale if left and scale is not None else 1.0


def _stock_scale(trainer: Trainer) -> Tensor | None:
    precision = trainer.precision_plugin
    if not isinstance(precision, MixedPrecision) or precision.scaler is None:
        return None
    return precision.scaler.scale(torch.ones((), device=trainer.strategy.root_device))


# Around a run


def _add_global_callbacks(original: Callable[..., None], self: Any, callbacks: Any, *args: Any, **kwargs: Any) -> None:
    if GLOBAL_CALLBACKS:
        given = [callbacks] if isinstance(callbacks, Callback) else list(callbacks or ())
        callbacks = given + list({id(c): c for c in GLOBAL_CALLBACKS.values() if c not in given}.values())
    original(self, callbacks, *args, **kwargs)


def _run(original: Callable[..., Any], trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        _UNTIL_RUN_ENDS[trainer] = stack
        stack.callback(_UNTIL_RUN_ENDS.pop, trainer, None)
        return original(trainer, *args, **kwargs)


def _enter_fit(original: Callable[..., None], connector: Any) -> None:
    """The first moment at which the module's own callbacks are known."""
    original(connector)
    trainer = connector.trainer
    if trainer.state.fn == TrainerFn.FITTING and trainer in _UNTIL_RUN_ENDS:
        _call(trainer, "on_enter_fit", _UNTIL_RUN_ENDS[trainer])


def _run_stage(original: Callable[..., Any], trainer: Trainer) -> Any:
    """Between the strategy's setup and its teardown, so that both sets of wrappers come off in the right order."""
    with ExitStack() as until:
        if _listeners(trainer):
            _STAGES[trainer] = _Stage(trainer, until)
            until.callback(_STAGES.pop, trainer, None)
        return original(trainer)


def _in_stage(hook: Any, original: Any, trainer: Trainer, hook_name: str, *args: Any, **kwargs: Any) -> Any:
    if (stage := _STAGES.get(trainer)) is None:
        return original(trainer, hook_name, *args, **kwargs)
    return hook(stage, partial(original, trainer, hook_name, *args, **kwargs), hook_name, args)


# Checkpoints


def _load(
    original: Callable[..., None], connector: Any, checkpoint_path: Any = None, *args: Any, **kwargs: Any
) -> None:
    if checkpoint_path:
        _call(connector.trainer, "on_before_load_checkpoint", str(checkpoint_path))
    original(connector, checkpoint_path, *args, **kwargs)
    if checkpoint_path:
        _call(connector.trainer, "preprocess_checkpoint", connector._loaded_checkpoint)


def _dump(original: Callable[..., dict[str, Any]], connector: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    checkpoint = original(connector, *args, **kwargs)
    _call(connector.trainer, "postprocess_checkpoint", checkpoint)
    return checkpoint


@contextmanager
def saving(trainer: Trainer, path: Any) -> Iterator[None]:
    with ExitStack() as stack:
        _call(trainer, "_enter_save", stack)
        yield
    _call(trainer, "_after_save", str(path))


class _Stage:
    """The hooks within the loops of one `fit`, `validate`, `test` or `predict`."""

    def __init__(self, trainer: Trainer, until: ExitStack) -> None:
        self._trainer = trainer
        self._evaluation = until.enter_context(ExitStack())
        wrap(until, trainer.fit_loop, run=partial(self._run_loop, "on_enter_train"))
        for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop):
            wrap(until, loop, run=partial(self._run_loop, "on_enter_validate"))
        wrap(until, trainer.precision_plugin, optimizer_step=self._optimizer_step, _after_closure=self._after_closure)
        if not trainer.lightning_module.automatic_optimization:
            wrap(until, trainer.precision_plugin, clip_gradients=self._clip)

    def _call(self, logs_as: str, hook: str, *args: Any) -> None:
        with logging_as(self._trainer, logs_as):
            _call(self._trainer, hook, *args)

    def _run_loop(self, hook: str, original: Callable[[], Any]) -> Any:
        with ExitStack() as stack:
            _call(self._trainer, hook, stack)
            return original()

    def _strategy_hook(self, run: Callable[[], Any], name: str, args: Any) -> Any:
        if name in _EVALUATION_STARTS:
            _call(self._trainer, "_enter_evaluation", self._evaluation)
        if name not in _STEPS:
            return run()
        self._call(name, "on_before_forward", args[0])
        outputs = run()
        self._call(name, "on_after_forward", outputs, args[0])
        return outputs

    def _module_hook(self, run: Callable[[], Any], name: str, args: Any) -> Any:
        if name == "lr_scheduler_step":
            self._call(name, "on_before_scheduler_step", args[0])
        result = run()
        if name == "lr_scheduler_step":
            self._call(name, "on_after_scheduler_step", args[0])
        elif name == "optimizer_zero_grad":
            self._call("on_before_zero_grad", "on_after_zero_grad", args[-1])
        return result

    def _callback_hooks(self, run: Callable[[], None], name: str, args: Any) -> None:
        if name in _EVALUATION_ENDS:
            self._evaluation.close()
        _call(self._trainer, "_before_callbacks", name)
        run()
        _call(self._trainer, "_after_callbacks", name)

    def _after_closure(self, original: Callable[..., None], module: Any, optimizer: Optimizer) -> None:
        _call(self._trainer, "_edit_gradients", optimizer)
        original(module, optimizer)

    def _clip(self, original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        for hook in ("_edit_gradients", "_before_clipping"):
            _call(self._trainer, hook, getattr(optimizer, "_optimizer", optimizer))
        original(optimizer, *args, **kwargs)

    def _optimizer_step(self, original: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        scale = _stock_scale(self._trainer)
        result = original(optimizer, *args, **kwargs)
        if scale is not None:
            skipped = _stock_scale(self._trainer) < scale  # type: ignore[operator]
        else:
            step = getattr(getattr(self._trainer.precision_plugin, "run", None), "step", None)
            skipped = torch.zeros((), dtype=torch.bool, device="cpu") if step is None else step.last_skipped
        _call(self._trainer, "_edit_update", optimizer, skipped)
        self._call("on_before_optimizer_step", "on_after_optimizer_step", optimizer, skipped)
        return result
