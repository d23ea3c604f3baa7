"""A module that arrives in half precision, whose weights would lose small updates.

If all of those weights train, it becomes an fp32 module for good. Otherwise it keeps its types, since frozen weights
may be most of its memory, and those that train get fp32 masters.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from stoke_lightning.modules.casting import HALF_TYPES, with_edits
from stoke_lightning.modules.names import plain_name
from stoke_lightning.modules.quantized import is_quantized_layer
from stoke_lightning.modules.unread import is_unread, unrounded

# By parameter, between runs.
_MASTERS = WeakIdKeyDictionary()


def master_of(param: Tensor) -> Tensor:
    """What its last run has left of it in fp32, with the changes since. Without such a run, the parameter's data."""
    master = _MASTERS.get(param)
    if master is None or master.shape != param.shape or param.dtype not in HALF_TYPES:
        return param.detach() if is_unread(param) else param.data
    return with_edits(master, param.data, param.dtype)


class Arrival:
    def __init__(self, module: nn.Module, *, has_masters: bool) -> None:
        self._module = module
        # A 4-bit layer has its own types.
        self._quantized = {p for layer in filter(is_quantized_layer, module.modules()) for p in layer.parameters(False)}
        half: dict[Tensor, torch.dtype] = {
            p: p.dtype for p in module.parameters() if p.dtype in HALF_TYPES and p not in self._quantized
        }
        self.becomes_fp32 = bool(half) and (all(param.requires_grad for param in half) or not has_masters)
        # Of the half-precision weights of a module that keeps its types.
        self.types = {} if self.becomes_fp32 else half

    @torch.no_grad()
    def widen(self, saved: Mapping[str, Tensor], optimized: Collection[str]) -> None:
        """`saved` was just loaded into the module, which has rounded it. `optimized` names what its optimizers held."""
        buffers = () if self.types else self._module.named_buffers()
        for name, tensor in (*self._module.named_parameters(), *buffers):
            if tensor.dtype not in HALF_TYPES or tensor in self._quantized:
                continue
            is_frozen = tensor in self.types and not tensor.requires_grad and tensor not in _MASTERS
            exact: Any = saved.get(name)
            is_wider = isinstance(exact, Tensor) and (exact.shape, exact.dtype) == (tensor.shape, torch.float32)
            if is_frozen and not (is_wider and plain_name(name) in optimized):
                continue
            if not is_wider:
                exact = master_of(tensor)
            elif (unread := unrounded(tensor, exact)) is not None:
                exact = unread
            else:
                exact = with_edits(torch.empty_like(tensor, dtype=torch.float32).copy_(exact), tensor, tensor.dtype)
            exact = exact.to(tensor.device, torch.float32)
            if not (is_frozen and torch.equal(exact, tensor.data)):  # it was unfrozen before the checkpoint
                tensor.grad = None
                tensor.data = exact
                _MASTERS.pop(tensor, None)

    def restore(self, building: Callable[[], AbstractContextManager[None]]) -> None:
        """After the run. Checkpoints and later runs still find the masters."""
        with building() if self.types else nullcontext():
            for param, dtype in self.types.items():
                if param.dtype == torch.float32 and not param.is_meta:
                    _MASTERS[param] = param.data.cpu()
                    param.data = param.data.to(dtype)
