"""Saving and loading for the `Stoke` object, in the same checkpoint format as the Trainer's."""

import os
from pathlib import Path
from typing import Any

import lightning
import torch

from stoke_lightning.checkpoint import original
from stoke_lightning.checkpoint.deferred import copy_part, settle
from stoke_lightning.checkpoint.exchange import for_checkpoint
from stoke_lightning.checkpoint.section import section_to_read, section_to_write
from stoke_lightning.checkpoint.storage.reading import open_checkpoint
from stoke_lightning.distributed.statistics import dense
from stoke_lightning.own_loop.losses import LossTracker
from stoke_lightning.own_loop.run import LoopRun
from stoke_lightning.sharding.shards import Shard, gradients
from stoke_lightning.trainer.checkpoint_io import StokeCheckpointIO
from stoke_lightning.trainer.finetuning import for_saving
from stoke_lightning.trainer.state import (
    agree_on_checkpoint,
    load_optimizer_states,
    load_section,
    naming_the_file,
    save_section,
    sharing_the_check,
)

_KEY = "loop"


def save(run: LoopRun, losses: LossTracker, path: str, extras: dict[str, Any] | None) -> None:
    strategy, plugin = run.strategy, StokeCheckpointIO()
    with plugin.saving(strategy.peers()):
        checkpoint = {
            "pytorch-lightning_version": lightning.__version__,
            "epoch": 0,
            "global_step": run.step.step_count,
            "state_dict": strategy.lightning_module_state_dict(),
            "optimizer_states": [strategy.optimizer_state(run.optimizer)],
            "lr_schedulers": [],
            "callbacks": {},  # without it, Lightning calls no callback's `on_load_checkpoint`
        }
        section = section_to_write(checkpoint)
        section[_KEY] = {"losses": losses.state_dict(), **(_window(run) if run.position else {})}
        save_section(run.state, checkpoint)
        if extras is not None:
            section["extras"] = extras
        plugin.save_checkpoint(for_saving(checkpoint, run.state, run.engine.module, trainable_only=False), path)


def _window(run: LoopRun) -> dict[str, Any]:
    """The gradients so far, averaged over ranks and unscaled, so that they suit any backend and world size."""
    view, shards = run.engine.view, run.step.prepare(run.optimizer)
    overflowed = run.precision.scaler is not None and not all(grad.isfinite().all() for grad in gradients(shards))
    held = [shard.param.grad is not None or shard in run.carried for shard in shards]
    overflow, *present = view.ranks.any([overflowed or run.carried_overflow, *held])
    saved = {}
    for shard in () if overflow else (shard for shard, has in zip(shards, present, strict=True) if has):
        part = None if shard.master is None else torch.zeros_like(shard.master, dtype=shard.dtype)
        for grad in (shard.grad, run.carried.get(shard)):
            if part is not None and grad is not None:
                part += dense(grad).to(part)
        saved[shard.name] = for_checkpoint(view, shard, part, shard.dtype)
    return {"position": run.position, "window": run.window, "overflow": overflow, "gradients": saved}


def load(run: LoopRun, losses: LossTracker, path: str, strict: bool, weights_only: bool) -> Any:
    """Returns the extras."""
    if os.path.isdir(path) and any(Path(path).glob("*_model_states.pt")):
        raise ValueError(
            f"{path} is in DeepSpeed's own format. Get its weights with `deepspeed.utils.zero_to_fp32`, or from the "
            "`module` entry of its model states, and load them into the model before you pass it to Stoke."
        )
    with sharing_the_check(run.strategy, path), original.allowing_its_classes():
        checkpoint, lazy, fingerprint = open_checkpoint(path, weights_only, original.as_neutral)
    agree_on_checkpoint(run.strategy, path, checkpoint, fingerprint)
    section = section_to_read(checkpoint)
    state = section.get(_KEY, {})
    if state.get("window", run.window) != run.window:
        raise ValueError(
            f"{path} was saved within an accumulation window of {state['window']} batches, and this run has "
            f"grad_accum_steps={run.window}. Pass the same, or save after a step."
        )
    run.clear_gradients()
    with naming_the_file(path):
        run.strategy.load_model_state_dict(checkpoint, strict)
        run.engine.weights_changed()
        load_optimizer_states(run.state, [run.optimizer], {"optimizer_states": [], **checkpoint}, strict)
    load_section(run.state, checkpoint)
    run.position, run.carried_overflow = state.get("position", 0), state.get("overflow", False)
    for shard in run.engine.view.of(run.optimizer):
        saved = state.get("gradients", {}).get(shard.name)
        if saved is not None:
            run.carried[shard] = _gradient_part(run, shard, saved)
    losses.load_state_dict(state.get("losses"))
    extras = section.get("extras")
    del checkpoint, section, state
    settle(lazy)
    return extras


def _gradient_part(run: LoopRun, shard: Shard, saved: torch.Tensor) -> torch.Tensor:
    whole = run.engine.view.whole_gradients
    like = shard.param if whole else shard.master
    like = shard.weight.new_empty(0) if like is None else like
    dtype = shard.dtype if run.engine.view.masters else shard.weight.dtype
    return copy_part(torch.empty_like(like, dtype=dtype, device=shard.state_device), saved, shard.offset)
