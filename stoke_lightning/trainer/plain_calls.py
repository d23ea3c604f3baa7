"""Calling hooks as Lightning does, less what it spends on a profiler that records nothing.

A training batch makes over twenty such calls. Each of Lightning's formats two names, enters a context, and goes twice
through `nn.Module.__setattr__`.
"""

from types import FrameType
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.trainer import call

# By which `self.log` knows the hook that it is called from.
_HOOK = "_current_fx_name"


def are_enough(trainer: Trainer) -> bool:
    return type(getattr(trainer, "profiler", None)) is PassThroughProfiler


def module_hook(trainer: Trainer, hook_name: str, /, *args: Any, pl_module: Any = None, **kwargs: Any) -> Any:
    pl_module = trainer.lightning_module if pl_module is None else pl_module
    return _call(pl_module, hook_name, getattr(pl_module, hook_name), args, kwargs)


def strategy_hook(trainer: Trainer, hook_name: str, /, *args: Any, **kwargs: Any) -> Any:
    pl_module = trainer.lightning_module
    return _call(pl_module, hook_name, getattr(trainer.strategy, hook_name), args, kwargs)


def callback_hooks(
    trainer: Trainer, hook_name: str, /, *args: Any, monitoring_callbacks: bool | None = None, **kwargs: Any
) -> None:
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if monitoring_callbacks in (None, isinstance(callback, (EarlyStopping, Checkpoint))):
            pl_module = trainer.lightning_module
            _call(pl_module, hook_name, getattr(callback, hook_name), (trainer, pl_module, *args), kwargs)


def hook_called_by(frame: FrameType) -> tuple[str, Any] | None:
    """The hook's name, and the callback or else the module, if the frame is of one of these calls or of Lightning's."""
    names = frame.f_locals if frame.f_globals.get("__name__") in (__name__, call.__name__) else {}
    return (names["hook_name"], names.get("callback", names.get("pl_module"))) if "hook_name" in names else None


def _call(module: Any, name: str, hook: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not callable(hook):
        return None
    attributes = vars(module)
    before, attributes[_HOOK] = attributes[_HOOK], name
    result = hook(*args, **kwargs)
    attributes[_HOOK] = before
    return result
