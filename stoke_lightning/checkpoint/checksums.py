"""A CRC-32 of each tensor's values, which is the same however the tensor is sharded."""

from collections.abc import Collection, Mapping
from functools import reduce

import torch
from torch import Tensor
from zlib_ng.zlib_ng import crc32, crc32_combine

from stoke_lightning.checkpoint.deferred import flat_part
from stoke_lightning.checkpoint.exchange import Exchange
from stoke_lightning.modules.casting import HALF_TYPES
from stoke_lightning.modules.pages import release_pages
from stoke_lightning.modules.staging import page_out

_CHUNK = 2**20


def checksums(
    state: Mapping[str, Tensor], packed: Collection[str], exchange: Exchange, cast: torch.dtype | None = None
) -> dict[str, int]:
    """Of rank 0's tensors, after a `cast` of the floating ones. Every rank must call it, and reads only its shards.

    Half precision counts as fp32, so that widening changes nothing. The `packed` entries count as bytes.
    """
    peers = exchange.peers
    plan = peers.first(lambda: {key: (exchange.number_of(tensor), key in packed) for key, tensor in state.items()})

    def of_own_parts() -> list[tuple[int, str, int, int]]:
        found = []
        for key, (number, is_packed) in plan.items():
            if number is None:
                parts = [(0, flat_part(state[key]), state[key].dtype)] if peers.rank == 0 else []
            else:
                offer = exchange.offers[number]
                spans = (span for span in offer.spans_to_write() if span.rank == peers.rank)
                parts = [(span.start, offer.to_write(span.start, span.stop), offer.dtype) for span in spans]
            for start, values, dtype in parts:
                types = [] if is_packed or not dtype.is_floating_point else [dtype, cast or dtype]
                found.append((start, key, *_checksum(values, types)))
        return found

    sums = dict.fromkeys(plan, 0)
    for _, key, checksum, nbytes in sorted(part for parts in peers.each(of_own_parts) for part in parts):
        sums[key] = crc32_combine(sums[key], checksum, nbytes)
    return sums


def _checksum(values: Tensor, types: list[torch.dtype]) -> tuple[int, int]:
    """With the number of bytes that it covers, once the values have passed through those types."""
    types = [*types, torch.float32] if types and types[-1] in HALF_TYPES else types
    checksum = nbytes = 0
    for start in range(0, len(values), _CHUNK):
        chunk = reduce(Tensor.to, types, values[start : start + _CHUNK].detach().cpu())
        checksum = crc32(chunk.contiguous().view(torch.uint8).numpy().data, checksum)
        nbytes += chunk.nbytes
    page_out(values)
    release_pages(values)
    return checksum, nbytes
