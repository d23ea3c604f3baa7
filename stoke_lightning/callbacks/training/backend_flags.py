"""The flags of `torch.backends`, as the installed torch has them: finding, checking, setting and restoring them."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import torch

from stoke_lightning.utils.settings import flag, integer, suggest, text

Value = bool | int | str


class _Flag(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]

    def read(self) -> Any:
        """None where torch refuses to say, as for `allow_tf32` once an `fp32_precision` contradicts it."""
        with suppress(RuntimeError):
            return self.get()


def _find(owner: Any, prefix: str) -> Iterator[tuple[str, _Flag]]:
    """torch keeps no list. A flag is a descriptor, a name that a `__setattr__` knows, or a pair of functions."""
    members = vars(owner) if isinstance(owner, ModuleType) else {}
    if isinstance(members.get("m"), ModuleType):  # a module that has put an object with descriptors in its place
        members = {**vars(members["m"]), **members}
    members = {name: member for name, member in {**members, **vars(type(owner))}.items() if not name.startswith("_")}
    names = [name for name in members if hasattr(vars(type(owner)).get(name), "__set__")]
    if inspect.isfunction(setter := type(owner).__setattr__):
        names += [name for name in setter.__code__.co_consts if isinstance(name, str) and name.isidentifier()]
    for name in names:
        yield prefix + name, _Flag(partial(getattr, owner, name), partial(setattr, owner, name))
    for name, member in members.items():
        if name.endswith("_enabled") and inspect.isfunction(member):
            plain = name.removeprefix("get_")
            if change := members.get(f"set_{plain}") or members.get(f"enable_{plain.removesuffix('_enabled')}"):
                yield prefix + plain, _Flag(member, change)
        elif isinstance(member, ModuleType):
            # Reading the flags of `python_native` would load compilers.
            if member.__name__ == f"torch.backends.{prefix}{name}" and name != "python_native":
                yield from _find(member, f"{prefix}{name}.")
        elif name not in names and type(member).__module__.startswith("torch.backends"):
            yield from _find(member, f"{prefix}{name}.")


@cache
def _known() -> dict[str, tuple[_Flag, type]]:
    """In the order in which to restore them: a flag that changes others comes before them."""
    found = {}
    for name, candidate in _find(torch.backends, ""):
        with suppress(AttributeError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                kind = type(candidate.get())
            except RuntimeError:
                kind = bool if name.endswith("allow_tf32") else object
            if kind in (bool, int, str):
                found[name] = candidate, kind
    return dict(sorted(found.items(), key=lambda item: (item[0].endswith("fp32_precision"), item[0].count("."))))


def check(given: Iterable[tuple[Any, Any]]) -> dict[str, Value]:
    """The flags under torch's names and in its types. A value that is a dict holds the flags below its name."""
    values: dict[str, Value] = {}
    for spelling, value in _flatten(given, ""):
        name = spelling.lower().removeprefix("torch.").removeprefix("backends.")
        if name not in _known():
            raise ValueError(
                f"torch {torch.__version__} has no flag {spelling!r} in torch.backends.{suggest(name, _known())} Its "
                f"flags are: {', '.join(sorted(_known()))}."
            )
        if name in values:
            raise ValueError(f"The flag {name} is given twice.")
        kind = _known()[name][1]
        if kind is str:
            values[name] = text(name, value).strip().lower()
        else:
            values[name] = flag(name, value) if kind is bool else integer(name, value, 0)
    apply(values)()  # only torch knows which values it takes
    return values


class Pairs(list[tuple[Any, Any]]):
    """A mapping of a file, which may have a key twice."""


def _flatten(pairs: Iterable[tuple[Any, Any]], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in pairs:
        name = prefix + str(key).strip()
        if isinstance(value, (Mapping, Pairs)):
            yield from _flatten(value.items() if isinstance(value, Mapping) else value, f"{name}.")
        else:
            yield name, value


def apply(values: Mapping[str, Value]) -> Callable[[], None]:
    """Set the flags. Returns a function that restores them, and any other flags that changed as a side effect."""
    # The matmul precision is not in `torch.backends`, but `allow_tf32` overwrites it.
    matmul = _Flag(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)
    flags = {"float32_matmul_precision": matmul, **{name: found for name, (found, _) in _known().items()}}
    before = {name: found.read() for name, found in flags.items()}

    def restore(names: Iterable[str]) -> None:
        wanted = {name: found.read() for name, found in flags.items()} | {name: before[name] for name in names}
        for name, value in [*wanted.items()] * 2:  # `allow_tf32` may overwrite what came before it
            if value is not None and flags[name].read() != value:
                flags[name].set(value)

    for name, value in values.items():
        try:
            flags[name].set(value)
            if (found := flags[name].read()) not in (value, None) and value != "none":  # which means "inherit"
                raise ValueError(f"it stays {found!r}")
        except (RuntimeError, ValueError, TypeError) as error:
            restore(flags)
            raise ValueError(f"{name}={value!r} is not valid here: {str(error).strip().rstrip('.')}.") from None
    return partial(restore, [name for name, found in flags.items() if name in values or found.read() != before[name]])
