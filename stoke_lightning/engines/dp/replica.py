"""A module's state on another device, for one batch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn


class Replica:
    """Copies of the parameters, buffers and attributes, which take the place of the originals while a part runs.

    The modules stay the same objects. Copies of them, as torch's DataParallel makes, would be bypassed by all that
    holds a module or a bound method: casts, hooks, closures and compiled code.
    """

    def __init__(self, modules: Sequence[nn.Module], home: torch.device, device: torch.device) -> None:
        """`modules` starts with the root. With none, it stands for the module itself."""
        self.device, self._home = device, home
        # For each tensor, its copy. So ties are kept.
        self._copies: dict[Tensor, Tensor] = {}
        self._places: list[dict[str, Any]] = [
            place for module in modules for place in (vars(module), module._parameters, module._buffers)
        ]
        # A tensor made in inference mode would have no version, by which edits are found.
        with torch.inference_mode(False):
            self._contents = [{key: self._copy(value) for key, value in place.items()} for place in self._places]
        self._at_start = {key: (value, _version(value)) for key, value in (self._contents or [{}])[0].items()}

    def _copy(self, value: Any) -> Any:
        if isinstance(value, torch.device):  # as `LightningModule.device`
            return self.device if value == self._home else value
        if not isinstance(value, Tensor):
            return value
        if value not in self._copies:
            device = self.device if value.device == self._home else value.device
            if isinstance(value, nn.Parameter):
                self._copies[value] = nn.Parameter(value.detach().to(device, copy=True), value.requires_grad)
                vars(self._copies[value]).update(vars(value))
            else:
                self._copies[value] = value.to(device, copy=True)
        return self._copies[value]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        originals = [dict(place) for place in self._places]
        try:
            _fill(self._places, self._contents)
            with torch.accelerator.device_index(None if self.device.type == "cpu" else self.device.index):
                yield
            self._contents = [dict(place) for place in self._places]
        finally:
            _fill(self._places, originals)

    def lost_attributes(self) -> list[str]:
        """The root's attributes that this part has set to a number or tensor that the module may not have."""
        lost = []
        for key, value in (self._contents or [{}])[0].items():
            before, version = self._at_start.get(key, (None, None))
            if value is before and _version(value) == version:
                continue
            kept = self._places[0].get(key)
            if isinstance(value, Tensor) or (isinstance(value, Number) and value != kept):
                lost.append(key)
        return lost

    def hand_over_gradients(self) -> None:
        """Add them to the originals' through autograd, so that hooks on the parameters see them."""
        params, grads = [], []
        for param, twin in self._copies.items():
            if isinstance(twin, nn.Parameter) and twin.grad is not None:
                params.append(param)
                grads.append(twin.grad.to(param.device))
                twin.grad = None
        if params:
            torch.autograd.backward(params, grads)

    def free_weights(self) -> None:
        """After the last backward. A loss that the user keeps without detaching it would keep them all."""
        for twin in self._copies.values():
            if isinstance(twin, nn.Parameter) and twin.layout == torch.strided:
                twin.data = twin.new_empty(0)


def _version(value: Any) -> int | None:
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None


def _fill(places: list[dict[str, Any]], contents: list[dict[str, Any]]) -> None:
    for place, content in zip(places, contents, strict=True):
        place.update(content)
        if len(place) > len(content):
            for key in place.keys() - content.keys():
                del place[key]
