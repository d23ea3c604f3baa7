"""The step of an optimizer that may need whole tensors, or all of them: it runs on masters that act as the whole."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from stoke_lightning.optim.masters import as_master, empty_master, master_gradient, replacing_parameters
from stoke_lightning.sharding.layout import Owned
from stoke_lightning.sharding.ops.owners import move_to
from stoke_lightning.sharding.shards import Shard, ShardView, owners_of_state
from stoke_lightning.sharding.tensor import ShardedTensor
from stoke_lightning.sharding.values import Value
from stoke_lightning.sharding.views import View, make_view


class WholeMasters:
    """What is elementwise runs on the shards. For the rest, a parameter's tensors move to one rank, its owner.

    Once that is known of a parameter, they move before the step, so that the owners work at the same time.
    """

    def __init__(self, view: ShardView) -> None:
        self._view, self._ledger = view, view.ledger
        self._masters: dict[Shard, View] = {}
        self._owners: dict[Shard, int] = {}
        self._loads = [0] * view.ranks.size
        self._on_owner: set[Shard] = set()
        self._inside = ExitStack()

    @contextmanager
    def shown_to(self, optimizer: Optimizer) -> Iterator[None]:
        """Every rank must enter it, and run the same code within."""
        self._enter(optimizer)
        try:
            yield
        except BaseException as error:
            self._inside.__exit__(type(error), error, error.__traceback__)
            raise
        self._inside.close()

    @contextmanager
    def paused(self, optimizer: Optimizer) -> Iterator[bool]:
        """Around the closure. Yields whether the optimizer has done anything so far."""
        has_run = self._ledger.trace.operations > 0
        self._inside.close()
        yield has_run
        self._enter(optimizer)

    def _enter(self, optimizer: Optimizer) -> None:
        self._inside.enter_context(self._showing(optimizer))

    @contextmanager
    def _showing(self, optimizer: Optimizer) -> Iterator[None]:
        shards = self._view.of(optimizer)
        self._choose_owners(shards)
        self._ledger.lockstep = True
        self._ledger.trace.start()
        try:
            with torch.no_grad():
                masters = {shard: self._show(optimizer, shard, number) for number, shard in enumerate(shards)}
            with replacing_parameters(optimizer, {shard.param: master for shard, master in masters.items()}):
                yield
            self._ledger.trace.check()
            for shard, master in masters.items():
                self._take_back(shard, master)
        finally:
            self._ledger.lockstep = False

    def _choose_owners(self, shards: list[Shard]) -> None:
        new = [shard for shard in shards if shard not in self._owners and shard.trains]
        for shard in sorted(new, key=lambda shard: -shard.layout.numel):
            idlest = self._loads.index(min(self._loads))
            self._owners[shard] = shard.layout.owner if isinstance(shard.layout, Owned) else idlest
            self._loads[self._owners[shard]] += shard.layout.numel

    def _show(self, optimizer: Optimizer, shard: Shard, number: int) -> Tensor:
        if not shard.spans:
            assert shard.master is not None
            if shard.master is not shard.param:
                shard.master.grad = master_gradient(shard, shard.master)
            return shard.master
        local = empty_master(self._view, shard) if shard.master is None else shard.master
        value = self._value(shard, local)
        if shard not in self._masters:
            self._masters[shard] = as_master(make_view(value, shard.shape))  # type: ignore[assignment]
        master = self._masters[shard]
        vars(master).update(vars(shard.param), value=value)
        master.requires_grad_(shard.param.requires_grad)
        grad, values = shard.param.grad, [value]
        if grad is not None and grad.is_sparse:
            master.grad = grad.to(local.dtype)
        elif grad is not None:
            own = master_gradient(shard, local)
            assert own is not None
            values.append(self._value(shard, own))
            master.grad = make_view(values[1], shard.shape)
        states = [owner.state.get(shard.param, {}) for owner in owners_of_state(optimizer)]
        values += [entry.value for state in states for entry in state.values() if isinstance(entry, ShardedTensor)]
        for value in (value for value in values if value.layout.spans):
            value.owner, value.parameter = self._owners.get(shard), number
            if shard in self._on_owner and grad is not None:
                move_to(self._owners[shard], value)
        return master

    def _value(self, shard: Shard, local: Tensor) -> Value:
        return self._ledger.hold(shard.layout, local.detach().contiguous().view(-1))

    @torch.no_grad()
    def _take_back(self, shard: Shard, master: Tensor) -> None:
        if master is shard.param:
            return
        if master.grad is None:  # an optimizer may clear gradients before it calls its closure
            shard.param.grad = None
        master.grad = None
        if not isinstance(master, View):
            return
        value = master.value
        local = value.local
        if value.layout != shard.layout or not master.covers:
            if isinstance(value.layout, Owned) and shard in self._owners:
                self._on_owner.add(shard)
            local = shard.layout.take(master.whole())
        if shard.master is not None and local.data_ptr() != shard.master.data_ptr():
            shard.master.copy_(local.view(shard.master.shape))
        master.value = self._ledger.wrap_whole(local.new_empty(0))
