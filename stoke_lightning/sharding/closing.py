"""At the end of a run, the sharded tensors that the user has kept become plain ones."""

from collections.abc import Callable, Container, Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from stoke_lightning.sharding.ledger import Ledger
from stoke_lightning.sharding.shards import owners_of_state
from stoke_lightning.sharding.tensor import ShardedTensor, make_plain
from stoke_lightning.sharding.values import Value
from stoke_lightning.sharding.views import views_of


@torch.no_grad()
def gather_kept_tensors(ledger: Ledger, spared: Container[Value], room: Callable[[Tensor], Tensor]) -> None:
    """Gather the values that are not `spared`. Every rank must call it. `room` allocates each whole tensor."""
    kept = [value for value in ledger.values() if value not in spared]
    ledger.agree_on("the end of the run")  # a rank may also still be reading in its last hook
    for value in sorted((value for value in kept if value.shared), key=lambda value: value.name):
        whole = ledger.gather(value)
        ledger.make_whole(value, room(whole).copy_(whole))
    for value in ledger.whole_values():
        release_views(value, value.local)


def release_views(value: Value, whole: Tensor) -> None:
    """Turn the value's sharded views into plain views of `whole`."""
    flat = whole.reshape(-1) if value.tensors else whole
    for view in views_of(value):
        make_plain(view, whole if view.covers and view.shape == whole.shape else view.within(flat))
    value.tensors = None


def state_values(optimizers: Iterable[Optimizer]) -> set[Value]:
    """The values behind the sharded tensors in the optimizers' state."""
    states = [list(owner.state.values()) for optimizer in optimizers for owner in owners_of_state(optimizer)]
    return {entry.value for entry in tree_leaves(states) if isinstance(entry, ShardedTensor)}
