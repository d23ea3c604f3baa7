"""The storage behind sharded tensors, and the names by which ranks know what it holds."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from stoke_lightning.sharding.layout import Layout

if TYPE_CHECKING:
    from stoke_lightning.sharding.ledger import Ledger

# A digest of the operations that gave a content, and the number of the engine's writes that came before them.
Name = tuple[int, int]
# Computes a whole, flat tensor, given a function that gives the same of earlier contents.
Recipe = Callable[[Callable[["Content"], Tensor]], Tensor]


@dataclass(frozen=True, eq=False)
class Content:
    """What a value holds at one time. Ranks that ran the same operations on it get the same `name`."""

    name: Name
    layout: Layout
    dtype: torch.dtype
    # For a result that the other ranks may not have computed.
    recipe: Recipe | None = None
    # The user's line that wrote it.
    place: str = ""
    # The `id` of the weight or gradient that it is, or is a copy of.
    origin: int = 0


@dataclass(frozen=True)
class SameAs:
    """The recipe of a copy."""

    content: Content

    def __call__(self, whole: Callable[[Content], Tensor]) -> Tensor:
        return whole(self.content)


class Copy(Protocol):
    """The all-gathered copy of a weight, which an engine keeps while the weight is in use."""

    def whole(self) -> Tensor | None:
        """The flat copy, or None if the weight is not gathered now."""

    def before_rebinding(self) -> None:
        """The user is about to assign to the weight's `.data`."""

    def note_write(self, *, in_copy: bool) -> None:
        """The shard has changed. Unless the copy has too, it is out of date."""


class Value:
    """This rank's shard of one tensor. All views of that tensor refer to it."""

    # Whether the engine writes it, as it does weights and gradients. Its name then follows the count of those writes.
    held = False
    is_weight = False
    # Whether all ranks are known to have this value.
    shared = False
    # Distinguishes shared values of equal content, since writes with different plain operands get the same digest.
    serial = 0
    generation = 0
    recipe: Recipe | None = None
    # How many recipes this one builds on.
    depth = 0
    place = ""
    origin = 0
    copy: Copy | None = None
    # A whole copy whose address the user has taken.
    pinned: Tensor | None = None
    read_in_background: tuple[Name, Tensor] | None = None
    # On a device, when the last write by the user is complete.
    written: torch.Event | None = None
    written_in = -1
    # Within an optimizer's step: the rank that computes what needs this tensor whole.
    owner: int | None = None
    # Within an optimizer's step: the index of the parameter that it belongs to.
    parameter = -1
    # Why it cannot be read any more.
    lost: str | None = None
    # The user's views of it, by their `id`.
    tensors: "WeakValueDictionary[int, Any] | None" = None

    def __init__(self, ledger: "Ledger", layout: Layout, local: Tensor, key: int) -> None:
        """`local` is flat and contiguous."""
        self.ledger, self.layout, self.local, self.key = ledger, layout, local, key

    @property
    def name(self) -> Name:
        return self.key, self.ledger.history.generation if self.held else self.generation

    @property
    def content(self) -> Content:
        return Content(
            self.name, self.layout, self.local.dtype, self.recipe, self.place, id(self) if self.held else self.origin
        )

    def whole_here(self) -> Tensor | None:
        """The whole tensor, flat, if this rank has it."""
        if not self.layout.spans:
            return self.local
        return self.pinned if self.pinned is not None or self.copy is None else self.copy.whole()

    def __del__(self) -> None:
        self.ledger.drop(self)


@lru_cache(maxsize=4096, typed=True)
def digest(value: Any) -> int:
    """A hash that is the same in every process, which Python's `hash` of a string is not."""
    text = repr(value).encode()
    return zlib.crc32(text) << 28 ^ zlib.adler32(text)
