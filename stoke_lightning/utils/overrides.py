"""Changing an object, a class or the environment for a while."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

_MISSING = object()


@contextmanager
def overriding(instance: object, **attributes: Any) -> Iterator[None]:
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
    """As `overriding`, where Lightning makes the object itself, or calls the class."""
    before = {name: vars(cls).get(name, _MISSING) for name in attributes}
    for name, value in attributes.items():
        setattr(cls, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            delattr(cls, name) if value is _MISSING else setattr(cls, name, value)


def wrap(until: ExitStack, instance: object, **wrappers: Callable[..., Any]) -> None:
    """Put a wrapper in the place of each named method. It gets that method as its first argument."""
    wrapped = {name: partial(wrapper, getattr(instance, name)) for name, wrapper in wrappers.items()}
    until.enter_context(overriding(instance, **wrapped))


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
