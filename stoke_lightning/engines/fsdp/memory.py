"""The memory of gathered weights and of reduced gradients."""

import torch
from torch import Tensor, UntypedStorage

# An older torch cannot pass memory from one storage to another.
_CAN_SWAP = hasattr(UntypedStorage, "_swap_data_ptr_")
_LEAST_REUSED = 2**16
# The tensor that is kept, and its storage's Python object.
_OWN_USES = 2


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
        self._spare_sizes: list[int] = []
        self._room = 0
        self._gradients: dict[object, Tensor] = {}

    def fill(self, storages: list[UntypedStorage], sizes: list[int]) -> None:
        self._room = max(self._room, sum(sizes))
        for storage, nbytes in zip(storages, sizes, strict=True):
            if nbytes >= _LEAST_REUSED and nbytes in self._spare_sizes:
                del self._spare_sizes[index := self._spare_sizes.index(nbytes)]
                storage._swap_data_ptr_(self._spare.pop(index))  # type: ignore[attr-defined]
            else:
                storage.resize_(nbytes)

    def free(self, storages: list[UntypedStorage]) -> None:
        for storage in storages:
            if not storage.resizable():  # the array would go on reading memory that another weight has by then
                raise RuntimeError(
                    "A NumPy array shares the memory of a gathered weight, which is freed after its unit has run. "
                    "Make the array from a copy: `weight.detach().clone().numpy()`."
                )
            if _CAN_SWAP and (nbytes := storage.nbytes()) >= _LEAST_REUSED:
                self._spare.append(UntypedStorage(0, device="cpu"))
                self._spare_sizes.append(nbytes)
                storage._swap_data_ptr_(self._spare[-1])  # type: ignore[attr-defined]
            else:
                storage.resize_(0)
        while sum(self._spare_sizes) > self._room:
            del self._spare[0], self._spare_sizes[0]

    def gradient(self, owner: object, numel: int, dtype: torch.dtype) -> Tensor:
        """The owner's last one, if no tensor refers to that any more."""
        last = self._gradients.get(owner)
        is_free = last is not None and torch._C._storage_Use_Count(last.untyped_storage()._cdata) <= _OWN_USES
        if last is None or not is_free or (len(last), last.dtype) != (numel, dtype):
            self._gradients[owner] = last = super().gradient(owner, numel, dtype)
        return last.data

    def release(self) -> None:
        self._spare, self._spare_sizes, self._gradients = [], [], {}
