"""Calling the hooks that Lightning lacks. A Trainer without a callback that has them runs as it always does."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loops import _EvaluationLoop, _FitLoop
from lightning.pytorch.trainer.states import TrainerFn
from torch.optim import Optimizer
from typing_extensions import override

from stoke_lightning.lightnings.classes import EitherLightning
from stoke_lightning.lightnings.exports import GLOBAL_CALLBACKS
from stoke_lightning.trainer import plain_calls
from stoke_lightning.trainer.callbacks import stock_scale
from stoke_lightning.trainer.internals import adopted, callbacks_of, logging_as
from stoke_lightning.trainer.loaders import keep_the_run_from_workers
from stoke_lightning.trainer.patches import Patch, checked_subclass, specialize
from stoke_lightning.trainer.run import run_of
from stoke_lightning.trainer.state import agree_on_checkpoint, sharing_the_check

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")
_EVALUATION_STARTS = ("on_validation_start", "on_test_start", "on_predict_start")
_EVALUATION_ENDS = ("on_validation_end", "on_test_end", "on_predict_end")

# Closed when the Trainer's current run ends, in whatever way.
_UNTIL_RUN_ENDS: WeakKeyDictionary[Trainer, ExitStack] = WeakKeyDictionary()
# Of the Trainers that are in their loops. Several may be: in threads, or one within a hook of another.
_STAGES: dict[Trainer, "_Stage"] = {}


class HasExtraHooks(Callback, EitherLightning):
    """`callbacks.StokeCallback` declares them."""


def install() -> None:
    Patch.CALLBACKS_INIT.install(_add_global_callbacks)
    Patch.RUN.install(_run)
    Patch.ATTACH_CALLBACKS.install(_enter_fit)
    Patch.RUN_STAGE.install(_run_stage)
    Patch.OPEN_CHECKPOINT.install(_load)
    Patch.DUMP_CHECKPOINT.install(_dump)
    Patch.STRATEGY_HOOK.install(partial(_in_stage, _Stage._strategy_hook, plain_calls.strategy_hook))
    Patch.MODULE_HOOK.install(partial(_in_stage, _Stage._module_hook, plain_calls.module_hook))
    Patch.CALLBACK_HOOKS.install(partial(_in_stage, _Stage._callback_hooks, plain_calls.callback_hooks))


def _listeners(trainer: Trainer) -> list[HasExtraHooks]:
    return [callback for callback in callbacks_of(trainer) if isinstance(callback, HasExtraHooks)]


def _call(trainer: Trainer, hook: str, *args: Any) -> None:
    for callback in _listeners(trainer):
        getattr(callback, hook)(trainer, trainer.lightning_module, *args)


# Around a run


def _add_global_callbacks(original: Callable[..., None], self: Any, callbacks: Any, *args: Any, **kwargs: Any) -> None:
    adopted(callbacks)
    if GLOBAL_CALLBACKS:
        adopted(list(GLOBAL_CALLBACKS.values()), also=Callback)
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
    trainer = connector.trainer
    adopted([c for c in callbacks_of(trainer) if c in GLOBAL_CALLBACKS.values()], also=Callback)
    adopted(callbacks_of(trainer))  # another Trainer may have had them since
    original(connector)
    if (until := _UNTIL_RUN_ENDS.get(trainer)) is not None and (_listeners(trainer) or run_of(trainer)):
        keep_the_run_from_workers(trainer, until)
        if trainer.state.fn == TrainerFn.FITTING:
            _call(trainer, "on_enter_fit", until)


def _run_stage(original: Callable[..., Any], trainer: Trainer) -> Any:
    """Between the strategy's setup and its teardown, so that both sets of wrappers come off in the right order."""
    with ExitStack() as until:
        if _listeners(trainer):
            _STAGES[trainer] = _Stage(trainer, until)
            until.callback(_STAGES.pop, trainer, None)
        return original(trainer)


def _in_stage(hook: Any, plain: Any, original: Any, trainer: Trainer, hook_name: str, *args: Any, **kwargs: Any) -> Any:
    if plain_calls.are_enough(trainer):
        original = plain
    # Monitors have a call of their own for some hooks, which is not a second occasion.
    if (stage := _STAGES.get(trainer)) is None or kwargs.get("monitoring_callbacks"):
        result = original(trainer, hook_name, *args, **kwargs)
        return adopted(result) if hook_name == "configure_callbacks" else result
    return hook(stage, partial(original, trainer, hook_name, *args, **kwargs), hook_name, args)


# Checkpoints


def _load(
    original: Callable[..., None], connector: Any, checkpoint_path: Any = None, *args: Any, **kwargs: Any
) -> None:
    if checkpoint_path:
        _call(connector.trainer, "on_before_load_checkpoint", str(checkpoint_path))
    if hasattr(strategy := connector.trainer.strategy, "agree_on"):
        plugin = getattr(strategy.checkpoint_io, "checkpoint_io", strategy.checkpoint_io)  # within `AsyncCheckpointIO`
        with sharing_the_check(strategy, checkpoint_path if hasattr(plugin, "fingerprint") else None):
            original(connector, checkpoint_path, *args, **kwargs)
        agree_on_checkpoint(strategy, checkpoint_path, connector._loaded_checkpoint, getattr(plugin, "fingerprint", 0))
    else:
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


# Within the loops


@contextmanager
def _entering(trainer: Trainer, hook: str) -> Iterator[None]:
    with ExitStack() as stack:
        if trainer in _STAGES and not trainer.testing:
            _call(trainer, hook, stack)
        yield


@checked_subclass
class HookedFitLoop(_FitLoop):
    @override
    def run(self) -> None:
        with _entering(self.trainer, "on_enter_train"):
            super().run()


@checked_subclass
class HookedEvaluationLoop(_EvaluationLoop):
    @override
    def run(self) -> Any:
        with _entering(self.trainer, "on_enter_validate"):
            return super().run()


class _Stage:
    """The hooks within the loops of one `fit`, `validate`, `test` or `predict`."""

    def __init__(self, trainer: Trainer, until: ExitStack) -> None:
        self._trainer = trainer
        self._evaluation = until.enter_context(ExitStack())
        specialize(trainer.fit_loop, HookedFitLoop, until)
        for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop):
            specialize(loop, HookedEvaluationLoop, until)
        Patch.OPTIMIZER_STEP.on(trainer.precision_plugin, self._optimizer_step, until)
        Patch.BEFORE_CLIPPING.on(trainer.precision_plugin, self._after_closure, until)
        if not trainer.lightning_module.automatic_optimization:
            Patch.CLIP.on(trainer.precision_plugin, self._clip, until)

    def _call(self, logs_as: str, hook: str, *args: Any) -> None:
        with logging_as(self._trainer, logs_as):
            _call(self._trainer, hook, *args)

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
        scale = stock_scale(self._trainer)
        result = original(optimizer, *args, **kwargs)
        if scale is not None:
            skipped = stock_scale(self._trainer) < scale  # type: ignore[operator]
        else:
            step = run.step if (run := run_of(self._trainer)) else None
            skipped = torch.zeros((), dtype=torch.bool, device="cpu") if step is None else step.last_skipped
        _call(self._trainer, "_edit_update", optimizer, skipped)
        self._call("on_before_optimizer_step", "on_after_optimizer_step", optimizer, skipped)
        return result
