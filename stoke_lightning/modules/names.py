"""Names of parameters and buffers as if nothing were compiled: `torch.compile` puts a module inside a wrapper."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from torch import nn

M = TypeVar("M", bound=nn.Module)

_INNER = "_orig_mod"


def uncompiled(module: M) -> M:
    """The module behind what `torch.compile` returned, or the module itself."""
    return getattr(module, _INNER, module)


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != _INNER)


def plain_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {plain_name(name): param for name, param in module.named_parameters()}


def with_plain_keys(state: Mapping[str, Any]) -> dict[str, Any]:
    return _renamed(state, plain_name)


def with_keys_of(module: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict that the module can load, whichever parts were compiled when it was saved."""
    return _renamed(state, partial(_live_name, module))


def _live_name(module: nn.Module | None, name: str) -> str:
    parts = []
    for part in plain_name(name).split("."):
        while module is not None and _INNER in module._modules:
            parts.append(_INNER)
            module = module._modules[_INNER]
        parts.append(part)
        module = None if module is None else module._modules.get(part)
    return ".".join(parts)


def _renamed(state: Any, rename: Callable[[str], str]) -> dict[str, Any]:
    if all(rename(key) == key for key in state):
        return state
    renamed = OrderedDict((rename(key), value) for key, value in state.items())
    if versions := getattr(state, "_metadata", None):  # by module; a wrapper and its module have one plain name
        vars(renamed)["_metadata"] = {rename(f"{key}.")[:-1] if key else key: its for key, its in versions.items()}
    return renamed
