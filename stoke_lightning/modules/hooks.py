"""Keeping this package's hooks apart from the user's, in torch's hook dicts."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch


def nothing(*_: Any) -> None:
    """Replaces our hooks in a copied or pickled module."""


class ModuleHook:
    """A hook that is not compiled, and becomes a no-op when its module is copied or pickled."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = torch.compiler.disable(function)

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    def __reduce__(self) -> Any:
        return partial, (nothing,)


@contextmanager
def without_users_hooks(tables: Iterable[dict[int, Any] | None]) -> Iterator[list[list[Callable[..., Any]]]]:
    """Take the user's hooks out of torch's tables for a while. Yields those of each table, for the caller to run."""
    users = [(table, {key: hook for key, hook in (table or {}).items() if not _is_ours(hook)}) for table in tables]
    for table, hooks in users:
        for key in hooks:
            del table[key]  # type: ignore[union-attr]
    try:
        yield [[*hooks.values()] for _, hooks in users]
    finally:
        for table, hooks in users:
            if table is not None:
                table.update(hooks)


def remove_our_hooks(copy: torch.nn.Module) -> None:
    """From a module that was copied during a run, so that it can be unpickled without this package."""
    tables = [table for name, table in vars(copy).items() if "_hooks" in name and isinstance(table, dict)]
    ours = {key for table in tables for key, hook in table.items() if _is_ours(hook)}
    for table in tables:  # some only hold the options of a hook, under its key
        for key in ours & table.keys():
            del table[key]


def _is_ours(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("stoke_lightning.")
