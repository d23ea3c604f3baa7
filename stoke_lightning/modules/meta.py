"""Giving values to a module that was built on the meta device."""

from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor, nn

# A sentinel, written to both ends of new storage, that shows later whether anything initialized it.
_MARK, _MARK_BYTES = 0xA5, 16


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


def _ends(tensor: Tensor) -> list[Tensor]:
    raw = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    return [raw[:_MARK_BYTES], raw[-_MARK_BYTES:]]


class Blanks:
    """The tensors that came from the meta device, and that nothing has filled yet."""

    def __init__(self) -> None:
        self._tensors: set[Tensor] = set()

    def allocate(self, root: nn.Module, empty: Callable[[Tensor], Tensor]) -> None:
        def new(old: Tensor) -> Tensor | None:
            if not old.is_meta:
                return None
            return empty(old) if isinstance(old, nn.Parameter) else torch.empty_like(old, device="cpu")

        for tensor in replace_tensors(root, new):
            if tensor.numel():
                self._tensors.add(tensor)
                for end in _ends(tensor):
                    end.fill_(_MARK)

    def _still_blank(self) -> set[Tensor]:
        return {tensor for tensor in self._tensors if any(bool((end == _MARK).all()) for end in _ends(tensor))}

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
            replace_tensors(root, lambda tensor: torch.empty_like(tensor, device="meta") if tensor in blank else None)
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
    loaded = {tensor: tensor.clone() for tensor in tensors - blank}
    if reset := getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None)):
        reset()
    if model is not None:
        model._init_weights(module)  # type: ignore[operator]
    for tensor, value in loaded.items():
        tensor.copy_(value)
