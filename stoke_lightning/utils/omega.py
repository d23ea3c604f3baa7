"""OmegaConf's lists and dicts, in which Hydra hands settings over."""

import sys
from typing import Any

# A longer or deeper plain container is data, such as a dataset, and is not searched.
_MOST_ITEMS, _MOST_LEVELS = 200, 50


def without_omegaconf(value: Any, resolve: bool = True, _parents: tuple[int, ...] = ()) -> Any:
    """With plain lists and dicts in their place. A value that holds none is returned itself."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is None or id(value) in _parents:
        return value
    if isinstance(value, omegaconf.Container):
        return omegaconf.OmegaConf.to_container(value, resolve=resolve, throw_on_missing=resolve)
    if type(value) not in (dict, list, tuple) or len(value) > _MOST_ITEMS or len(_parents) > _MOST_LEVELS:
        return value
    items, parents = value.values() if isinstance(value, dict) else value, (*_parents, id(value))
    plain = [without_omegaconf(item, resolve, parents) for item in items]
    if all(new is old for new, old in zip(plain, items, strict=True)):
        return value
    return dict(zip(value, plain, strict=True)) if isinstance(value, dict) else type(value)(plain)
