"""The tensor that user code sees in place of a shard. It acts as the whole tensor."""

import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _foreach_utils

from stoke_lightning.distributed.places import users_place
from stoke_lightning.modules.swapping import become
from stoke_lightning.sharding.ops import dispatch
from stoke_lightning.sharding.threads import pin_in_background
from stoke_lightning.sharding.values import Value
from stoke_lightning.sharding.views import View, make_view, set_geometry, view_like, views_of


class ShardedTensor(View):
    """Operators go through `__torch_dispatch__`, below autograd. The methods here are those that bypass it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    __setattr__ = object.__setattr__

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch.run(op, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return view_like(self.value, self, self.device)

    @data.setter
    def data(self, new: Tensor) -> None:
        if isinstance(self, ShardedParameter) and self.value.held:
            self._replace_values(new)
        elif isinstance(new, View):
            set_geometry(self, view_like(new.value, new, new.device))
            self.show(new.value)
        else:
            value = self.value.ledger.wrap_whole(new)
            set_geometry(self, make_view(value, new.shape, new.device))
            self.show(value)

    @torch.no_grad()
    def _replace_values(self, new: Tensor) -> None:
        """`param.data = new`: copy into the engine's shard, and point older views at a copy of the old values."""
        value = self.value
        if (new.shape, new.dtype, new.device) != (self.shape, self.dtype, self.device):
            raise RuntimeError(
                f"A sharded parameter keeps its shape, type and device during a run, and {users_place()} gives one of "
                f"{_describe(self)} the data of {_describe(new)}. Do that before the run, or to a copy."
            )
        if isinstance(new, View) and new.value is value and new.covers:
            return
        if value.copy is not None:
            value.copy.before_rebinding()
        if earlier := [view for view in views_of(value) if view is not self]:
            old = self.clone()
            kept = old.value if isinstance(old, View) else value.ledger.wrap_whole(old)
            for view in earlier:
                view.show(kept)
        self.data.copy_(new)
        if isinstance(new, View) and new.covers and not new.value.held:
            for view in views_of(new.value):
                view.show(value)

    def plain(self) -> Tensor:
        """A whole, plain copy, which the caller may keep and change."""
        with torch.no_grad():
            return self.whole().clone()

    def _pinned(self) -> Tensor:
        ledger = self.value.ledger
        return self.within(pin_in_background(self.value) if ledger.in_background else ledger.pin(self.value))

    def data_ptr(self) -> int:
        return self._pinned().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._pinned().untyped_storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._pinned().requires_grad_(self.requires_grad).__dlpack__(*args, **kwargs)

    def tolist(self) -> Any:
        return self.whole().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.plain().requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False  # a change would not reach the shards
        return array

    def __format__(self, specification: str) -> str:
        return format(self.plain(), specification) if self.ndim == 0 else super().__format__(specification)

    def __repr__(self) -> str:  # type: ignore[override]
        """Leaves out the values where they cannot be gathered, as in a traceback."""
        if self.value.layout.spans and (self.value.lost or self.value.ledger.closed or self.value.ledger.lockstep):
            return f"ShardedTensor({_describe(self)})"
        return repr(self._as_if_plain())

    def _as_if_plain(self, values: Tensor | None = None) -> Tensor:
        values = self.plain() if values is None else values
        return nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as a plain tensor, on the host, since `torch.save` keeps every tensor until the last is pickled."""
        return self.pickled_with(self.plain().cpu(), protocol)

    def pickled_with(self, values: Tensor, protocol: Any) -> Any:
        plain = self._as_if_plain(values)
        if isinstance(self, nn.Parameter):  # models mark their parameters, as for no weight decay
            attributes = vars(self).items()
            vars(plain).update(
                item for item in attributes if not type(item[1]).__module__.startswith("stoke_lightning.")
            )
        return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with torch.no_grad():
            result = self.clone().requires_grad_(self.requires_grad)
        if isinstance(self, nn.Parameter):
            return nn.Parameter(result, self.requires_grad)
        result.grad = copy.deepcopy(self.grad, memo) if self.is_leaf else None
        return result


class ShardedParameter(ShardedTensor, nn.Parameter):
    """The class that the user's own parameter objects have during a run."""


View.kind = ShardedTensor


@cache
def prepare_torch() -> None:
    """Patch torch, before the first sharded tensor is made. Nothing changes for plain tensors."""
    # Or `clip_grad_norm_` would take one norm at a time, each with its collective.
    supported: list[Any] = _foreach_utils._foreach_supported_types
    supported += ShardedTensor, ShardedParameter

    def set_attribute(tensor: Tensor, name: str, value: Any) -> None:
        """torch has no hook for `plain.data = sharded`, and would leave that tensor without memory."""
        is_data = name == "data" and isinstance(value, ShardedTensor)
        object.__setattr__(tensor, name, value.plain() if is_data else value)

    Tensor.__setattr__ = set_attribute  # type: ignore[method-assign, assignment]


def _describe(tensor: Tensor) -> str:
    return f"shape {tuple(tensor.shape)} and type {tensor.dtype} on {tensor.device}"


@cache
def _sharded_class(plain: type) -> type:
    """A subclass of `nn.Parameter` keeps its methods."""
    return ShardedParameter if plain is nn.Parameter else type(plain.__name__, (ShardedParameter, plain), {})


def shard_parameter(param: nn.Parameter, value: Value) -> None:
    """Turn the parameter into a sharded view of `value` in place, so that all references to it stay valid."""
    _become(param, make_view(value, param.shape), _sharded_class(type(param)))
    vars(param)["value"] = value


def make_plain(tensor: Tensor, values: Tensor) -> None:
    """The reverse of `shard_parameter`, for any sharded tensor. A plain one only takes the data."""
    if not isinstance(tensor, ShardedTensor):
        tensor.data = values
        return
    kind: type = nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor
    if isinstance(tensor, ShardedParameter) and type(tensor) is not ShardedParameter:
        kind = type(tensor).__bases__[1]
    _become(tensor, values.detach(), kind)
    for name in ("value", "_is_param"):
        vars(tensor).pop(name, None)


def _become(tensor: Tensor, other: Tensor, kind: type) -> None:
    if isinstance(tensor, View):  # an earlier autograd graph refers to the implementation that `other` gets
        vars(other)["value"] = tensor.value
    become(tensor, other, kind, ShardedTensor if isinstance(tensor, View) else Tensor)
