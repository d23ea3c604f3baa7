"""Moving an object that was made for one Lightning to the other."""

import copyreg
from abc import ABC, ABCMeta
from functools import cache
from operator import attrgetter
from typing import Any, TypeVar

from stoke_lightning.lightnings.importing import attached, in_use, load
from stoke_lightning.lightnings.names import LIGHTNING, is_facing, lightning_of, module_for

T = TypeVar("T")


def _identity(cls: type) -> tuple[str, str]:
    cls = vars(cls).get("_stands_for", cls)
    return module_for(LIGHTNING, cls.__module__), cls.__qualname__


def is_instance(value: object, cls: type) -> bool:
    """`isinstance`, for this class of Lightning's or the other Lightning's class of that name."""
    return _identity(cls) in map(_identity, type(value).__mro__)


class EitherLightning(ABC):  # noqa: B024
    """A class that either Trainer takes. `isinstance` does not tell its two copies apart."""

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        return (is_facing(cls.__module__) and _identity(cls) in map(_identity, other.__mro__)) or NotImplemented


class Assembled(ABCMeta):
    """A class that is made at run time. `_recipe` is the call that returns it, by which it is pickled."""

    def mro(cls) -> list[type]:
        return [cls, *vars(cls)["_order"]] if "_order" in vars(cls) else super().mro()

    def __getattr__(cls, name: str) -> Any:
        """A class that is used while it waits for its base imports the default Lightning."""
        if not attached and (name == "__signature__" or not name.startswith("_")):
            in_use()
        return super().__getattribute__(name)


copyreg.pickle(Assembled, lambda cls: vars(cls).get("_recipe", cls.__qualname__))


def _counterpart(lightning: str, cls: type) -> type:
    if lightning_of(cls.__module__) in (None, lightning):
        return cls
    return attrgetter(cls.__qualname__)(load(lightning, cls.__module__))


@cache
def class_for(lightning: str, cls: type) -> type:
    """A user's subclass stays in the MRO, above that Lightning's bases, so its `super()` calls reach those."""
    if "_order" in vars(cls):
        return class_for(lightning, cls.__bases__[0])
    order = tuple(dict.fromkeys(_counterpart(lightning, base) for base in cls.__mro__))
    if order[0].__mro__ == order:
        return order[0]
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return Assembled(cls.__name__, (cls,), {**names, "_order": order, "_recipe": (class_for, (lightning, cls))})


def adopt(lightning: str, value: T, also: type | None = None) -> T:
    """Move our objects within `value`, and any instance of `also`, to that Lightning, in place."""
    seen: set[int] = set()
    pending: list[Any] = [value] if len(attached) > 1 else []
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if type(item) in (list, tuple, dict):
            pending += item.values() if isinstance(item, dict) else item
        own: type = type(item)
        moves = any(is_facing(base.__module__) for base in own.__mro__) or (also and is_instance(item, also))
        if moves and (cls := class_for(lightning, own)) is not own:
            object.__setattr__(item, "__class__", cls)
            pending += getattr(item, "__dict__", {}).values()
    return value
