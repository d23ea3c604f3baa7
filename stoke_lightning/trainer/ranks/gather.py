"""`all_gather` in evaluation, where ranks have different numbers of batches and rows, and each sample counts once."""

import zlib
from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

from stoke_lightning.distributed.agreement import LAST_TURN, Agreement, Request, RequestKind
from stoke_lightning.distributed.places import by_rank, users_place
from stoke_lightning.trainer.ranks.lockstep import PADDING_ADVICE

Gather = Callable[[Tensor], Tensor]


class UnevenGather:
    def __init__(self, agreement: Agreement, gather: Gather, device: torch.device) -> None:
        """`gather` stacks tensors of one shape."""
        self._agreement, self._gather, self._device = agreement, gather, device
        # The evaluation batches that this rank has started since all ranks ended a loader, and whether one is running.
        self.batches, self.in_batch = 0, False
        agreement.handlers[RequestKind.ALL_GATHER] = self._serve

    def __call__(self, tensor: Tensor, gather: Gather) -> Tensor:
        if self.in_batch:  # a rank with no batch left cannot know of it
            is_even = self._agreement.request(
                RequestKind.ALL_GATHER, LAST_TURN, (self.batches, tensor.shape, tensor.dtype)
            )
        else:
            code = zlib.crc32(repr((tensor.shape, tensor.dtype)).encode())
            most, least = self._agreement.agree_on("`all_gather`", code, -code)
            is_even = most == -least
        return gather(tensor) if is_even else self._join(tensor, gather)

    def _serve(self, request: Request) -> None:
        if not request.mine:
            self._join(None, self._gather)

    def _join(self, tensor: Tensor | None, gather: Gather) -> Tensor:
        """Equal shapes are stacked. Else the rows are joined, under a leading dimension of 1."""
        own = None if tensor is None else (tensor.shape, tensor.dtype)
        counts, outlines, places = zip(*self._agreement.gather((self.batches, own, users_place())), strict=True)
        asking = max(count for count, outline in zip(counts, outlines, strict=True) if outline)
        if self._is_mismatch(counts, outlines, asking):
            states = {
                rank: f"is in `all_gather` in batch {count}, at {place}"
                if outline
                else f"has run {count} batches without"
                for rank, (count, outline, place) in enumerate(zip(counts, outlines, places, strict=True))
            }
            raise RuntimeError(f"Collective mismatch: {by_rank(states)} Every rank that has a batch must call it.")
        given = {rank: outline for rank, outline in enumerate(outlines) if outline}
        filled = {rank: outline for rank, outline in given.items() if outline[0].numel()} or given
        shapes = [shape for shape, _ in filled.values()]
        if len({(len(shape), shape[1:]) for shape in shapes}) > 1:
            found = sorted({tuple(shape) for shape in shapes})
            raise RuntimeError(
                f"`all_gather` got the shapes {found}, which differ in more than their rows.{PADDING_ADVICE}"
            )
        dtype = reduce(torch.promote_types, (dtype for _, dtype in filled.values()))
        flat = torch.empty(0, dtype=dtype, device=self._device) if tensor is None else tensor.reshape(-1).to(dtype)
        padding = flat.new_zeros(max(1, *(shape.numel() for shape in shapes)) - len(flat))
        table = gather(torch.cat([flat, padding]))
        parts = [table[rank, : shape.numel()].view(shape) for rank, (shape, _) in filled.items()]
        return torch.stack(parts) if len(set(shapes)) == 1 else torch.cat(parts)[None]

    def _is_mismatch(self, counts: Sequence[int], outlines: Sequence[object], asking: int) -> bool:
        """Within a batch, just those ranks must ask that have got as far."""
        return asking > 0 and any(
            bool(outline) != (count >= asking) for count, outline in zip(counts, outlines, strict=True)
        )
