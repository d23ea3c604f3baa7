"""Masks over parameters: chosen on whole tensors, so that sharding cannot change them, and applied to shards."""

import zlib

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from stoke_lightning.optim.optimizers import is_elementwise
from stoke_lightning.sharding.shards import Shard, ShardView
from stoke_lightning.sharding.tensor import ShardedTensor


def pack(mask: Tensor) -> Tensor:
    """One bit for each element, on the host. The first is the highest bit of the first byte."""
    return torch.from_numpy(np.packbits(mask.reshape(-1).cpu().numpy()))


def unpack(bits: Tensor, shape: torch.Size) -> Tensor:
    return torch.from_numpy(np.unpackbits(bits.numpy(), count=shape.numel())).bool().view(shape)


def largest(scores: Tensor, count: int, among: Tensor | None = None) -> Tensor:
    """The mask of that many greatest scores, which are not negative. Of equal ones, the earlier wins."""
    flat = scores.reshape(-1)
    flat = flat if among is None else flat.masked_fill(~among.reshape(-1), -1)
    mask = torch.zeros_like(flat, dtype=torch.bool)
    mask[flat.argsort(descending=True, stable=True)[:count]] = True
    return mask.view(scores.shape)


def random_scores(shard: Shard, seed: int, step: int, device: torch.device) -> Tensor:
    """The same on every rank and device, and apart from the random numbers of training."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {step} {shard.name}".encode()))
    return torch.rand(shard.shape, generator=generator, dtype=torch.float32, device="cpu").to(device)


class LocalMask:
    """This rank's part of a mask, sharded as the gradient is."""

    def __init__(self, view: ShardView, shard: Shard, on: Tensor) -> None:
        self.shard = shard
        # The whole mask, for optimizer state that is not sharded as the master is, such as that of an owner rank.
        self._bits = pack(on) if shard.spans else None
        own = on if view.whole_gradients or not shard.spans else None if shard.master is None else shard.take(on)
        self.off = None if own is None else ~own.to(shard.state_device)

    def clear(self, tensor: Tensor | None) -> None:
        """Zero the elements that are off."""
        if tensor is None or self.off is None or not tensor.numel():
            return
        if tensor.is_sparse:
            tensor.data = tensor.coalesce()
            tensor._values().masked_fill_(self.off[tuple(tensor._indices())], 0)
        else:
            tensor.data.masked_fill_(self._like(tensor), 0)

    def restore(self, tensor: Tensor, earlier: Tensor) -> None:
        """Give the elements that are off their earlier values."""
        torch.where(self._like(tensor), earlier, tensor.data, out=tensor.data)

    def clear_state(self, optimizer: Optimizer) -> None:
        shard = self.shard
        # Within its step the optimizer knows a parameter by its master.
        states = (state for key, state in optimizer.state.items() if key is shard.param or _is_master(shard, key))
        state: dict[str, object] = next(states, {})
        for key, entry in state.items():
            if isinstance(entry, ShardedTensor) and entry.shape == shard.shape and self._bits is not None:
                on = entry.value.layout.take(unpack(self._bits, shard.shape))
                entry.value.local.masked_fill_(~on.to(entry.value.local.device), 0)
            elif shard.master is not None and is_elementwise(key, entry, shard.master.shape):
                self.clear(entry)  # type: ignore[arg-type]

    def _like(self, tensor: Tensor) -> Tensor:
        assert self.off is not None
        return self.off.to(tensor.device)  # a master changes device when its parameter is unfrozen


def _is_master(shard: Shard, key: object) -> bool:
    return type(key) is torch.nn.Parameter and shard.master is not None and key.is_set_to(shard.master)
