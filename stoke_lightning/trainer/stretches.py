"""Entering a context around stretches of a fit that Lightning has no hook for, or none outside all other callbacks'."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from lightning.pytorch import Trainer

Context = Callable[[], AbstractContextManager[Any]]


class _Surrounded:
    """Unlike `wrap`, these may be taken off in any order: callbacks end in the order in which they started."""

    def __init__(self, instance: object, name: str, context: Context) -> None:
        self._instance, self._name, self._method = instance, name, getattr(instance, name)
        self._before = vars(instance).get(name)
        self._context: Context | None = context
        vars(instance)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._context is None:
            return self._method(*args, **kwargs)
        with self._context():
            return self._method(*args, **kwargs)

    def remove(self) -> None:
        self._context, attributes = None, vars(self._instance)
        while isinstance(outer := attributes.get(self._name), _Surrounded) and outer._context is None:
            del attributes[self._name]
            if outer._before is not None:
                attributes[self._name] = outer._before


def surround(instance: object, name: str, context: Context, until: ExitStack) -> None:
    until.callback(_Surrounded(instance, name, context).remove)


def surround_validation(trainer: Trainer, context: Context, until: ExitStack) -> None:
    """Each validation within a fit, with the making of its loaders and every callback's hooks."""
    surround(trainer.fit_loop.epoch_loop.val_loop, "run", context, until)


def is_tearing_down(trainer: Trainer) -> bool:
    return trainer.lightning_module._current_fx_name == "teardown"
