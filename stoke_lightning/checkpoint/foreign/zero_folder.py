"""The folder of Lightning's `deepspeed`: the module with the Trainer's state, and each rank's flat partitions."""

import re
import warnings
from collections.abc import Hashable, Mapping, Sequence
from copy import copy
from typing import Any

import torch
from fsspec import AbstractFileSystem
from torch import Tensor
from zlib_ng.zlib_ng import crc32

from stoke_lightning.checkpoint.foreign import zero_optimizer
from stoke_lightning.checkpoint.foreign.files import Member
from stoke_lightning.checkpoint.foreign.neutral import as_neutral, unmapped
from stoke_lightning.checkpoint.foreign.zero_partitions import (
    before_round_robin,
    joined,
    slots_of_group,
    slots_of_subgroup,
)
from stoke_lightning.checkpoint.section import STOCK_SCALER, NotACheckpoint, section_to_write
from stoke_lightning.checkpoint.storage.folder_index import entries
from stoke_lightning.utils.patterns import listing

# Stage 3 has a model file for each rank.
_MODEL, _MODEL_OF_RANK = "mp_rank_00_model_states.pt", "zero_pp_rank_{}_mp_rank_00_model_states.pt"
_PARTITIONS = re.compile(r"(bf16_|)zero_pp_rank_\d+_mp_rank_00_optim_states\.pt")
_UNREADABLE = {
    r"(layer_\d+_)?expert_.*|expp_rank_.*": "it has DeepSpeed's mixture-of-experts layers",
    r"layer_\d+-.*": "it is split into pipeline stages",
    r".*mp_rank_(?!00_).*": "it is split by tensor parallelism",
    r"offloaded_tensors": "its master weights were offloaded to NVMe",
}
# Of a rank's masters and of its optimizer's state dict. Stage 1 has those of stage 2.
_STAGE_2_KEYS = ("single_partition_of_fp32_groups", "base_optimizer_state")
_STAGE_3_KEYS = ("fp32_flat_groups", "optimizer_state_dict")
# What DeepSpeed has put beside the Trainer's state.
_ENGINE_KEYS = {
    *("module", "buffer_names", "param_shapes", "shared_params", "frozen_param_shapes", "frozen_param_fragments"),
    *("optimizer", "lr_scheduler", "data_sampler", "random_ltd", "skipped_steps", "global_steps", "global_samples"),
    *("dp_world_size", "mp_world_size", "checkpoint_parallel_dimensions", "ds_config", "ds_version"),
    *("sparse_tensor_module_names", "csr_tensor_module_names", "universal_checkpoint_info"),
}
# Lightning wrapped the module before 2.1.
_WRAPPER = "_forward_module."


