"""The parts of a checkpoint that users can save or load alone."""

from collections.abc import Collection, Mapping
from typing import Any

from stoke_lightning.checkpoint.section import ADAPTERS, BASE, FSDP_SCALER, KEY, STOCK_SCALER

# For each part: its keys in the checkpoint, and in the `stoke` entry.
PARTS = {
    "model": (("state_dict",), (BASE, ADAPTERS)),
    "optimizer": (("optimizer_states",), ("optimizer_parameters",)),
    "schedulers": (("lr_schedulers",), ()),
    "loss_scale": ((STOCK_SCALER, FSDP_SCALER), ("loss_scales",)),
    "progress": (("loops", "epoch", "global_step"), ("counts",)),
    "data": ((), ("position",)),
    "random": ((), ("random_states",)),
    "callbacks": (("callbacks",), ()),
    "weight_ema": ((), ("weight_ema",)),
    "masks": ((), ("masks",)),
    "ema_loss": ((), ("ema_losses",)),
    "extras": ((), ("extras",)),
}
# What the position holds of other parts.
_IN_POSITION = {"random": ("random",), "callbacks": ("stopping", "saved_steps"), "model": ("collected",)}


def parts_in(checkpoint: Mapping[str, Any]) -> list[str]:
    section = checkpoint.get(KEY, {})
    return [
        name
        for name, (keys, own_keys) in PARTS.items()
        if any(checkpoint.get(key, {}) != {} for key in keys) or any(key in section for key in own_keys)
    ]


def only(checkpoint: Mapping[str, Any], parts: Collection[str]) -> dict[str, Any]:
    """A shallow copy without the other parts. What belongs to no part, such as hyperparameters, stays."""
    others = [keys for name, keys in PARTS.items() if name not in parts]
    result = {key: value for key, value in checkpoint.items() if not any(key in keys for keys, _ in others)}
    result.setdefault("callbacks", {})  # without it, Lightning calls no callback's `on_load_checkpoint`
    if KEY in result:
        section = {key: value for key, value in result[KEY].items() if not any(key in keys for _, keys in others)}
        if "position" in section:
            left_out = [key for part, keys in _IN_POSITION.items() if part not in parts for key in keys]
            marks = [{k: v for k, v in mark.items() if k not in left_out} for mark in section["position"]["marks"]]
            section["position"] = section["position"] | {"marks": marks}
        result[KEY] = section
    return result
