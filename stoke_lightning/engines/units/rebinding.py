"""`weight.data = new` between a forward pass and its backward.

In one process the weight gets other memory, and the views of it that autograd has saved keep the old values. Here they
all lie in memory that the engine refills from the shards.
"""

from typing import Any

import torch
from torch import Tensor

from stoke_lightning.engines.units.autocast import AutocastWeight
from stoke_lightning.sharding.views import make_view

_DATA: Any = torch._C.TensorBase.data


def keep_old_values(param: Any, weight: Any, *, is_placed: bool, is_refilled: bool) -> None:
    """Before the parameter changes. `weight` is the copy that one call has used."""
    if isinstance(weight, AutocastWeight):
        if is_placed:  # it sees the write itself
            return
    elif weight._use_count() == 1:  # autograd has nothing of it
        return
    if is_refilled and "old_values" not in vars(weight):
        value = param.value
        old = make_view(value.ledger.derive(value.local.clone(), value.content), param.shape)
        vars(weight)["old_values"] = (
            old,
            weight.gathered if isinstance(weight, AutocastWeight) else _DATA.__get__(weight),
        )
    if is_placed:
        _DATA.__set__(weight, _DATA.__get__(weight).clone())


@torch.no_grad()
def restore_old_values(weight: Tensor) -> None:
    """Once the engine has refilled its memory for that call's backward pass."""
    if "old_values" in vars(weight):
        old, memory = vars(weight)["old_values"]
        if not isinstance(weight, AutocastWeight) and _DATA.__get__(weight).is_set_to(memory):
            _DATA.__set__(weight, memory.clone())
        memory.data.copy_(old.whole())
