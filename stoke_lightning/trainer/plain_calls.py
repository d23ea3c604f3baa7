"""Calling hooks as Lightning does, less what it spends on a profiler that records nothing.

A training batch makes over twenty such calls. Each of Lightning's formats two names, enters a context, and goes twice
through `nn.Module.__setattr__`.
"""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping
from lightning.pytorch.profilers import PassThroughProfiler

from stoke_lightning.trainer.run import run_of

# By which `self.log` knows the hook that it is called from.
_HOOK = "_current_fx_name"


def are_enough(trainer: Trainer) -> bool:
    if type(getattr(trainer, "profiler", None)) is not PassThroughProfiler or (run := run_of(trainer)) is None:
        return False
    return run.engine is not None and run.engine.wrapped


def module_hook(trainer: Trainer, name: str, /, *args: Any, pl_module: Any = None, **kwargs: Any) -> Any:
    module = trainer.lightning_module if pl_module is None else pl_module
    return _call(module, name, getattr(module, name), args, kwargs)


def strategy_hook(trainer: Trainer, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _call(trainer.lightning_module, name, getattr(trainer.strategy, name), args, kwargs)


def callback_hooks(
    trainer: Trainer, name: str, /, *args: Any, monitoring_callbacks: bool | None = None, **kwargs: Any
) -> None:
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if monitoring_callbacks in (None, isinstance(callback, (EarlyStopping, Checkpoint))):
            module = trainer.lightning_module
            _call(module, name, getattr(callback, name), (trainer, module, *args), kwargs)


def _call(module: Any, name: str, hook: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not callable(hook):
        return None
    attributes = vars(module)
    before, attributes[_HOOK] = attributes[_HOOK], name
    result = hook(*args, **kwargs)
    attributes[_HOOK] = before
    return result
