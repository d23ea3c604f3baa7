"""When the flat parameters of `stoke_fsdp` are gathered, freed and reduced.

torch's `fully_shard` would do the same on the device. Its bookkeeping takes more of the host's time than the rest of
a small step.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from stoke_lightning.distributed.mesh import Axis
from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.fsdp.collectives import collectives_of
from stoke_lightning.engines.fsdp.flat_param import ShardedWeights, Sharding
from stoke_lightning.engines.fsdp.memory import HostMemory, Memory
from stoke_lightning.engines.units.engine import UnitEngine
from stoke_lightning.engines.units.unit import FlatParam, Unit
from stoke_lightning.engines.units.wrapping import UnitOptions

# The ranks that shard a weight, and those that hold the same shard.
Axes = tuple[Axis, Axis]


class Traffic:
    """While one block computes, the next is gathered and the last is reduced. All ranks make the same calls here."""

    def __init__(self, *, reshards: bool, prefetches: bool) -> None:
        self.reshards, self._prefetches = reshards, prefetches
        self.flat_params: dict[Unit, list[FSDPFlatParam]] = {}
        # The blocks that this step has called and that backward has yet to reach.
        self._called: list[Unit] = []
        # All that this step has called, and that the last one did.
        self._order: list[Unit] = []
        self._last_order: list[Unit] = []
        # Gathered, or on its way, for a use that may not come.
        self._spare: Unit | None = None
        self._scattering: Unit | None = None

    def before_forward(self, unit: Unit) -> None:
        place = len(self._order)
        self._called.append(unit)
        self._order.append(unit)
        goes_as_before = self._last_order[place : place + 1] == [unit]
        self._gather(unit, self._last_order[place + 1 : place + 2] if goes_as_before else [])

    def after_forward(self, unit: Unit) -> None:
        """The last block stays gathered for its backward pass."""
        if self.reshards and self._spare is None:
            self._spare = unit
        elif self.reshards and self._spare is not unit:
            self.free(unit)

    def before_backward(self, unit: Unit) -> None:
        if unit in reversed(self._called):
            while self._called.pop() is not unit:
                pass
        self._gather(unit, self._called[-1:])

    def _gather(self, unit: Unit, upcoming: list[Unit]) -> None:
        spare, self._spare = self._spare, None
        if spare is not None and spare is not unit:
            self.free(spare)
        for flat_param in self.flat_params[unit]:
            flat_param.prefetch()
        for flat_param in self.flat_params[unit]:
            flat_param.gather()
        for other in upcoming if self._prefetches else ():
            if not self.flat_params[other][0].is_gathered:
                other.forget_old_copies()
                self._spare = other
                for flat_param in self.flat_params[other]:
                    flat_param.prefetch()

    def free(self, unit: Unit) -> None:
        for flat_param in self.flat_params[unit]:
            flat_param.free()

    def before_reduction(self, unit: Unit) -> None:
        """At most one unit's whole gradients are on their way."""
        if self._scattering is not None:
            for flat_param in self.flat_params[self._scattering]:
                flat_param.end_scatter()
        self._scattering = unit

    def settle(self) -> None:
        for flat_params in self.flat_params.values():
            for flat_param in flat_params:
                flat_param.end_scatter()
                flat_param.free()
        self._last_order = self._order or self._last_order
        self._called, self._order, self._spare, self._scattering = [], [], None, None


class FSDPFlatParam(ShardedWeights):
    """A unit has one for each type, and for its frozen weights. The first speaks for all."""

    def __init__(self, weights: list[Tensor], sharding: Sharding, unit: Unit, traffic: Traffic) -> None:
        super().__init__(weights, sharding)
        self._unit, self._traffic = unit, traffic
        self._is_first = unit not in traffic.flat_params
        traffic.flat_params.setdefault(unit, []).append(self)

    def before_forward(self) -> list[Tensor]:
        if self._unit.root:
            self.gather()
        elif self._is_first:
            self._traffic.before_forward(self._unit)
        return self.wholes

    def after_forward(self) -> None:
        if self._unit.root:
            self.free()
        elif self._is_first:
            self._traffic.after_forward(self._unit)

    def before_backward(self) -> None:
        if self._is_first:
            with torch.no_grad():
                self._traffic.before_backward(self._unit)

    def after_backward(self, grads: list[Tensor | None]) -> None:
        if self._is_first:
            self._traffic.free(self._unit)
            self._traffic.before_reduction(self._unit)
        if any(grad is not None for grad in grads):
            self.start_reduction(grads)


class FSDPEngine(UnitEngine):
    def __init__(
        self,
        ranks: Ranks,
        options: UnitOptions,
        *,
        axes: Axes,
        axes_of_slices: Axes | None,
        reshard_after_forward: bool,
        cpu_offload: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(ranks, options, **kwargs)
        memory = HostMemory() if ranks.device.type == "cpu" else Memory(ranks.device)
        self._sharding = Sharding(collectives_of(axes[0]), axes[1], memory, cpu_offload, options.reduce_dtype)
        self._axes_of_slices = axes_of_slices
        self._traffic = Traffic(reshards=reshard_after_forward, prefetches=self._sharding.collectives.overlaps)

    def shard_flat(self, weights: list[Tensor], *, trains: bool, root: bool) -> FlatParam:
        return FSDPFlatParam(weights, self._sharding, self.units[-1], self._traffic)

    def shard_slices(self, weights: list[Tensor]) -> FlatParam:
        assert self._axes_of_slices is not None
        shards, replicas = self._axes_of_slices
        sharding = replace(self._sharding, collectives=collectives_of(shards), replicas=replicas)
        return FSDPFlatParam(weights, sharding, self.units[-1], self._traffic)

    def gather_as(self, flat_param: Any, dtypes: Mapping[int, torch.dtype]) -> None:
        flat_param.gather_as(dtypes)

    def after_writes(self, changed: list[Any]) -> None:
        for flat_param in changed:
            flat_param.free()

    def settle(self) -> None:
        self._traffic.settle()
        if self._sharding.cpu_offload and self.ranks.device.type != "cpu":  # the host steps on what was copied to it
            torch.accelerator.current_stream().synchronize()

    def release(self) -> None:
        super().release()
        self._traffic.flat_params.clear()
        self._sharding.memory.release()
