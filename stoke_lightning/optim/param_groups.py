"""Parameters by name: groups for weight decay, and the names that share a tensor."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from torch import Tensor, nn

from stoke_lightning.modules.names import plain_name
from stoke_lightning.utils.patterns import Patterns
from stoke_lightning.utils.settings import flag, number


def group_optimizer_params(
    trainable_params: nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]],
    no_decay_layers: str | Sequence[str],
    weight_decay_rate: float,
    *,
    include_frozen: bool = False,
) -> list[dict[str, Any]]:
    """An optimizer's groups: the parameters that decay, then those that do not. An empty group is left out.

    Args:
        trainable_params: A module, or pairs of name and parameter. Only a module shows every name of a tied weight.
        no_decay_layers: Patterns for whole parameter names, such as "*.bias". One name of a tied weight is enough.
        weight_decay_rate: The `weight_decay` of the other parameters. Those that match get 0.
        include_frozen: Also group parameters that need no gradient now, so that they train once they are unfrozen.
    """
    rate = number("weight_decay_rate", weight_decay_rate, "a finite number from 0 up", lambda x: 0 <= x < math.inf)
    patterns, frozen_too = Patterns("no_decay_layers", no_decay_layers), flag("include_frozen", include_frozen)
    named = _named(trainable_params)
    chosen = set(patterns.select(dict.fromkeys(name for name, _ in named)))
    exempt = {id(param) for name, param in named if name in chosen}
    params = {id(param): param for _, param in named if param.requires_grad or frozen_too}
    if not params:
        reason = f"all {len(named)} are frozen; unfreeze some, or pass include_frozen=True" if named else "it is empty"
        raise ValueError(f"trainable_params has no parameter to train: {reason}.")
    groups = [
        {"params": [param for key, param in params.items() if key not in exempt], "weight_decay": rate},
        {"params": [param for key, param in params.items() if key in exempt], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def _named(source: Any) -> list[tuple[str, Tensor]]:
    if isinstance(source, nn.Module):
        source = source.named_parameters(remove_duplicate=False)
    pairs = list(source.items() if isinstance(source, Mapping) else source)
    for pair in pairs:
        if not (isinstance(pair, (tuple, list)) and len(pair) == 2 and isinstance(pair[1], Tensor)):
            raise TypeError(
                f"trainable_params holds a {type(pair).__name__}, and patterns need names: pass the module, or its "
                "`named_parameters()`."
            )
    return [(plain_name(name), param) for name, param in pairs]


def duplicate_params_map(module: nn.Module) -> dict[str, set[str]]:
    """Find tied tensors: map each name of a parameter or buffer that has several names to the set of them."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"duplicate_params_map takes a module, not a {type(module).__name__}.")
    names = defaultdict(list)
    tensors = chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False))
    for name, tensor in tensors:
        names[id(tensor)].append(plain_name(name))  # not by address, which shards and meta tensors have in common
    return {name: set(tied) for tied in names.values() if len(tied) > 1 for name in tied}
