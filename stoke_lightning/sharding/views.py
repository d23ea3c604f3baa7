"""A tensor of the whole shape, whose sizes and strides say which elements of a `Value` it shows."""

from collections.abc import Sequence
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from stoke_lightning.sharding.threads import read_in_background
from stoke_lightning.sharding.values import Value


class View(Tensor):
    """The geometry of a sharded tensor, with no memory of its own. `ShardedTensor` adds the operators."""

    value: Value
    # The class of new views.
    kind: ClassVar[type["View"]]

    @property
    def covers(self) -> bool:
        """Whether it shows every element of its value, in order."""
        value = self.value
        return self.numel() == value.layout.numel and self.dtype == value.local.dtype and self.is_contiguous()

    def within(self, whole: Tensor) -> Tensor:
        """The same view of the whole, flat value."""
        whole = whole if whole.dtype == self.dtype else whole.view(self.dtype)
        return whole.as_strided(self.shape, self.stride(), whole.storage_offset() + self.storage_offset())

    def outline(self) -> Tensor:
        """The same view on the meta device."""
        numel = self.value.layout.numel * self.value.local.itemsize // self.itemsize
        return self.within(torch.empty(numel, dtype=self.dtype, device="meta"))

    def whole(self) -> Tensor:
        """A plain tensor, which the caller must not change or keep."""
        value = self.value
        whole = read_in_background(value) if value.ledger.in_background else value.ledger.read(value)
        return View.within(self, whole)  # the run may have ended meanwhile, and made this a plain tensor

    def show(self, value: Value) -> None:
        if (before := vars(self).get("value")) is not None and before.tensors is not None:
            before.tensors.pop(id(self), None)
        self.value = value
        if value.tensors is None:
            value.tensors = WeakValueDictionary()
        value.tensors[id(self)] = self


def make_view(value: Value, shape: Sequence[int], device: torch.device | None = None, **geometry: Any) -> View:
    """`geometry` may have `strides`, `storage_offset` and `dtype`. The shard may be offloaded from `device`."""
    if torch.is_inference_mode_enabled():  # a view of a normal tensor must be a normal tensor
        with torch.inference_mode(False):
            return make_view(value, shape, device, **geometry)
    geometry.setdefault("dtype", value.local.dtype)
    view = Tensor._make_wrapper_subclass(View.kind, shape, device=device or value.ledger.ranks.device, **geometry)
    torch._C._set_throw_on_mutable_data_ptr(view)  # a C++ extension would write to address 0
    view.value = value
    return view


def view_like(value: Value, like: Tensor, device: torch.device) -> View:
    """A view with the geometry of `like`, registered with the value since the user may keep it."""
    geometry = {"strides": like.stride(), "storage_offset": like.storage_offset(), "dtype": like.dtype}
    view = make_view(value, like.shape, device, **geometry)
    view.show(value)
    return view


def views_of(value: Value) -> list[View]:
    return [] if value.tensors is None else list(value.tensors.values())


def set_geometry(view: View, like: View) -> None:
    """torch lets one view take the type, sizes and strides of another of its class."""
    torch._C.TensorBase.data.__set__(view, like)  # type: ignore[attr-defined]
