"""FSDP2 shards, gathers, prefetches and reduces each flat parameter. The units say when, through its private hooks."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from stoke_lightning.distributed.mesh import Mesh
from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.fsdp.on_cpu import HostMemory
from stoke_lightning.engines.units.engine import UnitEngine
from stoke_lightning.engines.units.unit import FlatParam
from stoke_lightning.engines.units.wrapping import UnitOptions
from stoke_lightning.sharding.layout import Flat, even_spans
from stoke_lightning.sharding.shards import put_grad

# On an accelerator, torch up to 2.12 fails on a call with no arguments at all.
_NO_INPUTS = (None,)


def make_mesh(ranks: Ranks, group_size: int, timeout: timedelta | None) -> DeviceMesh:
    """From groups of our own: `init_device_mesh` would choose a backend, a device and a timeout itself."""
    assert dist.group.WORLD is not None
    if group_size == ranks.size:
        return DeviceMesh.from_group(dist.group.WORLD, ranks.device.type)
    grid = torch.arange(ranks.size).view(-1, group_size)
    groups = [dist.new_subgroups_by_enumeration(rows.tolist(), timeout)[0] for rows in (grid.T, grid)]
    return DeviceMesh.from_group(groups, ranks.device.type, grid, mesh_dim_names=("replicate", "shard"))


def mesh_of_slices(ranks: Ranks, group_size: int, mesh: Mesh) -> DeviceMesh:
    """The ranks that have this rank's slices. Those within one group of `group_size` shard them."""
    grids = mesh.by_slice.reshape(mesh.tensor.size, -1, max(group_size // mesh.tensor.size, 1))
    own, shard = grids[mesh.tensor.place], mesh.make_group(grids.flatten(0, 1).tolist())
    if len(own) == 1:
        return DeviceMesh.from_group(shard, ranks.device.type)
    groups = [mesh.make_group(grids.transpose(1, 2).flatten(0, 1).tolist()), shard]
    return DeviceMesh.from_group(groups, ranks.device.type, own, mesh_dim_names=("replicate", "shard"))


class _Weights(nn.Module):
    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        for index, weight in enumerate(weights):
            self.register_parameter(f"weight{index}", nn.Parameter(weight))


class FSDPFlatParam:
    def __init__(self, weights: list[Tensor], mesh: DeviceMesh, root: bool, **arguments: Any) -> None:
        # It is not needed in backward, so it stays out of the order from which FSDP prefetches there.
        self._root = root
        size = mesh.size(mesh.ndim - 1)
        self.layouts = [Flat(even_spans(0, w.numel(), -(-w.numel() // size), size), dist.get_rank()) for w in weights]
        self.nbytes = sum(size * -(-weight.numel() // size) * weight.itemsize for weight in weights)
        self.module = cast(Any, fully_shard(_Weights(weights), mesh=mesh, **arguments))
        self._state: Any = self.module._get_fsdp_state()
        self._group: Any = self._state._fsdp_param_group
        self.params: list[Any] = self._group.fsdp_params
        # For each of FSDP's groups in the module, all those of its unit.
        self.unit_groups: dict[Any, list[Any]] = {}

    def shards(self) -> list[Tensor]:
        return [param.sharded_param._local_tensor.detach() for param in self.params]

    def before_forward(self) -> list[Tensor]:
        if self._root:
            self.module.unshard()
        else:
            self._start_gather()
            self._state._pre_forward(self.module, _NO_INPUTS, {})
        return [param.unsharded_param.data for param in self.params]

    def _start_gather(self) -> None:
        """FSDP would hold the last unit's buffer until it has copied this unit out of its own: three units in all."""
        self._group._prefetch_unshard(self._group, "forward")
        shared = self._group.comm_ctx
        if shared.all_gather_state is not None:
            for stream in (shared.all_gather_copy_in_stream, shared.all_gather_stream):
                stream.wait_event(shared.all_gather_state.event)
            shared.all_gather_state = None

    def after_forward(self) -> None:
        if self._root:
            self.module.reshard()
        else:
            self._state._post_forward(self.module, (), None)

    def before_backward(self) -> None:
        """FSDP would prefetch one flat parameter, and a unit has one for each type, and for its frozen weights."""
        group, own = self._group, self.unit_groups[self._group]
        group.pre_backward(False)
        place = group._post_forward_indices.pop() if group._post_forward_indices else 0
        if group is own[-1] and place >= len(own):
            for earlier in self.unit_groups[group.comm_ctx.post_forward_order[place - len(own)]]:
                group._prefetch_unshard(earlier, "backward")

    def after_backward(self, grads: list[Tensor | None]) -> None:
        if any(grad is not None for grad in grads) and not all("_unsharded_param" in vars(p) for p in self.params):
            self.module.unshard()  # the unit has never been called, and that is where FSDP looks for gradients
        for param in reversed(self.params):
            if (grad := grads.pop()) is not None:
                param.unsharded_param.grad_dtype = None  # it may be neither the gathered type nor the reduction's
                put_grad(param.unsharded_param, grad)
        grad = None
        self._group.post_backward()

    def collect(self) -> list[Tensor | None]:
        grads = [param.sharded_param.grad for param in self.params]
        for param in self.params:
            param.sharded_param.grad = None
        return [None if grad is None else grad._local_tensor for grad in grads]


class FSDPEngine(UnitEngine):
    def __init__(
        self,
        ranks: Ranks,
        options: UnitOptions,
        *,
        mesh: DeviceMesh,
        slices_mesh: DeviceMesh | None,
        reshard_after_forward: bool,
        cpu_offload: bool,
        reduce_dtype: torch.dtype | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(ranks, options, **kwargs)
        self._mesh, self._slices_mesh = mesh, slices_mesh
        self._arguments = {
            "reshard_after_forward": reshard_after_forward,
            "mp_policy": MixedPrecisionPolicy(reduce_dtype=reduce_dtype),
            "offload_policy": CPUOffloadPolicy(pin_memory=ranks.device.type != "cpu")
            if cpu_offload
            else OffloadPolicy(),
        }
        self._memory = HostMemory()
        self._unit_groups: dict[Any, list[Any]] = {}
        # FSDP shares its streams and its order of prefetching within one tree of modules.
        self.top: Any = _Weights([])

    def shard_flat(self, weights: list[Tensor], *, trains: bool, root: bool) -> FlatParam:
        return self._shard_over(self._mesh, weights, root)

    def shard_slices(self, weights: list[Tensor]) -> FlatParam:
        assert self._slices_mesh is not None
        return self._shard_over(self._slices_mesh, weights, root=False)

    def _shard_over(self, mesh: DeviceMesh, weights: list[Tensor], root: bool) -> FlatParam:
        flat_param = FSDPFlatParam(weights, mesh, root, **self._arguments)
        flat_param.unit_groups = self._unit_groups
        if self.ranks.device.type == "cpu" and dist.get_backend() == "gloo":
            self._memory.serve(flat_param.module, flat_param.params, flat_param.nbytes)
        self.top.add_module(f"flat_param{len(self.top._modules)}", flat_param.module)
        return flat_param

    def gather_as(self, flat_param: Any, dtypes: Mapping[int, torch.dtype]) -> None:
        """FSDP's own policy has one type for a whole module, for good."""
        for index, dtype in dtypes.items():
            param = flat_param.params[index]
            if dtype != (param.param_dtype or param.orig_dtype):
                param.param_dtype, param.all_gather_outputs = None if dtype == param.orig_dtype else dtype, []
                vars(param).pop("_unsharded_param", None)

    def start(self) -> None:
        self._state: Any = fully_shard(self.top, mesh=self._mesh)._get_fsdp_state()
        self._state._lazy_init()
        for unit in self.units:
            groups = [cast(FSDPFlatParam, flat_param)._group for flat_param, _ in unit.flat_params]
            self._unit_groups.update(dict.fromkeys(groups, groups))
        self.until_release.callback(self._forget)

    def _forget(self) -> None:
        """FSDP's objects refer to each other, and would keep the shards until the garbage collector runs."""
        for module in self.top.children():
            module._parameters.clear()
            for param in module._get_fsdp_state()._fsdp_param_group.fsdp_params:
                vars(param).clear()
        self.top = self._state = None
        self._unit_groups.clear()
        self._memory.release()

    def after_writes(self, changed: list[Any]) -> None:
        for flat_param in changed:
            flat_param.module.reshard()
        if self.ranks.device.type != "cpu":
            for stream in (self._state._comm_ctx.all_gather_copy_in_stream, self._state._comm_ctx.all_gather_stream):
                stream.wait_stream(torch.accelerator.current_stream())

    def begin_forward(self) -> None:
        self._state._pre_forward(self.top, _NO_INPUTS, {})

    def end_forward(self) -> None:
        self._state._post_forward(self.top, (), None)

    def settle(self) -> None:
        self._state._state_ctx.manual_backward_finalization_active = False  # newer torch sets it in a hook that we skip
        self._state._root_post_backward_final_callback()
