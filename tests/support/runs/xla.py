"""Trainers and fits on XLA's CPU devices."""

import lightning as L
import torch
import torch.distributed as dist

import stoke_lightning as stoke
from tests.support.oracle import Recipe, snapshot
from tests.support.training import Model, make_trainer


def without_a_process_group(function, *args, **kwargs):
    """With one, Lightning would leave inference mode by itself, and torchmetrics would reduce through it."""
    if dist.is_initialized():
        dist.destroy_process_group()
        torch.ones((), requires_grad=True).exp().backward()  # before XLA starts, as after a fit on the CPU
    return function(*args, **kwargs)


def xla_trainer(devices, precision=None, recipe=None, **arguments):
    recipe = recipe or Recipe()
    own = recipe.clip_by not in (2.0, "value")
    strategy = stoke.StokeXLAStrategy(clip_norm_type=str(recipe.clip_by)) if own else "stoke_xla"
    plain = Recipe(**vars(recipe) | {"clip_by": 2.0}) if own else recipe
    return make_trainer(strategy, precision, plain, **{"devices": devices, "num_sanity_val_steps": 0, **arguments})


def fit(devices, precision=None, recipe=None, model=Model, ckpt_path=None, **arguments):
    module = model(recipe)
    xla_trainer(devices, precision, recipe, **arguments).fit(module, ckpt_path=ckpt_path)
    return snapshot(module.net)


class Hooks(L.Callback):
    def __init__(self, **hooks):
        vars(self).update(hooks)
