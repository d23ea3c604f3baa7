"""Sharding a module's weights at the start of a run, and making them whole at its end."""

import uuid
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.mesh.splitting import SplitCalls, Splitting
from stoke_lightning.engines.reduction import WindowEngine
from stoke_lightning.engines.units.autocast import Autocast
from stoke_lightning.engines.units.calls import Calls
from stoke_lightning.engines.units.choice import assign_parameters
from stoke_lightning.engines.units.on_demand import OnDemandGather
from stoke_lightning.engines.units.packed import PackedFlatParam
from stoke_lightning.engines.units.placement import PlacedCopy
from stoke_lightning.engines.units.schedule import Schedule
from stoke_lightning.engines.units.slices import SplitGradients
from stoke_lightning.engines.units.unit import FlatParam, Pass, Unit
from stoke_lightning.modules.casting import CastModule, refuse_overlapping_parameters
from stoke_lightning.modules.meta import replace_tensors
from stoke_lightning.modules.quantized import is_packed
from stoke_lightning.modules.staging import Staging, page_out, return_freed_memory
from stoke_lightning.modules.unread import Stored, unread_among
from stoke_lightning.sharding.shards import Shard, ShardView
from stoke_lightning.sharding.tensor import shard_parameter


@dataclass(frozen=True)
class UnitOptions:
    blocks: Sequence[nn.Module]
    # Whether a rank may hold all weights there. What it may not hold in host memory lies in `staging`.
    fits_on_device: bool
    fits_on_host: bool
    staging: Staging
    compute_dtype: torch.dtype | None = None
    buffer_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    splitting: Splitting | None = None


