"""Giving values to a module that was built on the meta device."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from stoke_lightning.modules.pages import LARGE_BYTES
from stoke_lightning.modules.unread import Stored, Unread, assign, is_blank, is_unread, mark_blank


def replace_tensors(root: nn.Module, new: Callable[[Tensor], Tensor | None]) -> list[Tensor]:
    """Replace each parameter and buffer for which `new` gives a tensor, keeping ties. Returns the replacements."""
    made: dict[Tensor, Tensor | None] = {}
    for module in root.modules():
        for name, old in [*module._parameters.items(), *module._buffers.items()]:
            if old is not None and old not in made:
                made[old] = value = new(old)
                if value is not None and isinstance(old, nn.Parameter):
                    made[old] = nn.Parameter(value, old.requires_grad)
            if old is not None and made[old] is not None:
                setattr(module, name, made[old])
    return [tensor for tensor in made.values() if tensor is not None]


class Blanks:
    """The tensors that came from the meta device, and that nothing has filled yet."""

    def __init__(self) -> None:
        self._tensors: set[Tensor] = set()

    def allocate(self, root: nn.Module) -> None:
        """A large weight gets its room only when it is used, since a checkpoint may spare it that."""

        def new(old: Tensor) -> Tensor | None:
            if not old.is_meta:
                return None
            if isinstance(old, nn.Parameter) and old.is_floating_point() and old.nbytes >= LARGE_BYTES:
                return Unread(old, Stored(None, (old.dtype,)))
            return mark_blank(torch.empty_like(old, device="cpu"))

        self._tensors.update(tensor for tensor in replace_tensors(root, new) if tensor.numel())

    def _still_blank(self) -> set[Tensor]:
        return set(filter(is_blank, self._tensors))

    def give_back(self, root: nn.Module, tensors: set[Tensor] | None = None) -> None:
        """After a failure, return them to the meta device, so that nothing takes their memory for values."""
        blank, self._tensors = self._tensors if tensors is None else tensors, set()
        replace_tensors(root, lambda tensor: torch.empty_like(tensor, device="meta") if tensor in blank else None)

    @torch.no_grad()
    def initialise(self, root: nn.Module) -> None:
        """Fill what no checkpoint did, with each layer's own `reset_parameters`, then transformers' `_init_weights`."""
        if not (blank := self._still_blank()):
            self._tensors = set()
            return
        _initialise(root, blank, None, set())
        left = self._still_blank()
        names = [name for name, tensor in chain(root.named_parameters(), root.named_buffers()) if tensor in left]
        self._tensors = set()
        if names:
            self.give_back(root, blank)
            raise ValueError(
                f"{names} are on the meta device, and neither a checkpoint nor a `reset_parameters` method of their "
                "module gave them values. Add one, or build them off the meta device, in `configure_model`."
            )


def _initialise(module: nn.Module, blank: set[Tensor], model: nn.Module | None, done: set[nn.Module]) -> None:
    """Children first, as in a constructor. `model` is the nearest transformers model above."""
    done.add(module)
    model = module if hasattr(module, "_init_weights") and hasattr(module, "config") else model
    for child in module.children():
        if child not in done:
            _initialise(child, blank, model, done)
    tensors = {*module.parameters(), *module.buffers()}
    own = {*module.parameters(recurse=False), *module.buffers(recurse=False)}
    if not (own & blank or (tensors and tensors <= blank)):
        return
    loaded = {tensor: _copy_of(tensor) for tensor in tensors - blank}
    if reset := getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None)):
        reset()
    if model is not None:
        model._init_weights(module)  # type: ignore[operator]
    for tensor, value in loaded.items():
        if is_unread(value):
            assign(tensor, value)
        else:
            tensor.copy_(value)


def _copy_of(tensor: Any) -> Tensor:
    return Unread(tensor, replace(tensor.stored)) if is_unread(tensor) else tensor.clone()
