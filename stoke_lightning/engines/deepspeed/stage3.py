"""ZeRO stage 3 partitions, gathers, prefetches and reduces each flat parameter. The units say when."""

from contextlib import AbstractContextManager
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK
from torch import Tensor, nn

from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.deepspeed.library import drop, engine_config, start_engine, starting
from stoke_lightning.engines.deepspeed.own_shards import averaged_shard
from stoke_lightning.engines.deepspeed.reports import Configured
from stoke_lightning.engines.units.engine import UnitEngine
from stoke_lightning.engines.units.unit import FlatParam
from stoke_lightning.sharding.layout import Flat, even_spans
from stoke_lightning.sharding.shards import put_grad
from stoke_lightning.utils.overrides import overriding


def _offload_of(engine: Any) -> Any:
    """With nothing to train, that part is all the optimizer that an engine has."""
    return getattr(engine.optimizer, "parameter_offload", engine.optimizer)


def _without_waits() -> AbstractContextManager[None]:
    """DeepSpeed has the host wait, to order its side streams and to bound the memory that they hold."""
    return overriding(
        get_accelerator(), resolves_data_dependency=lambda: True, handles_memory_backpressure=lambda: True
    )


def _gather_on_the_compute_stream(engine: Any) -> None:
    """Its side stream would not wait for the optimizer step. Prefetching still overlaps, on the collective's stream."""
    _offload_of(engine).get_param_coordinator()._PartitionedParameterCoordinator__allgather_stream = None


def _finish_reduction(zero: Any) -> None:
    with _without_waits():
        zero.independent_gradient_partition_epilogue()
    if zero.reduce_and_partition_stream is not None:
        get_accelerator().current_stream().wait_stream(zero.reduce_and_partition_stream)
        zero.param_reduce_events.clear()


