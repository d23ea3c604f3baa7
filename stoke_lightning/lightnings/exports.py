"""Public names that need a Lightning, and may be imported before it is known which."""

import sys
from abc import update_abstractmethods
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cache, update_wrapper
from typing import Any

from stoke_lightning.lightnings.classes import Assembled
from stoke_lightning.lightnings.importing import attached, in_use, load, waiting
from stoke_lightning.lightnings.names import module_for

# What every new Trainer of either Lightning gets, by the id of its handle.
GLOBAL_CALLBACKS: OrderedDict[int, Any] = OrderedDict()


def lazy_names(package: str, names: Sequence[str]) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A `__getattr__` and a `__dir__` for the package, whose missing names are in its module `_public`."""

    def find(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if attached:
            return _real(f"{package}._public", name)
        return (_early_class if name[0].isupper() else _early_function)(f"{package}._public", name)

    return find, lambda: sorted({*vars(sys.modules[package]), *names})


def _real(module: str, name: str) -> Any:
    return getattr(load(in_use(), module), name)


@cache
def _early_function(module: str, name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return _real(module, name)(*args, **kwargs)

    waiting.append(lambda: update_wrapper(call, _real(module, name)))
    return call


class _Layout:
    """Python lets a class change its bases only if the first keeps its memory layout."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        in_use()
        super().__init__(*args, **kwargs)


# It would hide the real constructors' signatures.
waiting.append(lambda: delattr(_Layout, "__init__"))


@cache
def _early_class(module: str, name: str) -> type:
    """A class that can be subclassed at once, and derives from the real one when a Lightning is imported."""
    cls: Any = Assembled(name, (_Layout,), {"__module__": module, "_recipe": (_real, (module, name))})

    def derive() -> None:
        cls._stands_for = real = _real(module, name)
        cls.__bases__, cls.__module__, cls.__doc__ = (_Layout, real), module_for(in_use(), module), real.__doc__
        derived = [cls]
        for each in derived:
            derived += update_abstractmethods(each).__subclasses__()

    waiting.append(derive)
    return cls
