"""How the state of bitsandbytes' and torchao's optimizers lies over ranks.

They quantize in blocks of the flattened parameter. A rank keeps the state of every block that its shard touches, its
*window*, so a block that a shard boundary cuts is kept, and updated alike, on both sides.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from stoke_lightning.sharding.shards import Shard

# In AdEMAMix, only "state1" has a second row.
_MOMENTS = ("state2", "state1", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_SCALES = ("absmax1", "absmax2")


class Part(NamedTuple):
    """A tensor of the state with an entry for every `step` elements of the parameter, in each of its rows."""

    key: str
    tensor: Tensor
    step: int
    rows: int


def block_size(optimizer: Optimizer) -> int:
    size = getattr(optimizer, "block_size", 256)
    return size if isinstance(size, int) else 1  # torchao's unquantized AdamW has infinity


def window(shard: Shard, block: int) -> range:
    start, stop = shard.layout.start, shard.layout.stop
    return range(start - start % block, min(stop + -stop % block, shard.layout.numel)) if start < stop else range(0)


def window_shape(shard: Shard, block: int) -> torch.Size:
    numel = len(window(shard, block))
    return shard.shape if numel == shard.layout.numel else torch.Size([numel])


def is_quantized_moment(value: object) -> bool:
    """Whether it is one of torchao's moments: a tensor without values, whose attributes are codes and scales."""
    return isinstance(value, Tensor) and type(value).__module__.startswith("torchao.optim.")


def repacked(like: Tensor, shape: torch.Size, device: torch.device, attributes: Mapping[str, Any]) -> Tensor:
    packed = Tensor._make_wrapper_subclass(type(like), shape, dtype=like.dtype, device=device)
    vars(packed).update(attributes, **({"_shape": shape} if "_shape" in attributes else {}))
    return packed


def covered(state: Mapping[str, Any]) -> int:
    """For how many elements a parameter's state is."""
    inner = next((value for value in state.values() if isinstance(value, dict)), state)  # bitsandbytes saves it nested
    return next((inner[key].numel() for key in _MOMENTS if key in inner), 0)


def resized(
    state: Mapping[str, Any], block: int, shape: torch.Size, device: torch.device, new: Callable[[Part, Any], Any]
) -> dict[str, Any]:
    """A parameter's state for a tensor of `shape`. `new` gives each part's replacement, of the shape that it gets."""
    numel = covered(state)

    def part(key: str, tensor: Tensor, step: int) -> Any:
        rows = tensor.numel() // -(-numel // step)
        row = shape if step == 1 else (-(-shape.numel() // step),)
        return new(Part(key, tensor, step, rows), row if rows == 1 else (rows, *row))

    def entry(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {inner: entry(inner, its) for inner, its in value.items()}
        if is_quantized_moment(value):
            steps = {"codes": numel // value.codes.numel(), "scale": value.block_size}
            parts = {
                name: part(f"{key}.{name}", its, steps[name]) if name in steps else entry(name, its)
                for name, its in vars(value).items()
            }
            return repacked(value, shape, device, parts)
        if key in _MOMENTS or key in _SCALES:
            return part(key, value, 1 if key in _MOMENTS else block)
        return value.to(device) if isinstance(value, Tensor) and key != "step" else value

    return {key: entry(key, value) for key, value in state.items()}


def _copy(into: Tensor, whole: Tensor, offset: int) -> object:
    return into.copy_(whole.reshape(-1)[offset : offset + len(into)])


def own_window(
    state: Mapping[str, Any], shard: Shard, block: int, copy: Callable[[Tensor, Tensor, int], object] = _copy
) -> dict[str, Any]:
    """This rank's part of a parameter's whole state. `copy` fills a flat tensor from an offset in another."""
    own, device = window(shard, block), shard.state_device
    if covered(state) not in (0, shard.layout.numel):
        raise ValueError(
            f"The optimizer state of {shard.name!r} is for {covered(state)} elements, and that parameter has "
            f"{shard.layout.numel}. Resume from a checkpoint with whole state, or start with a new optimizer."
        )

    def take(part: Part, shape: Any) -> Tensor:
        local = torch.empty(shape, dtype=part.tensor.dtype, device=device)
        for index, row in enumerate(local.view(part.rows, -1)):
            copy(row, part.tensor, index * part.tensor.numel() // part.rows + own.start // part.step)
        return local

    return resized(state, block, window_shape(shard, block), device, take) if own else {}


def state_of(optimizer: Optimizer, shard: Shard) -> dict[str, Any]:
    """The state of this rank's window. It is whole if the user has loaded it, or made it before the run."""
    state: dict[str, Any] = optimizer.state.get(shard.param, {})
    block = block_size(optimizer)
    if state and covered(state) != len(window(shard, block)):
        state = optimizer.state[shard.param] = own_window(state, shard, block)
    return state
