"""Showing whole weights as the attributes of their modules. `parameters()` and `state_dict()` keep the parameters."""

import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stoke_lightning.engines.units.autocast import AutocastWeight
from stoke_lightning.engines.units.choice import Slots
from stoke_lightning.engines.units.gathered import GatheredCodes, GatheredWeight
from stoke_lightning.modules.casting import with_edits
from stoke_lightning.modules.quantized import is_packed
from stoke_lightning.modules.unrounded import mark
from stoke_lightning.sharding.layout import Slicing
from stoke_lightning.sharding.ops.dispatch import write_back


class _Parameters(dict[str, Any]):
    """A module's `_parameters`, where `torch.func.functional_call` puts other tensors and then what it found."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module._parameters)
        self._attributes = vars(module)

    def __setitem__(self, name: str, value: Any) -> None:
        if hasattr(self._attributes.get(name), "placement"):
            del self._attributes[name]
        param = value.param if hasattr(value, "placement") else value
        super().__setitem__(name, param)
        if param is not value and (value.placement.placed or {}).get(param) is value:
            self._attributes[name] = value

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())


class Placement:
    def __init__(self, slots: Slots) -> None:
        self.slots = slots
        # The whole weights that the attributes show now, if any.
        self.placed: dict[Tensor, Tensor] | None = None
        # Whether the user has written to a shard since the engine last gathered it.
        self.has_changed = True
        # `CastModule.gathered_unrounded`.
        self.unrounded: dict[Tensor, torch.dtype] = {}
        self._versions: dict[Tensor, int] = {}
        # Under tensor parallelism: the sliced parameters, and which slice this rank has. A training step places that,
        # and only the layer's own `forward` sees it.
        self.slicings: Mapping[Tensor, Slicing] = {}
        self.slice_number = 0

    def _is_slice(self, param: Tensor, weight: Tensor) -> bool:
        return param in self.slicings and weight.shape != param.shape

    def watch_modules(self, until: ExitStack) -> None:
        for module in {module for slots in self.slots.values() for module, _ in slots}:
            if not isinstance(module._parameters, _Parameters):
                module._parameters = _Parameters(module)
                until.callback(_make_plain, module)

    def place(self, weights: dict[Tensor, Tensor]) -> None:
        if weights is self.placed:
            return
        self.take_edits()
        self.placed, self._versions = weights, {param: weight._version for param, weight in weights.items()}
        for param, weight in weights.items():
            self.show(param, weight)

    def show(self, param: Tensor, weight: Tensor) -> None:
        if self._is_slice(param, weight):
            return
        if type(weight) is Tensor:
            weight.__class__ = GatheredCodes if is_packed(param) else GatheredWeight
        vars(weight).update(param=param, placement=self)
        if param in self.unrounded:
            mark(weight, self.unrounded[param])
        for module, name in self._slots_of(param):
            vars(module)[name] = weight
            _tell_rnn(module, name, weight)

    def unplace(self) -> None:
        try:
            self.take_edits()
        finally:
            for param in self.placed or ():
                for module, name in self.slots[param]:
                    if getattr(vars(module).get(name), "param", None) is param:
                        del vars(module)[name]
                        _tell_rnn(module, name, param)
            self.placed = None

    def _slots_of(self, param: Tensor) -> list[tuple[nn.Module, str]]:
        """Pruning and parametrizations register a parameter under another name, in its module or below."""
        slots = self.slots[param]
        if any(module._parameters.get(name) is not param for module, name in slots):
            modules = dict.fromkeys(inner for module, _ in slots for inner in module.modules())
            found = [(module, name) for module in modules for name, its in module._parameters.items() if its is param]
            self.slots[param] = list(dict.fromkeys([*slots, *found]))
            return found
        return slots

    def take_edits(self) -> None:
        for param, weight in (self.placed or {}).items():
            if weight._version != self._versions[param]:
                self._take_edit(param, weight)

    def _take_edit(self, param: Any, weight: Tensor) -> None:
        self._versions[param] = weight._version
        with torch.no_grad():
            values = _values(weight).to(param.dtype)
            if weight.dtype != param.dtype:
                layout = param.value.layout
                exact = with_edits(param.value.local, layout.take(values), weight.dtype)
                values[layout.take(torch.arange(len(values), device=values.device))] = exact.to(values.device)
            write_back(param.value, values)

    def whole(self, param: Tensor) -> Tensor | None:
        if (weight := (self.placed or {}).get(param)) is None or self._is_slice(param, weight):
            return None
        if weight._version != self._versions[param]:
            self._take_edit(param, weight)
        return _values(weight) if weight.dtype == param.dtype else None

    def before_rebinding(self, param: Tensor) -> None:
        """For the calls whose backward pass is still to come."""

    def note_write(self, param: Any, in_copy: bool) -> None:
        self.has_changed = True
        if (weight := (self.placed or {}).get(param)) is None:
            return
        if isinstance(weight, AutocastWeight):
            weight.note_write()
        if not in_copy:
            placed, self.placed = self.placed, None  # so that it is not read from the copy
            try:
                whole = param.value.ledger.read(param.value)
                if self._is_slice(param, weight):
                    whole = self.slicings[param].take(whole, self.slice_number).view(-1)
                _values(weight).copy_(whole)
            finally:
                self.placed = placed


@dataclass
class PlacedCopy:
    """Lets a sharded parameter use its placed weight, and keep that up to date."""

    placement: Placement
    param: Tensor

    def whole(self) -> Tensor | None:
        return self.placement.whole(self.param)

    def before_rebinding(self) -> None:
        self.placement.before_rebinding(self.param)

    def note_write(self, *, in_copy: bool) -> None:
        self.placement.note_write(self.param, in_copy)


def _make_plain(module: nn.Module) -> None:
    module._parameters = dict(module._parameters)


def _values(weight: Tensor) -> Tensor:
    """Flat, in the parameter's type, and with a version counter of its own."""
    if isinstance(weight, AutocastWeight):
        return weight.in_type(torch.float32).view(-1)
    values: Tensor = torch._C.TensorBase.data.__get__(weight)  # type: ignore[attr-defined]
    return values.view(-1)


def _tell_rnn(module: nn.Module, name: str, weight: Tensor) -> None:
    """An RNN keeps a list of its weights. Left to notice by itself, it would have cuDNN keep a whole copy of them."""
    if isinstance(module, nn.RNNBase) and name in module._flat_weights_names:
        index = module._flat_weights_names.index(name)
        module._flat_weights[index], module._flat_weight_refs[index] = weight, weakref.ref(weight)  # type: ignore
