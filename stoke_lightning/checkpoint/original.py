"""Files that the original Stoke wrote, read without its package."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from stoke_lightning.checkpoint.section import STOCK_SCALER, section_to_write

# The `stoke_status` in such a file may hold objects of these classes. They are loaded as empty stubs.
_CLASSES = {
    "stoke.configs": ("ClipGradConfig", "ClipGradNormConfig"),
    "stoke.status": ("DistributedOptions", "FP16Options"),
}


@contextmanager
def allowing_its_classes() -> Iterator[None]:
    """Let `torch.load` unpickle the original's classes, with or without `weights_only`."""
    modules = {name: ModuleType(name) for name in ("stoke", *_CLASSES)}
    allowed: list[Any] = []
    for module, names in _CLASSES.items():
        for name in names:
            inert = type(name, (), {"__init__": lambda self, *_: None})
            setattr(modules[module], name, inert)
            allowed.append((inert, f"{module}.{name}"))
    added = modules.keys() - sys.modules.keys()
    sys.modules.update({name: modules[name] for name in added})
    try:
        with torch.serialization.safe_globals(allowed):
            yield
    finally:
        for name in added:
            del sys.modules[name]


def as_neutral(saved: Any) -> Any:
    """Convert the content of an original Stoke file to our format. Anything else is returned unchanged."""
    if not (isinstance(saved, dict) and {"model_state_dict", "optimizer_state_dict", "backward_step"} <= saved.keys()):
        return saved
    optimizer = {key: saved["optimizer_state_dict"][key] for key in ("state", "param_groups")}
    checkpoint = {"state_dict": saved["model_state_dict"], "optimizer_states": [optimizer]}
    section, scaler = section_to_write(checkpoint), saved.get("scaler_state_dict") or {}
    steps = {"backward_steps": saved["backward_step"], "optimizer_steps": saved.get("optimizer_step", 0)}
    section["counts"], section["extras"] = steps | {"skipped_steps": 0}, saved.get("extras")
    if "scale" in scaler:
        checkpoint[STOCK_SCALER] = scaler
    else:  # APEX's, for each loss
        section["loss_scales"] = [{"scale": s["loss_scale"], "clean_steps": s["unskipped"]} for s in scaler.values()]
    if saved.get("grad_accum_step"):
        warnings.warn(
            f"This file was saved {saved['grad_accum_step']} batches into an accumulation window, and the original "
            "Stoke saved no gradients. That window starts anew.",
            stacklevel=2,
        )
    return checkpoint
