"""Changing an object, a class or the environment for a while."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

_MISSING = object()


@contextmanager
def overriding(instance: object, /, **attributes: Any) -> Iterator[None]:
    """Give one object other attributes or methods for a while, and leave no trace."""
    before = {name: vars(instance).get(name, _MISSING) for name in attributes}
    vars(instance).update(attributes)
    try:
        yield
    finally:
        for name, value in before.items():
            vars(instance).pop(name, None)
            if value is not _MISSING:
                vars(instance)[name] = value


@contextmanager
def overriding_class(cls: type, **attributes: Any) -> Iterator[None]:
    """As `overriding`, for a class."""
    before = {name: vars(cls).get(name, _MISSING) for name in attributes}
    for name, value in attributes.items():
        setattr(cls, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            delattr(cls, name) if value is _MISSING else setattr(cls, name, value)


class _Wrapped:
    """A method wrapper that can be removed in any order, since callbacks end in the order in which they started."""

    def __init__(self, instance: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._attributes, self._name, self._original = vars(instance), name, getattr(instance, name)
        self._before = self._attributes.get(name, _MISSING)
        self._wrapper: Callable[..., Any] | None = wrapper
        self.__wrapped__ = inspect.unwrap(self._original)  # by which Lightning tells whether a hook is overridden
        self._attributes[name] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._wrapper is None:
            return self._original(*args, **kwargs)
        return self._wrapper(self._original, *args, **kwargs)

    def remove(self) -> None:
        self._wrapper = None
        while isinstance(outer := self._attributes.get(self._name), _Wrapped) and outer._wrapper is None:
            del self._attributes[self._name]
            if outer._before is not _MISSING:
                self._attributes[self._name] = outer._before


def wrap(until: ExitStack, instance: object, **wrappers: Callable[..., Any]) -> None:
    """Wrap each named method until `until` closes. A wrapper gets the original method as its first argument."""
    for name, wrapper in wrappers.items():
        until.callback(_Wrapped(instance, name, wrapper).remove)


def within(context: Callable[[], AbstractContextManager[Any]]) -> Callable[..., Any]:
    """A wrapper that makes each call in a new context."""

    def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with context():
            return original(*args, **kwargs)

    return wrapper


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set variables that a library reads as it starts, and keep them from the processes that start later."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
