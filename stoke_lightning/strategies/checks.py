"""What the strategies check of their settings, their engine's package and the module."""

import importlib.util
from typing import Any

import torch
from torch import Tensor, nn

from stoke_lightning.modules.quantized import is_packed, packed_weights
from stoke_lightning.modules.unread import Unread
from stoke_lightning.optim.step import StepOptions
from stoke_lightning.sharding.tensor import ShardedTensor
from stoke_lightning.utils.settings import flag, norm_order


def require(package: str, strategy_name: str, install: str) -> None:
    """Fail at construction if an engine is missing, without importing it."""
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(
            f"strategy={strategy_name!r} needs {package}. Install it with: {install}", name=package
        )


def parse_step_options(clip_norm_type: Any, fuse_optimizer: Any) -> StepOptions:
    return StepOptions(norm_order("clip_norm_type", clip_norm_type), flag("fuse_optimizer", fuse_optimizer))


def steps_by_hand(module: torch.nn.Module) -> bool:
    """Whether the user's code calls backward and the step: under manual optimization, or in a loop of their own."""
    return not getattr(module, "automatic_optimization", False)


def refuse_a_sharded_module(module: torch.nn.Module) -> None:
    for name, param in module.named_parameters():
        if (
            type(param).__name__ in ("DTensor", "FlatParameter")
            or hasattr(param, "ds_id")
            or hasattr(param, "_is_sharded")
        ):
            raise ValueError(
                f"{name!r} is sharded already, and a Stoke strategy shards the module itself. Build it plainly and "
                "pass strategy='stoke_fsdp', whose `units` setting names the modules to shard."
            )


def refuse_unknown_tensors(module: nn.Module) -> None:
    """Ranks exchange, and checkpoints hold, a tensor's plain elements. A subclass may have its values elsewhere."""
    stored = (
        (f"{prefix}.{name}".removeprefix("."), tensor)
        for prefix, inner in module.named_modules()
        for name, tensor in (*inner._parameters.items(), *inner._buffers.items())
        if tensor is not None and name not in inner._non_persistent_buffers_set
    )
    for name, tensor in stored:
        if is_packed(tensor) or nn.parameter.is_lazy(tensor) or isinstance(tensor, (ShardedTensor, Unread)):
            continue
        # One with a `to` of its own, as bitsandbytes' Int8Params, is converted by its first move.
        if type(tensor.detach()) is not Tensor or type(tensor).to is not Tensor.to:
            raise ValueError(
                f"{name!r} is a {type(tensor).__name__}, which a Stoke strategy can neither keep equal on all ranks "
                "nor store in a checkpoint. Use plain tensors, or the 4-bit layers of bitsandbytes."
            )


def check_packed_weights(module: nn.Module, strategy_name: str, supported: bool) -> None:
    for name, weight in packed_weights(module).items():
        if not supported:
            problem = f"which {strategy_name!r} cannot place. Use 'stoke_single', 'stoke_ddp' or 'stoke_fsdp'"
        elif weight.requires_grad:
            problem = "and cannot be trained. Freeze it, and train an adapter"
        elif weight.is_meta:
            problem = "and is on the meta device. Load the model with its values, in `configure_model`"
        elif getattr(weight.quant_state, "packing_format_for_cpu", False):
            problem = (
                "which an evaluation on this CPU has rounded and repacked for a kernel that has no gradient. "
                "Load the model again, and do not call it in eval mode outside a run"
            )
        else:
            continue
        raise ValueError(f"{name!r} is a 4-bit weight, {problem}.")
