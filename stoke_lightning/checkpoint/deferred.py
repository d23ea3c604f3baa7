"""Tensors whose values lie elsewhere, on other ranks or in a folder, and are fetched when something needs them."""

import gc
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from stoke_lightning.modules.pages import release_pages
from stoke_lightning.modules.unread import Unread
from stoke_lightning.sharding.layout import Interleaved, Layout

# Attributes and methods that need only the shape and type, and so fetch nothing.
_OUTLINE = frozenset(
    {"shape", "size", "dim", "ndim", "__len__", "numel", "nelement", "nbytes", "itemsize", "element_size", "dtype"}
    | {"layout", "is_floating_point", "is_complex", "is_sparse", "is_quantized", "is_nested", "is_cuda"}
)
_PLACE = {"device": torch.device("cpu"), "is_cpu": True, "is_meta": False}


class Deferred(Tensor):
    """Acts as a tensor on the host, so users' checkpoint hooks may do anything with it.

    Any operation fetches the values and keeps them. Writers and loaders call `read`, which keeps nothing.
    """

    source: Callable[[int, int], Tensor]
    value: Tensor | None

    @staticmethod
    def __new__(cls, source: Callable[[int, int], Tensor], shape: torch.Size, dtype: torch.dtype) -> "Deferred":
        """`source(start, stop)` gives those elements of the flattened tensor."""
        # On the meta device, so that code which gets around `__torch_function__` fails and does not read garbage.
        self = Tensor._make_subclass(cls, torch.empty(shape, dtype=dtype, device="meta"))
        self.source, self.value = source, None
        return self

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        if self.value is not None:
            return self.value.reshape(-1)[start:stop]
        return self.source(start, self.numel() if stop is None else stop)

    def whole(self) -> Tensor:
        if self.value is None:
            with torch.inference_mode(False):
                self.value = self.read().view(self.shape).clone()  # the source may have returned its own memory
            del self.source
        return self.value

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__get__" else name
        kwargs = kwargs or {}
        if args and isinstance(args[0], Deferred) and args[0].value is None:
            if name in _PLACE:
                return _PLACE[name]
            if name in _OUTLINE:
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **kwargs)
        if name == "copy_" and len(args) > 1 and isinstance(args[1], Deferred):
            args = (args[0], args[1].read().view(args[1].shape), *args[2:])
        args, kwargs = tree_map_only(Deferred, Deferred.whole, (args, kwargs))
        return function(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole().__reduce_ex__(protocol)


def flat_part(saved: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
    if isinstance(saved, Unread) and saved.stored.source is not None:  # which leaves it in its file
        return saved.stored.read(start, saved.numel() if stop is None else stop)
    return saved.read(start, stop) if isinstance(saved, Deferred) else saved.reshape(-1)[start:stop]


@torch.no_grad()
def copy_part(into: Tensor, saved: Tensor, offset: int) -> Tensor:
    """Fill `into` from a checkpoint's tensor, from that element on. No more than that part is read."""
    if into.numel():
        into.copy_(flat_part(saved, offset, offset + into.numel()).view(into.shape))
        if not isinstance(saved, Deferred):
            release_pages(saved)
    return into


@torch.no_grad()
def copy_shard(into: Tensor, saved: Tensor, layout: Layout) -> Tensor:
    """As `copy_part`, for this rank's shard."""
    if not isinstance(layout, Interleaved):
        return copy_part(into, saved, layout.start)
    copy_part(into, layout.read_own(partial(flat_part, saved)), 0)
    if not isinstance(saved, Deferred):
        release_pages(saved)
    return into


def settle(lazy: Iterable[ref[Tensor]]) -> None:
    """Copy into memory the lazy tensors that are still referenced, since their source is about to go away."""
    kept = [reference for reference in lazy if reference() is not None]
    if kept:
        gc.collect()
    for tensor in (reference() for reference in kept):
        if isinstance(tensor, Deferred):
            tensor.whole()
        elif tensor is not None:
            tensor.data = tensor.data.clone()
