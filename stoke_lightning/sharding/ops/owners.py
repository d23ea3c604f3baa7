"""Within an optimizer's step, an operation that needs a whole tensor runs on one owner rank, not on all."""

from typing import Any

import torch
from torch import Tensor

from stoke_lightning.sharding.layout import Owned
from stoke_lightning.sharding.ops.calls import Call, is_number, map_leaves
from stoke_lightning.sharding.values import Value
from stoke_lightning.sharding.views import View, make_view


def move_to(owner: int, value: Value) -> None:
    """Gather the value onto the device of rank `owner`. Every rank must call it."""
    ledger = value.ledger
    layout = Owned(value.layout.numel, owner, ledger.ranks.rank)
    if value.layout != layout:
        whole = ledger.gather(value)
        value.layout, value.local, value.owner = layout, whole if layout.stop else whole.new_empty(0), owner


def on_owner(call: Call) -> Any:
    """NotImplemented if the tensors have several owners, or all ranks need the result."""
    owners = {view.value.owner for view in call.views}
    owner, ledger, device = owners.pop(), call.views[0].value.ledger, call.views[0].device
    if owners or owner is None or not _can_run_alone(call, device):
        return NotImplemented
    try:
        # On the owner too, so that all ranks take the same path.
        outlines = Call(call.op, call.args, {k: v for k, v in call.kwargs.items() if k != "device"}).run(_outline)
    except RuntimeError:  # the shape depends on the values, or torch has no rule for it
        return NotImplemented
    for view in call.views:
        move_to(owner, view.value)

    def owned(result: Tensor) -> Tensor:
        if isinstance(result, View):  # it was written
            return result
        layout = Owned(result.numel(), owner, ledger.ranks.rank)
        local = torch.empty(0, dtype=result.dtype, device=device) if result.is_meta else result.contiguous().view(-1)
        view = make_view(value := ledger.hold(layout, local), result.shape)
        view.show(value)
        value.owner, value.parameter = owner, call.views[0].value.parameter
        return view

    if owner != ledger.ranks.rank:
        return map_leaves(owned, Tensor, outlines)
    return call.run(lambda tensor: tensor.within(tensor.value.local) if isinstance(tensor, View) else tensor, owned)


def _outline(tensor: Tensor) -> Tensor:
    return tensor.outline() if isinstance(tensor, View) else tensor if is_number(tensor) else tensor.to("meta")


def _can_run_alone(call: Call, device: torch.device) -> bool:
    """Random numbers must be drawn on every rank, to keep their generators alike."""
    returns = [str(result.type) for result in call.op._schema.returns]
    return (
        all(isinstance(tensor, View) for tensor in call.written)
        and bool(returns or call.written)
        and all(kind in ("Tensor", "List[Tensor]") for kind in returns)
        and torch.Tag.nondeterministic_seeded not in call.op.tags
        and call.op.namespace != "c10d"
        and call.kwargs.get("device") in (None, device)
        and call.kwargs.get("layout") in (None, torch.strided)
        and "sparse" not in call.op.name()
    )
