"""Temporarily replacing the weights that forward uses with quantized values."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stoke_lightning.engines.base import Engine
from stoke_lightning.sharding.layout import Interleaved
from stoke_lightning.sharding.shards import Shard

# For each format, its greatest value, and its type if it is not whole numbers.
FORMATS = {
    "int8": (127.0, None),
    "int4": (7.0, None),
    "fp8_e4m3": (448.0, torch.float8_e4m3fn),
    "fp8_e5m2": (57344.0, torch.float8_e5m2),
}


@dataclass(frozen=True)
class Quantiser:
    """Splits a flattened weight into blocks, and scales each so that its largest magnitude is the format's maximum."""

    format: str
    # By default a row: all elements that have the same first index.
    block_size: int | None

    def peaks(self, part: Tensor, shape: torch.Size, offset: int = 0) -> Tensor:
        """For each block of the whole weight, the largest magnitude within this part."""
        size = self._size(shape)
        peaks = part.new_zeros(-(-shape.numel() // size), dtype=torch.promote_types(part.dtype, torch.float32))
        if part.numel():
            own = _blocks(part, size, offset).abs().amax(1)
            peaks[offset // size :][: len(own)] = own
        return peaks

    def rounded(self, part: Tensor, peaks: Tensor, shape: torch.Size, offset: int = 0) -> Tensor:
        if not part.numel():
            return part
        size, (greatest, dtype) = self._size(shape), FORMATS[self.format]
        blocks = _blocks(part, size, offset).to(peaks.dtype)
        scales = (peaks[offset // size :][: len(blocks), None] / greatest).clamp(min=torch.finfo(peaks.dtype).tiny)
        scaled = (blocks / scales).clamp_(-greatest, greatest)
        low = scaled.round_() if dtype is None else scaled.to(dtype).to(scaled.dtype)
        return low.mul_(scales).view(-1)[offset % size :][: part.numel()].view(part.shape).to(part.dtype)

    def _size(self, shape: torch.Size) -> int:
        return min(self.block_size or (shape[1:] if len(shape) > 1 else shape).numel(), shape.numel())


def _blocks(part: Tensor, size: int, offset: int) -> Tensor:
    padding = offset % size, -(offset + part.numel()) % size
    flat = part.reshape(-1)
    return (torch.nn.functional.pad(flat, padding) if any(padding) else flat).view(-1, size)


class Compression:
    """Quantizes the parameters in place, which reaches every use of them. Their gradients then update the masters."""

    def __init__(self, engine: Engine, shards: Sequence[Shard], quantiser: Quantiser) -> None:
        self.engine, self._quantiser = engine, quantiser
        # The shard of an interleaved weight is no run of its elements, so that is rounded whole.
        self._interleaved = [shard for shard in shards if isinstance(shard.layout, Interleaved)]
        self._shards = [shard for shard in shards if not isinstance(shard.layout, Interleaved)]
        self._rounded: dict[Shard, Tensor] = {}
        # While it is applied, each parameter's true values and its peaks.
        self._originals: dict[Shard, tuple[Tensor, Tensor | None]] = {}

    @property
    def applied(self) -> bool:
        return bool(self._originals)

    def _place(self, shard: Shard) -> tuple[torch.Size, int]:
        return shard.shape, shard.offset if shard.is_sharded else 0

    def apply(self) -> None:
        """Every rank must call it."""
        if self.applied:
            return
        # Lightning may evaluate in inference mode, whose tensors training could not update.
        with torch.inference_mode(False), torch.no_grad():
            peaks = {shard: self._quantiser.peaks(shard.held, *self._place(shard)) for shard in self._shards}
            if sharded := [peaks[shard] for shard in self._shards if shard.is_sharded]:
                ranks = self.engine.ranks
                joined = ranks.all_reduce(torch.cat(sharded).to(ranks.device), "max")
                for own, whole in zip(sharded, joined.split([len(own) for own in sharded]), strict=True):
                    own.copy_(whole)
            self._rounded = {shard: self._round_whole(shard) for shard in self._interleaved}
            with self.engine.view.writing("the compression of weights"):
                for shard, low in self._rounded.items():
                    self._originals[shard], shard.compressed = (shard.held.clone(), None), True
                    shard.held.copy_(low)
                for shard in self._shards:
                    self._originals[shard] = true, _ = shard.held.clone(), peaks[shard]
                    shard.held.copy_(self._quantiser.rounded(true, peaks[shard], *self._place(shard)))
                    shard.compressed = True

    def _round_whole(self, shard: Shard) -> Tensor:
        whole = shard.layout.gather(shard.held, self.engine.ranks, shard.held.dtype)
        low = self._quantiser.rounded(whole, self._quantiser.peaks(whole, shard.shape, 0), shard.shape, 0)
        return shard.layout.take(low).to(shard.held.device, copy=True)

    def undo(self) -> None:
        """Every rank must call it."""
        if self.applied:
            self.engine.take_edits()
            with self.engine.view.writing("the end of the compression of weights"):
                self.undo_alone()

    @torch.no_grad()
    def undo_alone(self) -> None:
        """Needs no collective, so it also serves after an exception. What the user wrote meanwhile stays."""
        while self._originals:
            shard, (true, peaks) = self._originals.popitem()
            low = (
                self._rounded.pop(shard) if peaks is None else self._quantiser.rounded(true, peaks, *self._place(shard))
            )
            weight = shard.held
            weight.copy_(torch.where((weight == low) | low.isnan(), true, weight))
            shard.compressed = False
