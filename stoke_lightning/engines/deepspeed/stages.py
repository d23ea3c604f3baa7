"""ZeRO stages 0 to 2: every rank has all weights."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from deepspeed.runtime.utils import all_gather_dp_groups
from torch import Tensor, nn

from stoke_lightning.engines.deepspeed.library import drop, engine_config, start_engine
from stoke_lightning.engines.deepspeed.own_shards import OwnShards
from stoke_lightning.engines.deepspeed.reports import Configured
from stoke_lightning.engines.reduction import HookedEngine, ReducedGradients
from stoke_lightning.modules.casting import refuse_overlapping_parameters
from stoke_lightning.sharding.layout import Flat, even_spans
from stoke_lightning.sharding.shards import Shard, ShardView


class _WholeWeights(Configured, HookedEngine):
    def wrap_engine(self) -> None:
        self.wrap_cast()
        by_type: dict[torch.dtype, list[Tensor]] = {}
        for param in self.module.parameters():
            if self.takes(param):
                by_type.setdefault(param.dtype, []).append(param)
        for dtype, params in by_type.items():
            config = engine_config(self.config, dtype, sum(param.numel() for param in params))
            before = {param: dict(vars(param)) for param in params}
            # A list, so that DeepSpeed neither casts the user's module nor hooks it.
            self.engines[dtype] = start_engine(nn.ParameterList(params), config, self.ranks.device, self.until_release)
            for pair in before.items():
                _keep_only_numbers(*pair)
                self.until_release.callback(_restore_attributes, *pair)
        self.watch_gradients()

    def takes(self, param: Tensor) -> bool:
        return param.is_floating_point() or param.requires_grad


def _keep_only_numbers(param: Tensor, attributes: dict[str, Any]) -> None:
    """DeepSpeed adds methods and its process group to a parameter, which could then not be pickled."""
    for name in [name for name, value in vars(param).items() if name not in attributes and not isinstance(value, int)]:
        del vars(param)[name]


def _restore_attributes(param: Tensor, attributes: dict[str, Any]) -> None:
    vars(param).clear()
    vars(param).update(attributes)


class ReplicatedEngine(_WholeWeights):
    """Stage 0 averages whole gradients in buckets, after backward."""

    overlaps = False

    def send(self, param: Tensor) -> None:
        """They go together, in `receive`."""

    def receive(self, params: Sequence[Tensor]) -> None:
        for dtype, engine in self.engines.items():
            grads = [param.grad for param in params if param.dtype == dtype]
            engine.buffered_allreduce_fallback(grads, engine.zero_reduce_bucket_size())


class PartitionedEngine(_WholeWeights):
    """Stages 1 and 2 put the trained weights into one flat buffer, and give each rank an equal part of it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        zero = self.config["zero_optimization"]
        self.overlaps = zero["stage"] == 2 or zero.get("overlap_comm", False)
        self._offloads = "offload_optimizer" in zero
        # Where this rank's shard of each parameter lies in its part of the buffer.
        self._slices: dict[Tensor, slice] = {}

    def takes(self, param: Tensor) -> bool:
        return param.requires_grad and param.numel() > 0

    def wrap_engine(self) -> None:
        refuse_overlapping_parameters(self.module, "sharding")
        super().wrap_engine()

    @torch.no_grad()
    def build_view(self) -> ShardView:
        shards = {shard.param: shard for shard in self.whole_shards()}
        rank = self.ranks.rank
        for zero in (engine.optimizer for engine in self.engines.values()):
            part, precise = zero.parallel_partitioned_bit16_groups[0][rank], zero.single_partition_of_fp32_groups[0]
            has_masters = self._offloads or self.cast.has_masters_of(part.dtype)
            for param, first in zip(zero.round_robin_bit16_groups[0], zero.round_robin_bit16_offsets[0], strict=True):
                shard = shards[param]
                assert shard.master is not None
                shard.layout = Flat(even_spans(first, param.numel(), part.numel(), self.ranks.size), rank)
                own = shard.spans[rank]
                start = max(first + own.start - rank * part.numel(), 0)
                where = self._slices[param] = slice(start, start + own.stop - own.start)
                # DeepSpeed made its masters from the rounded weights.
                exact = shard.master.reshape(-1)[own.start : own.stop]
                shard.weight = nn.Parameter(part.data[where])
                shard.master = nn.Parameter(precise.data[where].copy_(exact)) if has_masters else shard.weight
            if not has_masters:
                drop(precise)
        view = ShardView(shards.values(), self.ledger, self.cast, whole_gradients=False)
        self._gradients = ReducedGradients(view, reuses_buffer=self._offloads)
        self._own = OwnShards(view, self._gradients, self.mark)
        self._own.lay_out(shard for shard in view if shard.param not in self._slices)
        return view

    def take_edits(self) -> None:
        self._own.follow_moves()

    def stashing(self, params: Sequence[Tensor]) -> AbstractContextManager[set[Tensor]]:
        return self._gradients.stashing()

    def send(self, param: Tensor) -> None:
        if param in self._slices:
            zero = self.engines[param.dtype].optimizer
            zero.setup_buckets()
            zero.reduce_ready_partitions_and_remove_grads(param, 0)
        else:
            self._own.reduce(self.view[param])

    def receive(self, params: Sequence[Tensor]) -> None:
        for dtype, engine in self.engines.items():
            zero = engine.optimizer
            sent = [param for param in params if param.dtype == dtype and param in self._slices]
            if not sent:
                continue
            zero.independent_gradient_partition_epilogue()
            zero.micro_step_id = -1  # or offloading would add this result to the last
            if self._offloads:
                zero.reset_cpu_buffers()
                shards = {param: zero.single_partition_of_fp32_groups[0].grad[self._slices[param]] for param in sent}
            else:
                shards = dict(zip(zero.params_in_partition[0], zero.averaged_gradients.pop(0), strict=False))
            for param in sent:
                local = shards[param].reshape(-1) if param in shards else param.new_empty(0)
                # One that ends in another rank's part is a view of its whole gradient.
                is_own = self._offloads or local.numel() == param.numel()
                param.grad = None
                self._gradients.add(self.view[param], local if is_own else local.clone())

    def sync_weights(self, shards: Sequence[Shard]) -> None:
        super().sync_weights(shards)
        self._own.sync_weights(shards)
        for zero in (engine.optimizer for engine in self.engines.values()):
            all_gather_dp_groups(
                groups_flat=zero.bit16_groups_flat,
                partitioned_param_groups=zero.parallel_partitioned_bit16_groups,
                dp_process_group=zero.real_dp_process_group,
                start_alignment_factor=zero.nccl_start_alignment_factor,
                allgather_bucket_size=zero.allgather_bucket_size,
            )
