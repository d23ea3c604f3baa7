"""Activation checkpointing of a block that adds to one of transformers' caches of keys and values."""

import copy
from collections.abc import Callable
from typing import Any

from torch.utils.checkpoint import checkpoint


def is_cache(value: Any) -> bool:
    """Or one of a cache's layers."""
    return hasattr(value, "get_seq_length")


def checkpointed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Backward gets each cache as it was before the call, or attention would see the keys twice."""
    if not any(map(is_cache, (*args, *kwargs.values()))):
        return checkpoint(function, *args, use_reentrant=False, **kwargs)
    named: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    before, is_again = _with_copied_caches({key: value for key, value in named.items() if is_cache(value)}), False

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_again
        if is_again:
            caches = _with_copied_caches(before)
            args = tuple(caches.get(index, value) for index, value in enumerate(args))
            kwargs = {name: caches.get(name, value) for name, value in kwargs.items()}
        is_again = True
        return function(*args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False, **kwargs)


def _with_copied_caches(value: Any) -> Any:
    """They share their tensors, which a cache replaces as it grows."""
    if type(value) is list:
        return [*map(_with_copied_caches, value)]
    if type(value) is dict:
        return {key: _with_copied_caches(each) for key, each in value.items()}
    if is_cache(value):
        value = copy.copy(value)
        vars(value).update(_with_copied_caches(vars(value)))
    return value
