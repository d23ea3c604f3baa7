"""The memory of gathered weights and of reduced gradients."""

import torch
from torch import Tensor, UntypedStorage

from stoke_lightning.modules.pages import LARGE_BYTES, is_only_user

# An older torch cannot pass memory from one storage to another.
_CAN_SWAP = hasattr(UntypedStorage, "_swap_data_ptr_")


class Memory:
    """An accelerator's allocator keeps what is freed, and hands it out again."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def fill(self, storages: list[UntypedStorage], sizes: list[int]) -> None:
        for storage, nbytes in zip(storages, sizes, strict=True):
            storage.resize_(nbytes)

    def free(self, storages: list[UntypedStorage]) -> None:
        for storage in storages:
            storage.resize_(0)

    def gradient(self, owner: object, numel: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(numel, dtype=dtype, device=self.device)

    def release(self) -> None:
        """Give up whatever is kept for reuse."""


class HostMemory(Memory):
    """The host's allocator would fault new pages in for each unit, and leave holes in the heap."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        # What was freed last, up to the size of the largest flat parameter.
        self._spare: list[UntypedStorage] = []
        self._room = 0
        self._gradients: dict[object, Tensor] = {}

    def fill(self, storages: list[UntypedStorage], sizes: list[int]) -> None:
        self._room = max(self._room, sum(sizes))
        for storage, nbytes in zip(storages, sizes, strict=True):
            if nbytes >= LARGE_BYTES and nbytes in (spare_sizes := [spare.nbytes() for spare in self._spare]):
                storage._swap_data_ptr_(self._spare.pop(spare_sizes.index(nbytes)))  # type: ignore[attr-defined]
            else:
                storage.resize_(nbytes)

    def free(self, storages: list[UntypedStorage]) -> None:
        for storage in storages:
            if not storage.resizable():  # the array would go on reading memory that another weight has by then
                raise RuntimeError(
                    "A NumPy array shares the memory of a gathered weight, which is freed after its unit has run. "
                    "Make the array from a copy: `weight.detach().clone().numpy()`."
                )
            if _CAN_SWAP and storage.nbytes() >= LARGE_BYTES:
                self._spare.append(UntypedStorage(0, device="cpu"))
                storage._swap_data_ptr_(self._spare[-1])  # type: ignore[attr-defined]
            else:
                storage.resize_(0)
        while sum(spare.nbytes() for spare in self._spare) > self._room:
            del self._spare[0]

    def gradient(self, owner: object, numel: int, dtype: torch.dtype) -> Tensor:
        """The owner's last one, if no tensor refers to that any more."""
        last = self._gradients.get(owner)
        if last is None or not is_only_user(last) or (len(last), last.dtype) != (numel, dtype):
            self._gradients[owner] = last = super().gradient(owner, numel, dtype)
        return last.data

    def release(self) -> None:
        self._spare, self._gradients = [], {}
