"""Some weights of one unit, each sharded evenly: gathering them, and reducing their gradients."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stoke_lightning.distributed.mesh import Axis
from stoke_lightning.engines.fsdp.collectives import Packed
from stoke_lightning.engines.fsdp.memory import Memory
from stoke_lightning.sharding.layout import Flat, even_spans


@dataclass(frozen=True)
class Sharding:
    # Within the ranks that shard a weight.
    collectives: Packed
    # Under hybrid sharding, the ranks that hold the same shard.
    replicas: Axis
    memory: Memory
    cpu_offload: bool
    reduce_dtype: torch.dtype | None


class _Reduction(NamedTuple):
    indices: list[int]
    total: Tensor
    wait: Callable[[], object]


class ShardedWeights:
    def __init__(self, weights: list[Tensor], sharding: Sharding) -> None:
        self._sharding, axis = sharding, sharding.collectives.axis
        self._device, self._dtype = weights[0].device, weights[0].dtype
        self._offloads = sharding.cpu_offload and self._device.type != "cpu"
        self._shares = [-(-weight.numel() // axis.size) for weight in weights]
        self.layouts = [
            Flat(even_spans(0, weight.numel(), share, axis.size), axis.place)
            for weight, share in zip(weights, self._shares, strict=True)
        ]
        place: dict[str, Any] = {"device": "cpu", "pin_memory": True} if self._offloads else {"device": self._device}
        self._padded = [torch.zeros(share, dtype=self._dtype, **place) for share in self._shares]
        self._shards = [its[: own.stop - own.start] for its, own in zip(self._padded, self.layouts, strict=True)]
        for shard, layout, weight in zip(self._shards, self.layouts, weights, strict=True):
            shard.copy_(layout.take(weight))
        self.is_gathered = False
        self._arriving: Callable[[list[Tensor]], None] | None = None
        self._scattering: _Reduction | None = None
        self._scattered: list[_Reduction] = []
        self._lay_out([self._dtype] * len(weights))

    def shards(self) -> list[Tensor]:
        return self._shards

    # Weights

    def _lay_out(self, dtypes: list[torch.dtype]) -> None:
        """Each weight has a storage of its own, which autograd saves, and which is empty between its uses."""
        size, self._dtypes = self._sharding.collectives.axis.size, dtypes
        self._rows, self.wholes, self._storages = [], [], []
        for share, layout, dtype in zip(self._shares, self.layouts, dtypes, strict=True):
            self._rows.append(rows := torch.empty(size, share * dtype.itemsize, dtype=torch.uint8, device=self._device))
            self.wholes.append(rows.view(-1).view(dtype)[: layout.numel])
            self._storages.append(rows.untyped_storage())
            self._storages[-1].resize_(0)
        self._sizes = [rows.numel() for rows in self._rows]
        is_as_stored = not self._offloads and set(dtypes) == {self._dtype}
        self._parts = [shard.view(torch.uint8) for shard in self._padded] if is_as_stored else None

    def gather_as(self, dtypes: Mapping[int, torch.dtype]) -> None:
        if (wanted := [dtypes.get(index, dtype) for index, dtype in enumerate(self._dtypes)]) != self._dtypes:
            self.free()
            with torch.inference_mode(False):
                self._lay_out(wanted)

    def prefetch(self) -> None:
        if self._sharding.collectives.overlaps:
            self._start_gather()

    def _start_gather(self) -> None:
        if not self.is_gathered and self._arriving is None:
            parts = self._parts or [
                shard.to(self._device, dtype, non_blocking=True).view(torch.uint8)
                for shard, dtype in zip(self._padded, self._dtypes, strict=True)
            ]
            self._arriving = self._sharding.collectives.gather(parts)

    def gather(self) -> None:
        self._start_gather()
        if (finish := self._arriving) is not None:
            self._arriving, self.is_gathered = None, True
            self._sharding.memory.fill(self._storages, self._sizes)
            finish(self._rows)

    def free(self) -> None:
        """Also a gather that was started in vain."""
        if (finish := self._arriving) is not None:
            self._arriving = None
            finish([])
        if self.is_gathered:
            self.is_gathered = False
            self._sharding.memory.free(self._storages)

    # Gradients

    def start_reduction(self, grads: list[Tensor | None]) -> None:
        """It takes the gradients out of the list."""
        sharding, indices = self._sharding, [index for index, grad in enumerate(grads) if grad is not None]
        given = [grad for grad in grads if grad is not None]
        grads.clear()
        dtype, sizes = sharding.reduce_dtype or given[0].dtype, [self._shares[index] for index in indices]
        if dtype == torch.float16:  # whose sum may overflow where the mean does not
            given = [*torch._foreach_div(given, self._ranks)]
        total = sharding.memory.gradient(self, sum(sizes), dtype)
        self._scattering = _Reduction(indices, total, sharding.collectives.reduce_scatter(given, total, sizes))

    @property
    def _ranks(self) -> int:
        return self._sharding.collectives.axis.size * self._sharding.replicas.size

    def end_scatter(self) -> None:
        """Which frees the whole gradients."""
        if self._scattering is None:
            return
        (indices, total, wait), self._scattering = self._scattering, None
        wait()
        if total.dtype != torch.float16 and self._ranks > 1:
            total.div_(self._ranks)
        work = None
        if (group := self._sharding.replicas.group) is not None:
            work = dist.all_reduce(total, group=group, async_op=True)
        wait = (lambda: None) if work is None else work.wait
        if self._offloads:
            wait()
            on_host = torch.empty(len(total), dtype=total.dtype, device="cpu", pin_memory=True)
            total, wait = on_host.copy_(total, non_blocking=True), lambda: None
        self._scattered.append(_Reduction(indices, total, wait))

    def collect(self) -> list[Tensor | None]:
        results: list[Tensor | None] = [None] * len(self._shares)
        scattered, self._scattered = self._scattered, []
        for indices, total, wait in scattered:
            wait()
            total = total.to(torch.promote_types(total.dtype, self._dtype))
            for index, part in zip(indices, total.split_with_sizes([self._shares[i] for i in indices]), strict=True):
                if (size := self._shards[index].numel()) < self._shares[index]:
                    part = part[:size]
                results[index] = part if (earlier := results[index]) is None else earlier.add_(part)
        return results
