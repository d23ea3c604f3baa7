"""What the strategies check of their settings, their engine's package and the module."""

import importlib.util
from typing import Any

import torch

from stoke_lightning.optim.step import StepOptions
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
