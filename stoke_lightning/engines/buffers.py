"""Choosing the buffers that can be broadcast: a cache may have the shape of its own rank's last batch, or be None."""

from collections.abc import Sequence

from torch import Tensor

from stoke_lightning.distributed.agreement import Agreement

Named = Sequence[tuple[str, Tensor]]


def digest_of(buffers: Named) -> int:
    """Of their shapes. It is the same in every process, as the hash of a string is not."""
    return hash(tuple((len(name), buffer.itemsize, *buffer.shape) for name, buffer in buffers)) % 2**62


def alike_on_all_ranks(
    buffers: Named,
    agreement: Agreement | None,
) -> list[Tensor]:
    """Every rank must call it."""
    if agreement is not None:
        digest = digest_of(buffers)
        most, least = agreement.agree_on("the broadcast of buffers", digest, -digest)
        if most != -least:
            each = agreement.gather({name: (buffer.dtype, buffer.shape) for name, buffer in buffers})
            by_name = dict(buffers)
            return [by_name[name] for name, kind in each[0].items() if all(its.get(name) == kind for its in each)]
    return [buffer for _, buffer in buffers]
