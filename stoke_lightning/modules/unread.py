"""Weights whose values are still in their file, so that a rank can read only its own shard of them.

Any other use reads the whole, and leaves a plain tensor.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from stoke_lightning.modules.pages import LARGE_BYTES, release_pages
from stoke_lightning.modules.swapping import become

# Attributes and functions that need no values.
_OUTLINE = frozenset(
    {"shape", "size", "dim", "ndim", "__len__", "numel", "nelement", "nbytes", "itemsize", "element_size", "dtype"}
    | {"device", "layout", "stride", "is_contiguous", "is_floating_point", "is_complex", "is_sparse", "is_cpu"}
    | {"is_cuda", "is_meta", "is_leaf", "requires_grad", "requires_grad_", "grad", "grad_fn", "retains_grad"}
    | {"_backward_hooks", "_post_accumulate_grad_hooks", "_has_compatible_shallow_copy_type", "empty_like"}
)
_CASTS = frozenset(("to", "cpu", "float", "double", "half", "bfloat16"))
_IN_MEMORY = partial(torch.empty_like, device="cpu")
# A sentinel, written to both ends of new storage, that shows later whether anything initialized it.
_MARK, _MARK_BYTES = 0xA5, 16


def _ends(tensor: Tensor) -> list[Tensor]:
    raw = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    return [raw[:_MARK_BYTES], raw[-_MARK_BYTES:]]


def mark_blank(tensor: Tensor) -> Tensor:
    for end in _ends(tensor):
        end.fill_(_MARK)
    return tensor


def is_blank(tensor: Any) -> bool:
    return tensor.stored.source is None if is_unread(tensor) else any(bool((e == _MARK).all()) for e in _ends(tensor))


@dataclass(eq=False)
class Stored:
    """What an unread tensor and its aliases share."""

    # A plain tensor, one with a `read(start, stop)` as a checkpoint's `Deferred`, or None for no values yet.
    source: Any
    # The types that it has been cast to, in order.
    types: tuple[torch.dtype, ...]
    room: Callable[[Tensor], Tensor] = _IN_MEMORY
    whole: Tensor | None = None

    def read(self, start: int, stop: int) -> Tensor:
        """A copy of those elements of the flattened tensor."""
        is_plain = type(self.source) is Tensor
        part: Tensor = self.source.reshape(-1)[start:stop] if is_plain else self.source.read(start, stop)
        for number, dtype in enumerate(self.types):
            part = part.to(dtype, copy=not number)
        release_pages(self.source)
        return part

    def digest(self) -> int:
        """Of its ends, which tell two models' files apart. Ranks have already compared a checkpoint's fingerprint."""
        if type(self.source) is not Tensor:
            return 0
        ends = self.read(0, 64), self.read(self.source.numel() - 64, self.source.numel())
        return zlib.crc32(torch.cat(ends).view(torch.uint8).numpy().data)


class Unread(Tensor):
    """It has no memory, so code that gets around `__torch_function__` cannot read garbage."""

    stored: Stored

    @staticmethod
    def __new__(cls, like: Tensor, stored: Stored) -> "Unread":
        strides, host = torch.empty_like(like, device="meta").stride(), torch.device("cpu")
        self = Tensor._make_wrapper_subclass(cls, like.shape, strides, dtype=stored.types[-1], device=host)
        self.stored = stored
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(function), kwargs or {}
        if name in _OUTLINE:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if name == "detach" and is_unread(args[0]):
            return Unread(args[0], args[0].stored)
        if name == "data" and len(args) == 2:
            return assign(*args)
        tree_map_only(Unread, _make_plain, (args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.aten.empty_like.default:
            like = torch.empty_strided(args[0].shape, args[0].stride(), dtype=args[0].dtype, device="meta")
            return op(like, **{"device": args[0].device} | (kwargs or {}))
        args, kwargs = tree_map_only(Unread, _whole, (args, kwargs or {}))
        return op(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Any:
        return _make_plain(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _make_plain(self).__reduce_ex__(protocol)


def _name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    return function.__self__.__name__ if name in ("__get__", "__set__") else name


def is_unread(tensor: object) -> bool:
    return isinstance(tensor, Unread) and tensor.stored.whole is None


def _whole(tensor: Unread) -> Tensor:
    stored = tensor.stored
    if stored.whole is None:
        with torch.inference_mode(False), torch.no_grad():
            room = stored.room(tensor)
            whole = None if stored.source is None else stored.read(0, room.numel()).view(room.shape)
            stored.whole, stored.source = mark_blank(room) if whole is None else room.copy_(whole), None
    return stored.whole


def _make_plain(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Unread):  # it may be among the arguments twice
        assign(tensor, _whole(tensor))
    return tensor


def assign(tensor: Tensor, values: Tensor) -> None:
    """As `tensor.data = values`, where either is unread."""
    is_parameter = isinstance(tensor, nn.Parameter)
    if values is tensor:
        return
    if isinstance(values, Unread) and type(tensor) not in (Unread, nn.Parameter):
        tensor.data = _whole(values)
        return
    with torch.inference_mode(False):
        if isinstance(values, Unread):
            vars(tensor).update(stored=values.stored, _is_param=is_parameter)
            become(tensor, Unread(values, values.stored), Unread)
        else:
            become(tensor, values.detach(), nn.Parameter if is_parameter else Tensor)
            for name in ("stored", "_is_param"):
                vars(tensor).pop(name, None)


def can_defer(param: Tensor, source: Tensor) -> bool:
    is_weight = type(param) in (nn.Parameter, Unread) and param.is_floating_point() and param.nbytes >= LARGE_BYTES
    is_dense = (type(source) is Tensor or hasattr(source, "read")) and source.layout == torch.strided
    return is_weight and is_dense and source.is_cpu and source.shape == param.shape and param.grad is None


def defer(param: Any, source: Tensor) -> Tensor:
    """In place of `param.copy_(source)`."""
    if is_unread(param):
        param.stored.source, param.stored.types = source, (param.dtype,)
    else:
        assign(param, Unread(param, Stored(source, (param.dtype,))))
    return param


def unrounded(tensor: Any, source: Tensor) -> Tensor | None:
    """The same values in the source's own type, if `tensor` has yet to read them from there."""
    if not (is_unread(tensor) and tensor.stored.source is source):
        return None
    return Unread(tensor, replace(tensor.stored, types=(source.dtype,)))


