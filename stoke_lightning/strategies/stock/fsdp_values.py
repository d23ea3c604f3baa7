"""Reading the values with which torch's first FSDP is configured, without importing it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from stoke_lightning.strategies.stock.keywords import spelling
from stoke_lightning.utils.settings import choice, flag, integer, optional_dtype

SHARDING_STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "_HYBRID_SHARD_ZERO2")
_TYPES = {"param_dtype": "compute_dtype", "reduce_dtype": "reduce_dtype", "buffer_dtype": "buffer_dtype"}
# The other fields of `MixedPrecision`: the values that hold here, and why.
_FIXED: dict[str, tuple[tuple[Any, ...], str]] = {
    "keep_low_precision_grads": ((False,), "the optimizer steps on fp32 masters"),
    "cast_forward_inputs": ((False, True), "it is a flag, and each layer casts its inputs either way"),
    "cast_root_forward_inputs": ((True,), "floating inputs are cast to the type of the weights"),
    "_module_classes_to_ignore": (((_BatchNorm,), [_BatchNorm]), "BatchNorm stays in fp32, and no other layer"),
}


def _fields(name: str, value: Any, kind: str, known: list[str]) -> dict[str, Any]:
    """Of one of torch's dataclasses, or of the dict that a config file has in its place."""
    fields = vars(value) if dataclasses.is_dataclass(value) and type(value).__name__ == kind else value
    if not (isinstance(fields, Mapping) and fields.keys() <= set(known)):
        raise ValueError(f"{name}={value!r} is not valid: pass torch's {kind}, or a dict with keys among {known}.")
    return dict(fields)


def offloads(value: Any) -> bool:
    if dataclasses.is_dataclass(value) or isinstance(value, Mapping):
        value = _fields("cpu_offload", value, "CPUOffload", ["offload_params"]).get("offload_params")
    return value is not None and flag("cpu_offload", value)


def types_of(mixed_precision: Any) -> dict[str, torch.dtype]:
    """Our settings for a `MixedPrecision`."""
    fields = _fields("mixed_precision", mixed_precision, "MixedPrecision", [*_TYPES, *_FIXED])
    for name, (values, why) in _FIXED.items():
        if fields.get(name, values[0]) not in values:
            raise ValueError(f"mixed_precision's {name}={fields[name]!r} has no meaning here: {why}. Leave it out.")
    types = {
        ours: dtype
        for name, ours in _TYPES.items()
        if (dtype := optional_dtype(f"mixed_precision.{name}", fields.get(name), ("bfloat16", "float16", "float32")))
    }
    if types.get("compute_dtype", torch.float32) == torch.float32:  # then fp32 is what they have anyway
        return {name: dtype for name, dtype in types.items() if dtype != torch.float32 or name == "reduce_dtype"}
    return types


def sharding_name(value: Any) -> str | None:
    if value is None:
        return None
    return choice("sharding_strategy", value if isinstance(value, str) else spelling(value), SHARDING_STRATEGIES)


def mesh_shape(value: Any) -> tuple[int, int]:
    """How many replicas there are, and how many ranks share one."""
    shape = value
    if isinstance(ranks := getattr(value, "mesh", None), torch.Tensor):  # a `DeviceMesh`
        shape = (1, *ranks.shape) if ranks.dim() == 1 else tuple(ranks.shape)
        if ranks.flatten().tolist() != list(range(ranks.numel())):
            raise ValueError(f"device_mesh must hold all ranks in their order, not {ranks.tolist()}. Pass its shape.")
    if not (isinstance(shape, (tuple, list)) and len(shape) == 2):
        raise ValueError(f"device_mesh={value!r} is not valid: pass (replication size, sharding size).")
    return integer("device_mesh[0]", shape[0], 1), integer("device_mesh[1]", shape[1], 1)
