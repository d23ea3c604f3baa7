"""One all-gather, or one reduce-scatter, for several tensors. A whole tensor has a row for each rank."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from stoke_lightning.distributed.mesh import Axis
from stoke_lightning.distributed.shared_memory import SharedMemoryGroup


class Packed:
    """The tensors pass through one buffer, while the compute stream goes on. Waiting holds up only that stream."""

    overlaps = True

    def __init__(self, axis: Axis) -> None:
        self.axis = axis

    def gather(self, parts: list[Tensor]) -> Callable[[list[Tensor]], None]:
        """Start it on bytes, and return what ends it. A later write to the parts does not disturb it."""
        sizes = [part.numel() for part in parts]
        buffer = parts[0].new_empty(self.axis.size, sum(sizes))
        own = torch.cat(parts, out=buffer[self.axis.place])
        work = dist.all_gather_into_tensor(buffer.view(-1), own, self.axis.group, async_op=True)

        def finish(wholes: list[Tensor]) -> None:
            assert work is not None
            work.wait()
            if wholes:
                torch.split_with_sizes_copy(buffer, sizes, 1, out=wholes)

        return finish

    def reduce_scatter(self, grads: list[Tensor], total: Tensor, sizes: list[int]) -> Callable[[], object]:
        """Start summing flat gradients into `total`, where this rank's shards lie in a row. It empties the list."""
        buffer = total.new_empty(self.axis.size, len(total))
        torch._chunk_cat(grads, 0, self.axis.size, out=buffer)
        grads.clear()
        work = dist.reduce_scatter_tensor(total, buffer.view(-1), group=self.axis.group, async_op=True)
        assert work is not None
        return work.wait


class Direct(Packed):
    """Shared memory takes the tensors as they lie, and at once."""

    overlaps = False

    def gather(self, parts: list[Tensor]) -> Callable[[list[Tensor]], None]:
        return lambda wholes: self._group.gather_each(parts, wholes)

    def reduce_scatter(self, grads: list[Tensor], total: Tensor, sizes: list[int]) -> Callable[[], object]:
        rows = [self._in_rows(grad.to(total.dtype), size) for grad, size in zip(grads, sizes, strict=True)]
        grads.clear()
        self._group.reduce_scatter_each(total.split_with_sizes(sizes), rows)
        return lambda: None

    def _in_rows(self, flat: Tensor, size: int) -> Tensor:
        padding = size * self.axis.size - flat.numel()
        return (torch.nn.functional.pad(flat, (0, padding)) if padding else flat).view(self.axis.size, size)

    @property
    def _group(self) -> SharedMemoryGroup:
        assert isinstance(self.axis.group, SharedMemoryGroup)
        return self.axis.group


class Alone(Packed):
    """A group of one rank, whose shards are whole."""

    overlaps = False

    def gather(self, parts: list[Tensor]) -> Callable[[list[Tensor]], None]:
        def finish(wholes: list[Tensor]) -> None:
            torch._foreach_copy_(wholes, [part.view(1, -1) for part in parts])

        return finish

    def reduce_scatter(self, grads: list[Tensor], total: Tensor, sizes: list[int]) -> Callable[[], object]:
        torch._foreach_copy_(total.split_with_sizes(sizes), grads)
        grads.clear()
        return lambda: None


def collectives_of(axis: Axis) -> Packed:
    return (Alone if axis.size == 1 else Direct if isinstance(axis.group, SharedMemoryGroup) else Packed)(axis)