class Stage3FlatParam:
    engine: Any

    def __init__(self, weights: list[Tensor], trains: bool, ranks: Ranks) -> None:
        self._trains, self._ranks, size = trains, ranks, ranks.size
        self.module = nn.ParameterList(nn.Parameter(weight, trains) for weight in weights)
        self.params: list[Any] = list(self.module)
        self.layouts = [Flat(even_spans(0, w.numel(), -(-w.numel() // size), size), ranks.rank) for w in weights]
        # DeepSpeed gathers into new memory each time, so what autograd saved of a weight would never be freed.
        self._whole = [torch.empty_like(weight) for weight in weights]
        self._gathered = True
        self.free()
        self._sent: list[bool] = []
        self._earlier: list[Tensor | None] = []

    def shards(self) -> list[Tensor]:
        return [p.ds_tensor.data[: own.stop - own.start] for p, own in zip(self.params, self.layouts, strict=True)]

    def _gather(self, fetch: Any, release: Any) -> None:
        if not self._gathered:
            with _without_waits():
                fetch(self.module)
            for whole, param in zip(self._whole, self.params, strict=True):
                whole.untyped_storage().resize_(whole.nbytes)
                whole.copy_(param.data)
            release(self.module)
        self._gathered = True

    def free(self) -> None:
        for whole in self._whole if self._gathered else ():
            whole.untyped_storage().resize_(0)
        self._gathered = False

    def before_forward(self) -> list[Tensor]:
        offload, depth = _offload_of(self.engine), len(FWD_MODULE_STACK)
        self._gather(offload.pre_sub_module_forward_function, offload.post_sub_module_forward_function)
        del FWD_MODULE_STACK[depth:]
        return self._whole

    def after_forward(self) -> None:
        self.free()

    def before_backward(self) -> None:
        offload = _offload_of(self.engine)
        self._gather(offload.pre_sub_module_backward_function, offload.post_sub_module_backward_function)

    @torch.no_grad()
    def after_backward(self, grads: list[Tensor | None]) -> None:
        self.free()
        if all(grad is None for grad in grads):
            return
        if not self._trains:  # DeepSpeed has no room for the gradients of what was frozen at the start
            self._reduce_unfrozen(grads)
            return
        zero = self.engine.optimizer
        if self._sent:  # a second time in one pass, and DeepSpeed has room for one result
            _finish_reduction(zero)
            self._earlier = [None if local is None else local.clone() for local in self.collect()]
        self._sent = [grad is not None for grad in grads]
        for param in self.params:
            if (grad := grads.pop(0)) is not None:
                put_grad(param, grad.contiguous())
                zero.reduce_ready_partitions_and_remove_grads(param)

    def _reduce_unfrozen(self, grads: list[Tensor | None]) -> None:
        self._earlier = self._earlier or [None] * len(grads)
        for index, (layout, earlier) in enumerate(zip(self.layouts, self._earlier, strict=True)):
            if (grad := grads.pop(0)) is not None:
                own = averaged_shard(grad, layout, self._ranks)
                self._earlier[index] = own if earlier is None else earlier + own

    def collect(self) -> list[Tensor | None]:
        shards: list[Tensor | None] = [None] * len(self.params)
        for index, is_sent in enumerate(self._sent):
            if is_sent:
                buffer = self.engine.optimizer._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
                shards[index] = buffer[self.params[index].ds_id][: self.layouts[index].stop - self.layouts[index].start]
        for index, earlier in enumerate(self._earlier):
            if earlier is not None:
                shards[index] = earlier if (later := shards[index]) is None else earlier + later
        self._sent, self._earlier = [], []
        return shards


class Stage3Engine(Configured, UnitEngine):
    reuses_gradient_buffer = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._held: dict[torch.dtype, list[Stage3FlatParam]] = {}
        self._offloads = "offload_optimizer" in self.config["zero_optimization"]
        self.until_release.callback(self._forget)

    def _forget(self) -> None:
        """Caches on DeepSpeed's classes hold its engine and parameters for good, and so every run's buffers."""
        for engine in self.engines.values():
            vars(engine.optimizer).clear()
            engine.optimizer = None
        for flat_params in self._held.values():
            for param in (param for flat_param in flat_params for param in flat_param.params):
                vars(param).clear()
        self._held = {}

    def wrap_engine(self) -> None:
        self.wrap_model()

    def shard_flat(self, weights: list[Tensor], *, trains: bool, root: bool) -> FlatParam:
        dtype = weights[0].dtype
        flat_param = Stage3FlatParam(weights, trains, self.ranks)
        with starting(self.ranks.device):  # now, so that only one unit is whole at a time
            config = engine_config(self.config, dtype, 1)
            deepspeed.zero.Init(module=flat_param.module, config_dict_or_path=config, dtype=dtype)
        self._held.setdefault(dtype, []).append(flat_param)
        return flat_param

    def start(self) -> None:
        depth = len(FWD_MODULE_STACK)
        for dtype, flat_params in self._held.items():
            numel = sum(
                param.ds_numel for flat_param in flat_params for param in flat_param.params if param.requires_grad
            )
            top, config = (
                nn.ModuleList(flat_param.module for flat_param in flat_params),
                engine_config(self.config, dtype, numel),
            )
            self.engines[dtype] = engine = start_engine(top, config, self.ranks.device, self.until_release)
            _gather_on_the_compute_stream(engine)
            for flat_param in flat_params:
                flat_param.engine = engine
            if numel and self._offloads:  # it would copy each result once more, for DeepSpeed's own step
                engine.set_gradient_accumulation_boundary(False)
                for flat in engine.optimizer.fp32_partitioned_groups_flat:
                    flat.grad = None
            if numel and not self._has_masters(dtype):
                for flat, weights in zip(
                    engine.optimizer.fp32_partitioned_groups_flat,
                    engine.optimizer.fp16_partitioned_groups_flat,
                    strict=True,
                ):
                    if flat is not weights:
                        drop(flat)
        del FWD_MODULE_STACK[depth:]  # it would keep every run's shards alive

    def _has_masters(self, dtype: torch.dtype) -> bool:
        return self._offloads or self.cast.has_masters_of(dtype)

    def master_for(self, flat_param: Any, index: int, exact: Tensor) -> Tensor | None:
        param = flat_param.params[index]
        if not (param.requires_grad and self._has_masters(param.dtype)):
            return super().master_for(flat_param, index, exact)
        zero = flat_param.engine.optimizer
        group, start, _ = zero.grad_position[zero.get_param_id(param)]
        # DeepSpeed made its masters from the rounded weights.
        return zero.fp32_partitioned_groups_flat[group].data[start : start + exact.numel()].copy_(exact)

    def after_writes(self, changed: list[Any]) -> None:
        for flat_param in changed:
            with _without_waits():
                _offload_of(flat_param.engine).partition_all_parameters()
            flat_param.free()

    def begin_forward(self) -> None:
        for engine in self.engines.values():
            _offload_of(engine).get_param_coordinator().reset_step()

    def settle(self) -> None:
        for dtype, engine in self.engines.items():
            if hasattr(engine.optimizer, "parameter_offload"):
                _finish_reduction(engine.optimizer)
                if self._offloads and self.ranks.device.type != "cpu":
                    torch.accelerator.current_stream().synchronize()  # the copies to the host
            with _without_waits():
                _offload_of(engine).partition_all_parameters()  # small ones too, which the step is about to change
            for flat_param in self._held[dtype]:
                flat_param.free()
