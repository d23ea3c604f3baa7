"""The `torch.save` files within a folder, read without DeepSpeed, whose classes some of them name."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from fsspec import AbstractFileSystem

from stoke_lightning.checkpoint.section import NotACheckpoint
from stoke_lightning.checkpoint.storage.file_reading import Archive


class _Inert:
    """Takes the attributes of one of DeepSpeed's objects, and has none of its code."""

    def __init__(self, *_: Any) -> None:
        pass


def _enum_member(kind: Any, name: str) -> _Inert:
    """Some versions of Python pickle the member of an enum as a call of `getattr`."""
    if kind is not _Inert:
        raise pickle.UnpicklingError("Unsupported global: GLOBAL getattr is not allowed.")
    return _Inert()


_CLASSES = (
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
)
_ALLOWED: list[Any] = [*((_Inert, name) for name in _CLASSES), (_enum_member, "builtins.getattr")]


class _TrustingUnpickler(pickle.Unpickler):
    """For `weights_only=False`."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("__builtin__", "getattr"):
            return lambda owner, name: _Inert() if owner is _Inert else getattr(owner, name)
        return _Inert if f"{module}.{name}" in _CLASSES else super().find_class(module, name)


_TRUSTING = SimpleNamespace(__name__="pickle", Unpickler=_TrustingUnpickler, load=pickle.load)


class Member:
    """Its errors name it."""

    def __init__(self, filesystem: AbstractFileSystem, folder: str, name: str, shown_as: str) -> None:
        self.name = name
        if not filesystem.exists(f"{folder}/{name}"):
            raise NotACheckpoint(f"its file {name} is missing")
        with self._naming():
            self._archive = Archive(filesystem, f"{folder}/{name}", shown_as)
        self.fingerprint = self._archive.fingerprint

    def check(self, rank: int = 0, ranks: int = 1) -> None:
        with self._naming():
            self._archive.check(rank, ranks)

    def outline(self) -> dict[str, Any]:
        """Its plain values, without reading a tensor or building an object."""
        if not isinstance(found := self._archive.outline, dict):
            self.check()
            raise NotACheckpoint(f"its file {self.name} holds no dict")
        return found

    def load(self, weights_only: bool) -> Any:
        """Checked, with its tensors mapped."""
        with self._naming(), torch.serialization.safe_globals(_ALLOWED):
            return self._archive.load(weights_only, None if weights_only else _TRUSTING)[0]

    @contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            yield
        except NotACheckpoint as error:
            raise NotACheckpoint(f"in its file {self.name}, {error}") from error.__cause__