class ZeroFolder:
    def __init__(self, filesystem: AbstractFileSystem, path: str, shown_as: str) -> None:
        self._shown_as, names = shown_as, entries(filesystem, path)
        for pattern, reason in _UNREADABLE.items():
            if any(re.fullmatch(pattern, name) for name in names):
                raise self._unreadable(reason)
        prefixes = {match[1] for match in map(_PARTITIONS.fullmatch, names) if match}
        self._shards_weights = any(name.startswith("zero_pp_") and "model_states" in name for name in names)
        if len(prefixes) > 1 or (self._shards_weights and _MODEL in names):
            raise NotACheckpoint("it has files of saves in different precisions or ZeRO stages")

        def member(name: str) -> Member:
            return Member(filesystem, path, name, shown_as)

        self._models = [member(_MODEL_OF_RANK.format(0) if self._shards_weights else _MODEL)]
        self._partitions: list[Member] = []
        outline = self._models[0].outline()
        if outline.get("mp_world_size", 1) != 1:
            raise self._unreadable("it is split by tensor or pipeline parallelism")
        if prefixes or outline.get("param_shapes") is not None:
            name = "".join(prefixes) + "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
            ranks = self._count_ranks(first := member(name.format(0)))
            self._partitions = [first, *(member(name.format(rank)) for rank in range(1, ranks))]
            self._models += [member(_MODEL_OF_RANK.format(rank)) for rank in range(1, ranks) if self._shards_weights]
        elif self._shards_weights:
            raise self._unreadable("stage 3 saved it outside `fit`, and so without its weights")
        if len({its.outline().get("global_steps") for its in self._models}) > 1:
            raise NotACheckpoint("its ranks differ in their step count, so their files are from different saves")
        self.fingerprint = crc32(repr([its.fingerprint for its in (*self._models, *self._partitions)]).encode())

    def _unreadable(self, reason: str) -> ValueError:
        """Not a `NotACheckpoint`, for which auto-resume would go back to an earlier one."""
        return ValueError(f"{self._shown_as} is a checkpoint of DeepSpeed that cannot be read: {reason}.")

    def _count_ranks(self, first: Member) -> int:
        saved = first.outline().get("optimizer_state_dict", {})
        counts = saved.get("partition_count")
        counts = set(counts) if isinstance(counts, list) else {counts}
        if len(counts) != 1 or "ds_zero_partition_groups" in saved:
            raise self._unreadable("its parameters are split among different groups of ranks, as experts are")
        if not isinstance(count := counts.pop(), int):
            raise NotACheckpoint(f"its file {first.name} does not say how many ranks there were")
        return count

    def check(self, rank: int = 0, ranks: int = 1) -> None:
        """This rank's share of the files."""
        for member in (*self._partitions, *self._models)[rank::ranks]:
            member.check()

    def load(self, weights_only: bool) -> tuple[Any, bool]:
        """The content, whose weights and moments are deferred."""
        models = [member.load(weights_only) for member in self._models]
        partitions = [member.load(weights_only)["optimizer_state_dict"] for member in self._partitions]
        model = models[0]
        masters, optimizer = self._from_partitions(model, partitions) if partitions else ({}, _of_stage_0(model))
        weights = self._sharded_weights(models, masters) if self._shards_weights else _whole_weights(model, masters)
        if all(key.startswith(_WRAPPER) for key in weights):
            weights = {key.removeprefix(_WRAPPER): value for key, value in weights.items()}
        trainer_state = {key: value for key, value in model.items() if key not in _ENGINE_KEYS}
        origin = f"a ZeRO folder of {len(partitions)} ranks" if partitions else "a folder of DeepSpeed without ZeRO"
        checkpoint = as_neutral(trainer_state, weights, [optimizer] if optimizer else [], origin)
        section = section_to_write(checkpoint)
        for names in section.get("optimizer_parameters", ()):
            names[:] = [name.removeprefix(_WRAPPER) for name in names]
        if partitions and (scale := zero_optimizer.loss_scale(partitions[0])):
            own = {"scale": scale["scale"], "clean_steps": scale["_growth_tracker"], "forgiven": scale.pop("forgiven")}
            checkpoint[STOCK_SCALER], section["loss_scales"] = scale, [own]
        return checkpoint, True

    def _from_partitions(
        self, model: Mapping[str, Any], partitions: Sequence[Mapping[str, Any]]
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The masters, and the optimizer's state dict, both by name."""
        keys = _STAGE_3_KEYS if self._shards_weights else _STAGE_2_KEYS
        shapes, settings = model.get("param_shapes"), _zero_settings(model)
        if not (isinstance(shapes, list) and all(key in its for its in partitions for key in keys)):
            raise self._unreadable("it does not say where each parameter lies, or its version's layout is not known")
        if any(len(its[keys[0]]) != len(shapes) for its in partitions):
            raise NotACheckpoint("its ranks differ in their parameter groups, so their files are from different saves")
        buffers = [*zip(*(its[keys[0]] for its in partitions), strict=True)]
        lengths = [[len(partition) for partition in buffer] for buffer in buffers]
        if self._shards_weights:
            slots = [*map(slots_of_subgroup, shapes, lengths)]
        else:
            gaps = partitions[0].get("param_alignment_paddings") or [None] * len(shapes)
            slots = [*map(slots_of_group, shapes, gaps, lengths)]
            if settings.get("round_robin_gradients") and "zero_stage" in partitions[0]:
                slots = [before_round_robin(its, len(partitions)) for its in slots]
        masters: dict[str, Tensor] = {
            slot.name: slot.within(buffer) for its, buffer in zip(slots, buffers, strict=True) for slot in its
        }
        if (settings.get("offload_optimizer") or {}).get("ratio", 1) != 1 or settings.get("zenflow"):
            return masters, unmapped("with a partial offload or ZenFlow, DeepSpeed saves only a part of it")
        return masters, zero_optimizer.by_parameter([its[keys[1]] for its in partitions], slots, lengths)

    def _sharded_weights(self, models: Sequence[Mapping[str, Any]], masters: dict[str, Tensor]) -> dict[str, Any]:
        """Under stage 3, the module's state dict has the buffers, and an empty tensor for each parameter."""
        model, found = models[0], dict(masters)
        for name, shape in (model.get("frozen_param_shapes") or {}).items():
            found.setdefault(name, joined([its["frozen_param_fragments"][name] for its in models], shape))
        ties = dict(model.get("shared_params") or {})
        found |= {name: found[first] for name, first in ties.items() if first in found}
        weights = copy(model["module"])
        weights.update({_key_of(name): value for name, value in found.items()})
        lost = [
            key
            for key, value in weights.items()
            if type(value) is Tensor and value.shape == (0,) and key not in model.get("buffer_names", ())
        ]
        if lost:
            warnings.warn(
                f"{self._shown_as} lacks {listing(lost)}: ZeRO stage 3 saves only the parameters that are in the "
                "optimizer or, without `exclude_frozen_parameters`, frozen.",
                stacklevel=2,
            )
        for key in lost:
            del weights[key]
        return weights


def _zero_settings(model: Mapping[str, Any]) -> Mapping[str, Any]:
    config = model.get("ds_config")
    settings = config.get("zero_optimization") if isinstance(config, Mapping) else None
    return settings if isinstance(settings, Mapping) else {}


def _key_of(name: str) -> str:
    """torch's wrapper for activation checkpointing leaves itself out of a state dict."""
    return name.replace("_checkpoint_wrapped_module.", "")


def _is_dense(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not value.is_quantized


def _whole_weights(model: Mapping[str, Any], masters: Mapping[str, Tensor]) -> dict[str, Any]:
    """The module's state dict, with each trained weight's master under all of its keys."""

    def place(tensor: Tensor) -> Hashable:
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype

    weights, masters = copy(model["module"]), {_key_of(name): master for name, master in masters.items()}
    dense = {key: value for key, value in weights.items() if _is_dense(value)}
    found = {place(dense[key]): master for key, master in masters.items() if key in dense}
    for key, value in dense.items():
        weights[key] = found.setdefault(place(value), joined([value.detach()], value.shape))
    weights.update(masters)
    return weights


def _of_stage_0(model: Mapping[str, Any]) -> dict[str, Any] | None:
    saved = model.get("optimizer")
    if saved is None or "param_groups" in saved:
        return saved
    return unmapped("in half precision without ZeRO, DeepSpeed does not record which parameter a master belongs to")
