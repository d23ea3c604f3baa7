"""Finding and replacing the tensors in a checkpoint's dicts and lists."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from stoke_lightning.checkpoint.section import KEY
from stoke_lightning.optim.low_bit_state import is_quantized_moment, repacked

Place = tuple[str | int, ...]


def is_bulk(place: Place) -> bool:
    """Whether loading copies the tensors at `place`, so they can stay lazy. Others may be kept for the whole run."""
    return place[:1] in (("state_dict",), ("optimizer_states",)) or place[:2] == (KEY, "weight_ema")


def tensors_in(value: Any) -> Iterator[Tensor]:
    if is_quantized_moment(value):
        yield from tensors_in(vars(value))
    elif isinstance(value, Tensor):
        yield value
    elif isinstance(value, (dict, list, tuple, set)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def map_tensors(value: Any, function: Callable[[Place, Tensor], Any], place: Place = ()) -> Any:
    """A copy with `function` applied to the tensors under str and int keys. Containers keep type and attributes."""
    if is_quantized_moment(value):
        return repacked(value, value.shape, value.device, map_tensors(vars(value), function, place))
    if isinstance(value, Tensor):
        return function(place, value)
    if not isinstance(value, (dict, list)) or next(tensors_in(value), None) is None:
        return value
    result = copy.copy(value)
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if type(key) in (str, int):
            result[key] = map_tensors(item, function, (*place, key))
    return result


def put_at(root: Any, place: Place, value: Any) -> None:
    for key in place[:-1]:
        root = vars(root[key]) if is_quantized_moment(root[key]) else root[key]
    root[place[-1]] = value
