"""The state of bitsandbytes' and torchao's optimizers as one process would save it: whole, and still quantized."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stoke_lightning.checkpoint.deferred import Deferred, flat_part
from stoke_lightning.checkpoint.exchange import for_checkpoint
from stoke_lightning.optim.low_bit_state import Part, block_size, resized, state_of, window
from stoke_lightning.sharding.layout import Layout, Span
from stoke_lightning.sharding.shards import Shard, ShardView

_HOST = torch.device("cpu")


def gather_low_bit_state(view: ShardView, optimizer: Optimizer) -> dict[str, Any]:
    """Every rank must call it. Outside a save, only rank 0 gets the whole state."""
    shards, block = view.of(optimizer), block_size(optimizer)
    for shard in shards:
        state_of(optimizer, shard)
    saved = optimizer.state_dict()
    local: dict[tuple[int, str], Tensor] = {}

    def outline(index: int, part: Part, shape: Any) -> Tensor:
        local[index, part.key] = part.tensor
        return torch.empty(shape, dtype=part.tensor.dtype, device="meta")

    own = {
        index: resized(entry, block, shards[index].shape, _HOST, partial(outline, index))
        for index, entry in saved["state"].items()
        if entry and shards[index].spans
    }
    # A rank that holds nothing of a parameter does not know the entries of its state.
    firsts = view.ranks.all_gather_object({index: entry for index, entry in own.items() if not shards[index].offset})
    state = {index: entry for index, entry in saved["state"].items() if not shards[index].spans}
    gathered: list[Tensor | None] = []

    def whole(index: int, part: Part, _: Any) -> Tensor | None:
        gathered.append(_whole(view, shards[index], block, part, local.get((index, part.key))))
        return gathered[-1]

    for index, entry in sorted({index: entry for its in firsts for index, entry in its.items()}.items()):
        state[index] = resized(entry, block, shards[index].shape, _HOST, partial(whole, index))
    return saved if any(tensor is None for tensor in gathered) else saved | {"state": dict(sorted(state.items()))}


def _whole(view: ShardView, shard: Shard, block: int, part: Part, local: Tensor | None) -> Tensor | None:
    """An entry that two ranks have comes from the one that holds its first element."""

    def entry(element: int) -> int:
        return -(-element // part.step)

    shape, dtype, first = part.tensor.shape, part.tensor.dtype, window(shard, block).start // part.step
    spans = tuple(Span(span.rank, entry(span.start), entry(span.stop)) for span in shard.spans)
    layout = Layout(entry(shard.layout.numel), spans, entry(shard.layout.start), entry(shard.layout.stop))
    like = replace(shard, shape=shape if part.rows == 1 else shape[1:], layout=layout)
    held = None if local is None else local.view(part.rows, -1)[:, layout.start - first : layout.stop - first]
    rows: Any = [for_checkpoint(view, like, None if held is None else held[row], dtype) for row in range(part.rows)]
    if part.rows == 1 or rows[0] is None:
        return rows[0]
    if not isinstance(rows[0], Deferred):
        return torch.stack(rows)
    return Deferred(lambda start, stop: torch.cat([flat_part(row) for row in rows])[start:stop], shape, dtype)
