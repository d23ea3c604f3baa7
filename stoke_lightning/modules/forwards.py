"""Standing in front of a module's `forward` for the length of a run."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn

from stoke_lightning.utils.overrides import overriding


class Forward:
    """Stands in front of a module's `forward`, which it gets first. A copy of the module has only that."""

    def __init__(self, function: Callable[..., Any], original: Callable[..., Any]) -> None:
        update_wrapper(self, original, updated=())  # some callers inspect the signature of `forward`
        self._function, self._original = torch.compiler.disable(function, recursive=False), original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._original, *args, **kwargs)

    def __reduce__(self) -> Any:
        return partial, (self._original,)


def replace_forward(module: nn.Module, function: Callable[..., Any], until: ExitStack) -> None:
    until.enter_context(overriding(module, forward=Forward(function, module.forward)))