class WrappingEngine(WindowEngine):
    wrap_order: ClassVar[tuple[str, ...]] = ("model", "optimizer")
    # Unit by unit, in `wrap_model`, since the device may have no room for the whole.
    broadcast_at_start = False

    def __init__(self, ranks: Ranks, options: UnitOptions, **kwargs: Any) -> None:
        super().__init__(ranks, **kwargs)
        self.options = options
        # The root comes first.
        self.units: list[Unit] = []
        self._split_calls: list[SplitCalls] = []

    def shard_flat(self, weights: list[Tensor], *, trains: bool, root: bool) -> FlatParam:
        """Shard flat, whole weights of one type, which are on the device and the same on all ranks."""
        raise NotImplementedError

    def shard_slices(self, weights: list[Tensor]) -> FlatParam:
        """As `shard_flat`, among the ranks that have these slices. Its layouts number only those ranks."""
        raise NotImplementedError

    def start(self) -> None:
        """Called once all flat parameters are made."""

    def after_writes(self, changed: list[Any]) -> None:
        """Within a step, the user has written to shards, on the compute stream. These must be gathered anew."""

    def _join_call(self, name: str) -> None:
        """Take part in the gather of a unit that only other ranks call."""
        raise NotImplementedError

    def master_for(self, flat_param: FlatParam, index: int, exact: Tensor) -> Tensor | None:
        """The master of a shard, if it is not the shard itself. `exact` is the shard before the cast."""
        local = flat_param.shards()[index]
        return exact.to(local.device) if self.casting.masters and exact.dtype != local.dtype else None

    @torch.no_grad()
    def wrap_model(self) -> None:
        module, options = self.module, self.options
        unread = self._agree_on_files()
        refuse_overlapping_parameters(module, "sharding")
        if names := [name for name, param in module.named_parameters() if param.is_complex() and param.requires_grad]:
            raise ValueError(f"The complex parameters {names} cannot be sharded. Use strategy='stoke_oss_sddp'.")
        if options.compute_dtype is not None:
            self.casting = replace(
                self.casting, weights=options.compute_dtype, keep_batchnorm=True, outputs=torch.float32
            )
        self.casting = replace(self.casting, buffers=options.buffer_dtype)

        assigned = assign_parameters(module, options.blocks)
        sharded = {param for slots in assigned.values() for param in slots}
        module._apply(lambda tensor: tensor if tensor in sharded else tensor.to(self.ranks.device))
        whole = [(name, param) for name, param in module.named_parameters() if param not in sharded]
        self.ranks.broadcast(self.starting_state(whole))
        self.cast = CastModule(module, self.casting, leave_parameters=True)

        self._shards: dict[Tensor, Shard] = {shard.param: shard for shard in self.whole_shards()}
        self._schedule = Schedule(self.turns, self._join_call)
        self._pass = Pass(self._schedule, self.after_writes, options.reduce_dtype)
        self._autocast = Autocast()
        block_names = {block: name for name, block in module.named_modules()}
        exact: dict[Tensor, Tensor] = {}
        for block, slots in assigned.items():
            unit = Unit(block_names[block], slots, self._pass, self._autocast, root=block is module)
            unit.names = {param: self._shards[param].name for param in slots}
            unit.unrounded = self.cast.gathered_unrounded
            self.units.append(unit)
            if options.splitting is not None and not unit.root:
                self._split(block, unit, options.splitting)
            self._shard(unit, exact, unread)
            return_freed_memory()
        self.start()
        for unit in self.units:
            for flat_param, params in unit.flat_params:
                for index, (param, local) in enumerate(zip(params, flat_param.shards(), strict=True)):
                    shard = self._shards[param]
                    held = local if local.numel() else local.new_empty(0)
                    shard.master = shard.weight = nn.Parameter(held, held.is_floating_point())
                    if (master := self.master_for(flat_param, index, exact.pop(param, local))) is not None:
                        shard.master = nn.Parameter(master)
                    if param in self.cast.types_in_use:  # the parameter is the exact shard, and forward gathers a copy
                        unit.rounded[param] = shard.weight.data
                        shard.weight = shard.master
        for unit in self.units:  # last, since a failure before leaves the module as it was
            for param in unit.slots:
                shard = self._shards[param]
                value = self.ledger.hold(shard.layout, shard.weight.data)
                value.is_weight, value.copy = True, PlacedCopy(unit, param)
                if param in unread:  # it becomes a plain parameter without being read
                    param.data = torch.empty((), dtype=param.dtype).expand(param.shape)
                shard_parameter(shard.param, value)
        # Not the root's weights, which any code in a step may read and keep.
        unwatched = {*self.cast.types_in_use, *(param for unit in self.units for param in unit.slicings)}
        for block in (block for block in assigned if block is not module):
            for name, param in block.named_parameters():
                if (slots_of_param := assigned[block].get(param)) and param not in unwatched:
                    owners = (owner for owner, _ in slots_of_param)
                    self._autocast.watch(self._shards[param], owners, role=(type(block), name))
        self._on_demand = OnDemandGather(self.units, self.ledger, keeps_fetched=options.fits_on_host)
        self._calls = Calls(dict(zip(assigned, self.units, strict=True)), self._schedule, self._on_demand)
        self.until_release.callback(self._calls.remove)
        self._calls.install()

    def _split(self, block: nn.Module, unit: Unit, splitting: Splitting) -> None:
        axis, shared = splitting.mesh.tensor, self._pass
        unit.slicings = {param: its for param in unit.slots if (its := splitting.plan.slicings.get(param))}
        unit.slice_number = axis.place
        unit.split = SplitGradients(axis, unit.slicings, lambda: shared.running and shared.reduces)
        self._split_calls.append(SplitCalls(block, unit, splitting, self.ranks.device))
        self._split_calls[-1].install(self.until_release)

    def _agree_on_files(self) -> dict[Tensor, Stored]:
        """The weights that all ranks have unread, from the same file. They take the others from rank 0."""
        unread = unread_among(self.module.parameters())
        digests = [unread[param].digest() if param in unread else None for param in self.module.parameters()]
        keys, everyone = zip(*self.ranks.all_gather_object((uuid.uuid4().hex, digests)), strict=True)
        self._file_keys = (f"{keys[0]}-{number}" for number in count())
        pairs = zip(self.module.parameters(), zip(*everyone, strict=False), strict=False)
        return {param: unread[param] for param, its in pairs if param in unread and len(set(its)) == 1}

    def _shard(self, unit: Unit, exact: dict[Tensor, Tensor], unread: dict[Tensor, Stored]) -> None:
        kinds: dict[tuple[torch.dtype, bool, bool, bool], list[Tensor]] = {}
        for param in unit.slots:
            kind = self.cast.type_in_forward(param), param.requires_grad, is_packed(param), param in unit.slicings
            kinds.setdefault(kind, []).append(param)
        for (dtype, trains, packed, sliced), params in kinds.items():
            weights = self._whole_weights(params, dtype, unread)
            shard_flat = partial(self.shard_flat, trains=trains, root=unit.root)
            if packed:
                flat_param: FlatParam = PackedFlatParam(weights, shard_flat, self.ranks.rank)
            elif sliced:
                slices = (unit.slicings[p].take(its, unit.slice_number) for p, its in zip(params, weights, strict=True))
                flat_param = self.shard_slices([its.reshape(-1).to(dtype, copy=True) for its in slices])
            else:
                flat_param = shard_flat([weight.to(dtype) for weight in weights])
            unit.flat_params.append((flat_param, params))
            for index, (param, weight, flat) in enumerate(zip(params, weights, flat_param.layouts, strict=True)):
                layout = unit.slicings[param].layout(flat.spans, self.ranks.rank) if sliced else flat
                self._shards[param].layout = layout
                own = layout.read_own(unread[param].read) if param in unread else layout.take(weight)
                if param in unread:
                    flat_param.shards()[index].copy_(own)
                if own.dtype != dtype and self.casting.masters:
                    exact[param] = own.to("cpu", copy=True)

    def _whole_weights(self, params: list[Tensor], dtype: torch.dtype, unread: dict[Tensor, Stored]) -> list[Tensor]:
        """Flat and on the device: rank 0's values, or zeros where each rank reads its own shard afterwards."""
        device = self.ranks.device
        sent = {param: param.data.to(device, copy=True).reshape(-1) for param in params if param not in unread}
        for param in sent:
            page_out(param)
        self.ranks.broadcast([*sent.values()])
        return [sent[p] if p in sent else torch.zeros(p.numel(), dtype=dtype, device=device) for p in params]

    def _flat_params(self) -> Iterator[tuple[FlatParam, list[Tensor]]]:
        return (pair for unit in self.units for pair in unit.flat_params)

    def build_view(self) -> ShardView:
        view = ShardView(self._shards.values(), self.ledger, self.cast, whole_gradients=False)
        view.sums_in_fp32 |= self.options.reduce_dtype == torch.float32
        return view

    def release(self) -> None:
        for unit in self.units:
            unit.unplace()
            unit.flat_params, unit.rounded = [], {}
            for param in unit.slots:
                param.value.copy = None  # type: ignore[attr-defined]
        self._autocast.forget()
        self._pass.calls = []
        self._on_demand.forget()
        super().release()

    def after_lone_unwrap(self) -> None:
        warnings.warn(
            "Other ranks did not stop with this one, so its module could not be made whole, and is left on the "
            "meta device. Resume from a checkpoint.",
            stacklevel=2,
        )
        hollow: dict[Tensor, Tensor] = {
            s.param: torch.empty(s.shape, dtype=s.dtype, device="meta") for s in self.view if s.spans
        }
        replace_tensors(self.module, hollow.get)

    def restore(self, shard: Shard, together: bool) -> None:
        if together:
            super().restore(shard, together)
            page_out(shard.param)

    def lasting_weight(self, shard: Shard, like: Tensor, value: Tensor) -> Tensor:
        if self.options.fits_on_host:
            return super().lasting_weight(shard, like, value)
        key = next(self._file_keys)
        return self.options.staging.machines_copy(like, value, key, lambda flag: self.ranks.any([flag])[0])

    def lasting_tensor(self, like: Tensor, device: torch.device | None = None) -> Tensor:
        return self.host_tensor(like)

    def host_tensor(self, like: Tensor) -> Tensor:
        return super().host_tensor(like) if self.options.fits_on_host else self.options.staging.empty(like)