def without_reading(function: Any, args: Any, kwargs: Any) -> Any:
    """A cast on the host, or an assignment to `.data`, which `Module.to` is made of. Else `NotImplemented`.

    Only for a mode that sees every call: torch does not ask the value that is assigned to another tensor's `.data`.
    """
    name = _name_of(function)
    if name == "data" and len(args) == 2 and isinstance(args[1], Unread):
        return assign(*args)
    if not (args and is_unread(tensor := args[0])):
        return NotImplemented
    if name in _CASTS and "memory_format" not in kwargs:
        result = function(probe := torch.empty(0, dtype=tensor.dtype, device="cpu"), *args[1:], **kwargs)
        if result is probe:
            return tensor
        if result.is_cpu and result.is_floating_point() and tensor.stored.source is not None:
            return Unread(tensor, replace(tensor.stored, types=(*tensor.stored.types, result.dtype)))
    return NotImplemented


def unread_among(params: Iterable[Tensor]) -> dict[Tensor, Stored]:
    """Those that have a source of their own. The rest become plain, which shows any memory that they share."""
    found: dict[Tensor, Stored] = {param: param.stored for param in params if isinstance(param, Unread)}
    uses = Counter(found.values())
    for param, stored in found.items():
        if stored.source is None or uses[stored] > 1:
            _make_plain(param)
    return {param: stored for param, stored in found.items() if is_unread(param)}
