"""FairScale's FSDP flattens, shards, gathers and reduces each flat parameter. The units say when.

Its own scheduling is not used: it asserts when a unit is skipped, adds a gradient hook in every forward, and keeps
frozen weights gathered until the end of backward.
"""

import warnings
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from fairscale.internal.parallel import ProcessGroupName
from fairscale.nn.data_parallel import FullyShardedDataParallel, TrainingState
from fairscale.nn.data_parallel import fully_sharded_data_parallel as upstream
from torch import Tensor, nn

from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.fairscale_fsdp.devices import library_on
from stoke_lightning.engines.units.engine import UnitEngine
from stoke_lightning.engines.units.unit import FlatParam
from stoke_lightning.engines.units.wrapping import UnitOptions
from stoke_lightning.sharding.layout import Flat, even_spans
from stoke_lightning.sharding.shards import put_grad


class FairScaleFlatParam:
    def __init__(
        self, weights: list[Tensor], reshard: bool, reduce_dtype: torch.dtype | None, arguments: dict[str, Any]
    ) -> None:
        self._reshard, self._reduce_dtype = reshard, reduce_dtype
        sizes = [weight.numel() for weight in weights]
        flatten = arguments["flatten_parameters"]
        # For each of FairScale's parameters, the sizes of the weights in it.
        self._sizes = [sizes] if flatten else [[size] for size in sizes]

        # Its constructor takes fp32 and fp16 only, and the rest of it any type.
        self.module = fsdp = FullyShardedDataParallel(nn.ParameterList(w.float().clone() for w in weights), **arguments)
        fsdp.compute_dtype = weights[0].dtype
        fsdp.training_state = TrainingState.BACKWARD_POST  # what its reduction asserts
        self.layouts, self._slices = [], []
        wholes = [torch.cat(weights)] if flatten else weights
        for param, whole, its_sizes in zip(fsdp.params, wholes, self._sizes, strict=True):
            param.data = fsdp._get_shard(whole)[0].to("cpu" if fsdp.move_params_to_cpu else whole.device)
            fsdp._init_param_attributes(param)
            for first, size in zip(accumulate(its_sizes, initial=0), its_sizes, strict=False):
                self.layouts.append(own := Flat(even_spans(first, size, param.numel(), fsdp.world_size), fsdp.rank))
                start = max(first + own.start - fsdp.rank * param.numel(), 0)
                self._slices.append((param, slice(start, start + own.stop - own.start)))

    def shards(self) -> list[Tensor]:
        return [param._fp32_shard[where] for param, where in self._slices]

    def before_forward(self) -> list[Tensor]:
        self.module._rebuild_full_params()
        pairs = zip(self.module.params, self._sizes, strict=True)
        return [weight for param, sizes in pairs for weight in param.data.split(sizes)]

    def after_forward(self) -> None:
        if self._reshard:
            self.free()

    def before_backward(self) -> None:
        self.module._rebuild_full_params()

    def free(self) -> None:
        if self.module.has_full_params:
            self.module._free_full_params()
            self.module._use_fp32_param_shard()

    def after_backward(self, grads: list[Tensor | None]) -> None:
        self.free()
        for param, sizes in zip(self.module.params, self._sizes, strict=True):
            parts, grads[: len(sizes)] = grads[: len(sizes)], []
            some = next((part for part in parts if part is not None), None)
            if some is None:
                continue
            # Always a copy, as FairScale divides it in place.
            grad = torch.cat(
                [some.new_zeros(n) if part is None else part for part, n in zip(parts, sizes, strict=True)]
            )
            del parts, some
            put_grad(param, grad.to(self._reduce_dtype or grad.dtype))
            self.module._post_backward_hook(param)
            if not param._is_sharded:  # on one rank it leaves the result in place, for autograd to add to
                grad, param.grad = param.grad, None
                self._wait_for_reduction()
                param._saved_grad_shard = grad + param._saved_grad_shard if "_saved_grad_shard" in vars(param) else grad

    def _wait_for_reduction(self) -> None:
        upstream.torch.cuda.current_stream().wait_stream(self.module._streams["post_backward"])

    def collect(self) -> list[Tensor | None]:
        shards = {param: vars(param).pop("_saved_grad_shard", None) for param in self.module.params}
        # A view would keep its whole bucket alive.
        shards = {
            p: g if g is None or g.untyped_storage().nbytes() == g.nbytes else g.clone() for p, g in shards.items()
        }
        return [None if shards[param] is None else shards[param][where] for param, where in self._slices]


class FairScaleFSDPEngine(UnitEngine):
    def __init__(
        self,
        ranks: Ranks,
        options: UnitOptions,
        *,
        reshard_after_forward: bool,
        reduce_dtype: torch.dtype | None,
        arguments: dict[str, Any],
        **kwargs: Any,
    ) -> None:
        super().__init__(ranks, options, **kwargs)
        self._reshard_after_forward, self._reduce_dtype = reshard_after_forward, reduce_dtype
        self._arguments = {
            **arguments,
            # Groups of its own would have neither our timeout nor our network interface.
            "process_group": dist.group.WORLD,
            "process_group_reduce_scatter": ProcessGroupName.default,
            "compute_device": ranks.device,
            # Its own copy to the host loses what earlier batches of the window left there.
            "move_grads_to_cpu": False,
        }
        self._held: list[FairScaleFlatParam] = []
        self.top: Any = None

    def wrap_model(self) -> None:
        self.until_release.enter_context(library_on(self.ranks.device))
        warnings.filterwarnings("ignore", "TypedStorage is deprecated|.*is a private function", module="fairscale")
        self.until_release.callback(self._forget)
        # It allocates and zeroes a whole bucket in every backward, however small the model.
        needed = 4 * sum(param.numel() + self.ranks.size for param in self.module.parameters()) / 2**20
        self._arguments["bucket_cap_mb"] = min(self._arguments["bucket_cap_mb"], 2 * needed)
        super().wrap_model()

    def _forget(self) -> None:
        self.top, self._held = None, []

    def shard_flat(self, weights: list[Tensor], *, trains: bool, root: bool) -> FlatParam:
        reshard = self._reshard_after_forward or root
        self._held.append(FairScaleFlatParam(weights, reshard, self._reduce_dtype, self._arguments))
        return self._held[-1]

    def start(self) -> None:
        # The outermost instance shares its streams and its buckets with those inside it.
        modules = nn.ModuleList(flat_param.module for flat_param in self._held)
        self.top = FullyShardedDataParallel(modules, **{**self._arguments, "flatten_parameters": False})
        self.top._lazy_init()

    def after_writes(self, changed: list[Any]) -> None:
        for flat_param in changed:
            flat_param.free()
        self.top._wait_for_previous_optim_step()

    def begin_forward(self) -> None:
        self.top._wait_for_previous_optim_step()

    def settle(self) -> None:
        cuda, stream = upstream.torch.cuda, self.top._streams["post_backward"]
        with cuda.stream(stream):
            self.top._reducer.flush()
        cuda.current_stream().wait_stream(stream)
        self.top._reducer.teardown()
        for flat_param in self._held:
            flat_param.free()
