"""What `layer.weight` is while its unit is gathered: a plain, whole copy that stays in step with the parameter."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


class _LikeTensor(type(Tensor)):  # type: ignore[misc]
    """`torch.compile` refuses a type that is not in its list of plain ones."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is Tensor

    __hash__ = type.__hash__


def outside_the_compiler() -> bool:
    """`torch.compile` looks at `.grad`, `.data` and the class of its inputs, and must find those of the copy."""
    is_tracing = torch.compiler.is_compiling() or torch._guards.TracingContext.try_get() is not None
    return not is_tracing and not is_in_torch_dispatch_mode()


def _of_parameter(name: str) -> Any:
    own = getattr(torch._C.TensorBase, name)

    def get(weight: Any) -> Any:
        return own.__get__(weight) if torch._guards.TracingContext.try_get() else getattr(weight.param, name)

    return property(get, lambda weight, value: setattr(weight.param, name, value))


class _StandsForParameter:
    """What belongs to the parameter, and not to its values, is the parameter's."""

    param: Tensor
    grad = _of_parameter("grad")
    # A write through it would leave no trace on the copy.
    data = _of_parameter("data")
    # What `isinstance(weight, nn.Parameter)` asks.
    _is_param: Any = property(lambda _: outside_the_compiler())

    @property
    def requires_grad(self) -> bool:
        return bool(torch._C.TensorBase.requires_grad.__get__(self))  # type: ignore[attr-defined]

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.param.requires_grad = value

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        self.param.requires_grad_(requires_grad)
        return self

    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], None]) -> Any:
        return self.param.register_post_accumulate_grad_hook(hook)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.param, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.param.__reduce_ex__(protocol)


class _GatheredView(Tensor, metaclass=_LikeTensor):
    """Operators take it as a plain tensor, at no cost. A write to it shows in the version of the weight."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    data = property(Tensor.detach, torch._C.TensorBase.data.__set__)  # type: ignore

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))


class GatheredWeight(_StandsForParameter, _GatheredView):  # type: ignore[metaclass]
    __setattr__ = object.__setattr__


class GatheredCodes(GatheredWeight):
    """Of a 4-bit weight. Its layer asks it for the scales."""

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["param"], name)


GatheredCodes.__name__ = "Params4bit"  # by which peft knows that it must dequantize a weight


def _keeping_track(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def view(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = method(self, *args, **kwargs)
        if not torch.compiler.is_compiling() and type(result) is Tensor and result._base is not None:
            result.__class__ = _GatheredView
        return result

    return view


for _name in ("__getitem__", "view", "reshape", "flatten", "narrow", "select", "t", "transpose", "squeeze", "diagonal"):
    setattr(_GatheredView, _name, _keeping_track(getattr(Tensor, _name)))
