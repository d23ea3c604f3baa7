"""Buffers and frozen weights that keep their type beside half-precision weights.

Arithmetic with them follows torch's type promotion. A few operations want a single type, and would raise. So these
tensors, and the results that they make wider than half precision, have a class that casts the operands of those.
"""

import copy
from collections.abc import Callable
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Products and layers, which run in half precision.
_ROUNDED = _names(
    """linear bilinear matmul __matmul__ __rmatmul__ linalg_matmul mm bmm mv dot vdot inner einsum tensordot addmm addmv
    addbmm baddbmm linalg_multi_dot linalg_vecdot grouped_mm _grouped_mm conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d conv_transpose3d convolution scaled_dot_product_attention multi_head_attention_forward layer_norm
    group_norm rms_norm prelu lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"""
)
_NORMS = _names("layer_norm group_norm rms_norm")
# Only the rows that they take are rounded.
_LOOKUPS = _names("embedding embedding_bag")
# These run in fp32, so that statistics are updated in place and coordinates stay exact.
_WIDENED = _names(
    """batch_norm instance_norm embedding_bag grid_sample cdist cross linalg_cross linalg_solve linalg_solve_triangular
    complex polar allclose isclose cross_entropy nll_loss binary_cross_entropy"""
)
# These, and the in-place forms of products, take the type of their first operand.
_AS_THE_FIRST = _names(
    """lerp __setitem__ index_put index_add index_copy index_reduce scatter scatter_add scatter_reduce masked_scatter
    put"""
)
_IN_PLACE = frozenset(f"{name}_" for name in _AS_THE_FIRST | _ROUNDED)
_PAIRWISE = frozenset(("_foreach_lerp", "_foreach_lerp_"))
_WITH_ONE_TYPE = _ROUNDED | _WIDENED | _AS_THE_FIRST | _IN_PLACE | _PAIRWISE
_VIEWS = [getattr(Tensor, name).__get__ for name in ("data", "T", "mT")]


class _LikePlain(type(nn.Parameter)):  # type: ignore[misc]
    """`torch.compile` fails on many uses of a subclass. It takes these for plain, and traces `OneType` instead."""

    __instancecheck__ = type.__instancecheck__
    __hash__ = type.__hash__

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is (nn.Parameter if issubclass(cls, nn.Parameter) else Tensor)


class OneType(TorchFunctionMode):
    """The same for all tensors. It would slow down code that is not compiled."""

    def __init__(self, rounded: torch.dtype) -> None:
        super().__init__()
        self.rounded = rounded

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is tag_activation_checkpoint:  # a mode is off within the call that it handles
            return function(partial(self._within, args[0]), *args[1:], **(kwargs or {}))
        return _call(function, self.rounded, args, kwargs or {})

    def _within(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with OneType(self.rounded):
            return function(*args, **kwargs)


class Unrounded(Tensor, metaclass=_LikePlain):
    # The type of the weights that train.
    rounded: ClassVar[torch.dtype]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not all(issubclass(kind, Unrounded) or kind is Tensor for kind in types):  # which may know no other class
            return function(*_each(plain, args), **_each(plain, kwargs))
        kind = _class_of(Tensor, cls.rounded)
        with torch._C.DisableTorchFunctionSubclass():
            result = _call(function, cls.rounded, args, kwargs)
            if getattr(function, "__name__", "") == "__get__" and function not in _VIEWS:
                return result

            def marked(tensor: Tensor) -> Tensor:
                """Not a single number, which every operation takes in any type, nor an operand that was written."""
                is_wide = type(tensor) is Tensor and tensor.is_floating_point() and tensor.dtype != cls.rounded
                is_new = not any(tensor is operand for operand in (*args, *kwargs.values()))
                return tensor.as_subclass(kind) if is_wide and is_new and tensor.ndim else tensor

            return _each(marked, result)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(plain(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        values = plain(self).detach()
        is_parameter = isinstance(self, nn.Parameter)
        return (nn.Parameter(values, self.requires_grad) if is_parameter else values).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """A copy of the module has half-precision weights too."""
        twin = plain(self).detach().clone().requires_grad_(self.requires_grad)
        twin.__class__ = type(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


@cache
def _class_of(base: type, rounded: torch.dtype) -> Any:
    meta = _LikePlain if issubclass(_LikePlain, type(base)) else type("_LikeBoth", (_LikePlain, type(base)), {})
    return meta(base.__name__, (Unrounded,) if base is Tensor else (Unrounded, base), {"rounded": rounded})


def can_stay_unrounded(tensor: Tensor) -> bool:
    """A class that intercepts operations itself, such as a quantised one, is left to do so."""
    is_parameter = isinstance(tensor, nn.Parameter) and type(tensor).__torch_function__ is _DISABLED
    return type(tensor) is Tensor or (is_parameter and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__)


_DISABLED = nn.Parameter.__torch_function__


def mark(tensor: Tensor, rounded: torch.dtype) -> None:
    """In place, so that all references to it stay valid."""
    if can_stay_unrounded(tensor):
        tensor.__class__ = _class_of(type(tensor), rounded)


def unmark(tensor: Tensor) -> None:
    if isinstance(tensor, Unrounded):
        _, *base = type(tensor).__bases__
        tensor.__class__ = base[0] if base else Tensor  # type: ignore[assignment]


def plain(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor) if isinstance(tensor, Unrounded) else tensor


def _each(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([_each(change, item) for item in value])
    return {key: _each(change, item) for key, item in value.items()} if type(value) is dict else value


def _call(function: Any, rounded: torch.dtype, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    is_lookup = name in _LOOKUPS and len(args) > 1 and isinstance(args[1], nn.Parameter)
    if name in _WITH_ONE_TYPE:
        args, kwargs = _with_one_type(name, rounded, args, kwargs)
    result = function(*args, **kwargs)
    return result.to(rounded) if is_lookup else result


def _with_one_type(name: str, rounded: torch.dtype, args: Any, kwargs: dict[str, Any]) -> Any:
    if name in _PAIRWISE:
        return (args[0], [end.to(start.dtype) for start, end in zip(*args[:2], strict=True)], *args[2:]), kwargs
    floats = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    if name in ("batch_norm", "instance_norm"):  # the input may be narrower, and statistics must not be copied
        others = [tensor for tensor in floats[1:] if not isinstance(tensor, nn.Parameter)]
        if all(tensor.dtype == torch.float32 for tensor in floats[1:]) or any(t.dtype != torch.float32 for t in others):
            return args, kwargs
    # Outside a norm, a frozen vector is a constant as a buffer is, such as rotary frequencies.
    weights = [tensor for tensor in floats if isinstance(tensor, nn.Parameter)]
    is_frozen_layer = name in _ROUNDED and any(name in _NORMS or weight.dim() > 1 for weight in weights)
    if not floats or (all(tensor.dtype == floats[0].dtype for tensor in floats) and not is_frozen_layer):
        return args, kwargs
    dtype = rounded if name in _ROUNDED else torch.float32 if name in _WIDENED else floats[0].dtype
    dtype = dtype if kwargs.get("out") is None else kwargs["out"].dtype
    return _each(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, (args, kwargs))
