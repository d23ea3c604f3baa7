"""Keeping a whole model out of memory while it is built: large parameters lie in unnamed files, mapped into memory.

The user's own initialisation runs on them unchanged, so the weights are those that any other strategy would get.
"""

import ctypes
import mmap
import os
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook as on_new_module
from torch.nn.modules.module import register_module_parameter_registration_hook as on_new_parameter
from torch.overrides import TorchFunctionMode

from stoke_lightning.modules.pages import LARGE_BYTES, is_mapped, is_only_user, release_pages
from stoke_lightning.modules.unread import can_defer, defer, is_unread, without_reading

_PREFIX = "stoke-staging-"
_MOST_FREED = 2**27
# What `Module.to` and `copy.deepcopy` make of a staged tensor is staged too.
_COPIES = frozenset(("to", "clone", "float", "double", "half", "bfloat16", "__deepcopy__"))
# Private mappings of a file that a machine's ranks share. torch gives only a shared mapping a `filename`.
_COPIED_ON_WRITE: WeakSet[torch.UntypedStorage] = WeakSet()


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided


def is_staged(value: Any) -> bool:
    """Whether its values lie in a file."""
    if not (_is_dense(value) and value.is_cpu):
        return is_unread(value)
    return _PREFIX in (value.untyped_storage().filename or "") or value.untyped_storage() in _COPIED_ON_WRITE


def is_replaceable(tensor: Tensor) -> bool:
    """Whether it is staged, and no other tensor would miss a write to its memory."""
    if is_unread(tensor) or not is_staged(tensor):
        return is_unread(tensor)
    return is_only_user(tensor)


def page_out(tensor: Tensor) -> None:
    """Take a staged tensor's pages out of this process. They come back from the file when they are touched."""
    if is_unread(tensor) or not is_staged(tensor):
        return
    if (storage := tensor.untyped_storage()) in _COPIED_ON_WRITE:
        release_pages(tensor.data)
    else:
        address, size = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
        ctypes.CDLL(None).madvise(address, size, mmap.MADV_DONTNEED)


def return_freed_memory() -> None:
    """glibc keeps the memory of freed whole tensors when the shards that stay lie between them."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class FreedMemory:
    """Trims the heap during a series of large, short-lived host tensors, whose memory glibc would not reuse."""

    def __init__(self) -> None:
        self._nbytes = 0

    def note(self, nbytes: int) -> None:
        self._nbytes += nbytes
        if self._nbytes >= _MOST_FREED:
            self._nbytes = 0
            return_freed_memory()


def passing_buffer(numel: int, dtype: torch.dtype) -> Tensor:
    """A short-lived host tensor, allocated outside the heap, where large ones leave holes that stay resident."""
    if numel * dtype.itemsize < LARGE_BYTES:
        return torch.empty(numel, dtype=dtype, device="cpu")
    return torch.frombuffer(mmap.mmap(-1, numel * dtype.itemsize, access=mmap.ACCESS_COPY), dtype=dtype)


def spill(tensor: Tensor) -> Tensor:
    """A copy of a host tensor that takes no resident memory until it is read."""
    if tensor.nbytes < LARGE_BYTES:
        return tensor.clone()
    with tempfile.NamedTemporaryFile(prefix=_PREFIX) as file:
        file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
        file.flush()
        flat = torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype, device="cpu")
    return flat.view(tensor.shape)


class Staging:
    def __init__(self, folder: str | None) -> None:
        self.folder = folder

    def empty(self, like: Tensor) -> Tensor:
        """A tensor on the host, in a file unless it is small."""
        if like.nbytes < LARGE_BYTES:
            return torch.empty_like(like, device="cpu")
        try:
            with tempfile.NamedTemporaryFile(prefix=_PREFIX, dir=self.folder) as file:
                return _map(file.name, like, new=file.fileno())
        except OSError as error:
            raise self._no_room(error) from error

    def machines_copy(self, like: Tensor, values: Tensor, key: str, on_any_rank: Callable[[bool], bool]) -> Tensor:
        """Of values that all ranks have, in one file for each machine. Every rank must call it, with one new `key`."""
        if like.nbytes < LARGE_BYTES:
            return self.empty(like).copy_(values)
        path = os.path.join(self.folder or tempfile.gettempdir(), f"{_PREFIX}{key}-{socket.gethostname()}")
        with ExitStack() as stack:
            failure = None
            try:
                with suppress(FileExistsError):  # the first rank to come writes it
                    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
                    stack.callback(os.unlink, path)
                    stack.callback(os.close, descriptor)
                    _map(path, like, new=descriptor).copy_(values)
            except OSError as error:
                failure = error
            if on_any_rank(failure is not None):
                raise self._no_room(failure or "another rank could not write there") from failure
            tensor = _map(path, like)
            _COPIED_ON_WRITE.add(tensor.untyped_storage())
            on_any_rank(False)  # its name can go once all have mapped it
        return tensor

    def _no_room(self, cause: object) -> OSError:
        return OSError(
            f"Whole weights cannot be kept in {self.folder or tempfile.gettempdir()!r} ({cause}). Pass the strategy a "
            "staging_dir with room for one copy of the model, or one for each rank if the ranks initialize it."
        )

    def take(self, tensor: Any) -> None:
        if not is_staged(tensor) and _is_dense(tensor) and can_defer(tensor, tensor.data) and is_mapped(tensor):
            defer(tensor, tensor.data)  # `from_pretrained` has left it in its file
        if is_unread(tensor):
            tensor.stored.room = self.empty
        elif _is_dense(tensor) and not tensor.is_meta and not is_staged(tensor):
            tensor.data = self.empty(tensor).copy_(tensor.data)
            page_out(tensor)

    @contextmanager
    def building(self, root: nn.Module) -> Iterator[None]:
        """Stage each parameter that appears, and page it out after each operation on it."""
        seen = set(root.parameters())
        self._take_unread(root)

        def take_new(*params: Tensor | None) -> None:
            for param in params:
                if param is not None and param not in seen and param.is_floating_point():
                    self.take(param)

        with ExitStack() as stack:
            stack.enter_context(on_new_parameter(lambda _, name, param: take_new(param)))
            stack.enter_context(on_new_module(lambda _, name, child: take_new(*_parameters_of(child))))
            stack.enter_context(_Paging(self))
            yield
        self._take_unread(root)

    def _take_unread(self, root: nn.Module) -> None:
        for param in filter(is_unread, root.parameters()):
            self.take(param)


def _map(path: str, like: Tensor, new: int | None = None) -> Tensor:
    """Writes reach the file only if it is new, and `new` is its descriptor."""
    if new is not None and hasattr(os, "posix_fallocate"):  # or a full disk would kill the process at some later write
        os.posix_fallocate(new, 0, like.nbytes)
    flat = torch.from_file(path, shared=new is not None, size=like.numel(), dtype=like.dtype, device="cpu")
    return flat.as_strided(like.shape, torch.empty_like(like, device="meta").stride())


def _parameters_of(module: nn.Module | None) -> list[nn.Parameter]:
    return [] if module is None else list(module.parameters())


class _Paging(TorchFunctionMode):
    def __init__(self, staging: Staging) -> None:
        self.staging = staging

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (result := without_reading(function, args, kwargs or {})) is not NotImplemented:
            return result
        result = function(*args, **(kwargs or {}))
        staged = [value for value in (*args, *(kwargs or {}).values()) if is_staged(value)]
        if staged and getattr(function, "__name__", "") in _COPIES and result.is_cpu and result.is_leaf:
            self.staging.take(result)
        for tensor in staged:
            page_out(tensor)
        return result
