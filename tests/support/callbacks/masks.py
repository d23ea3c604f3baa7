"""A run with masks on weights and gradients, and its plain loop."""

import math

import numpy as np
import torch
from lightning.pytorch.loggers import CSVLogger

from stoke_lightning.callbacks import LogSparsity, SelectiveGrad, Sparsity
from tests.support.oracle import Net, Recipe, between, global_batches, loss_of, snapshot
from tests.support.training import Model, assert_identical, assert_matches, make_trainer

RECIPE = Recipe("AdamW", batches=4, clip=0.5)
GMP, RIGL, STATIC, SELECTED = "features.weight", "hidden.0.weight", "hidden.2.weight", "embedding.weight"


def maskers():
    return [
        Sparsity(0.8, "gmp", f"*{GMP}", initial_sparsity=0.2, start_step=1, update_every=2, end_step=6),
        Sparsity(0.6, "rigl", f"*{RIGL}", update_every=2, end_step=8, drop_fraction=0.4),
        Sparsity(0.7, params=f"*{STATIC}"),
        SelectiveGrad("*head.weight", fraction=0.25),
    ]


def top(scores, count, among=None):
    scores = scores.detach().abs().numpy().ravel()
    candidates = np.arange(scores.size) if among is None else np.flatnonzero(among.numpy())
    mask = np.zeros(scores.size, bool)
    mask[sorted(candidates, key=lambda index: -scores[index])[:count]] = True
    return torch.from_numpy(mask)


def plain():
    """The reference, its last masks, and its optimizer's first moments."""
    net = Net()
    optimizer, params = RECIPE.make_optimizer(net), dict(net.named_parameters())
    flat = {name: params[name].data.view(-1) for name in (GMP, RIGL, STATIC, SELECTED)}
    shares = {GMP: 0.2, RIGL: 0.6, STATIC: 0.7, SELECTED: 0.75}
    masks = {name: top(flat[name], round((1 - share) * len(flat[name]))) for name, share in shares.items()}
    frozen = flat[SELECTED].clone()

    def enforce():
        for name, mask in masks.items():
            flat[name][~mask] = frozen[~mask] if name == SELECTED else 0
            for key in ("exp_avg", "exp_avg_sq") if params[name] in optimizer.state else ():
                optimizer.state[params[name]][key].view(-1)[~mask] = 0

    enforce()
    start = snapshot(net)
    for step, batch in enumerate(global_batches(4) * 2, start=1):
        optimizer.zero_grad()
        loss_of(net, batch).backward()
        dense = params[RIGL].grad.clone()
        for name, mask in masks.items():
            params[name].grad.view(-1)[~mask] = 0
        torch.nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        optimizer.step()
        if step in (3, 5, 6):
            share = 0.8 - 0.6 * (1 - (step - 1) / 5) ** 3
            masks[GMP] = top(flat[GMP], round((1 - share) * 91), masks[GMP])
        if step % 2 == 0:
            kept = int(masks[RIGL].sum())
            moved = round(0.2 * (1 + math.cos(math.pi * step / 8)) * kept)
            masks[RIGL] = top(flat[RIGL], kept - moved, masks[RIGL]) | top(dense, moved, ~masks[RIGL])
        enforce()
    masks = {f"net.{name}": mask.view(params[name].shape) for name, mask in masks.items()}
    return between(start, snapshot(net)), masks


def masks_of(callbacks):
    return {name: mask for callback in callbacks for name, mask in getattr(callback, "masks", {}).items()}


def train_masked(strategy, precision=None, folder=None, resume=None, save=None, make=maskers, **arguments):
    model, callbacks = Model(RECIPE, seed=5 if resume else 0), [*make(), LogSparsity(1)]
    logger = CSVLogger(folder, "", "") if folder else False
    trainer = make_trainer(strategy, precision, RECIPE, callbacks=callbacks, logger=logger, **arguments)
    trainer.fit(model, ckpt_path=resume)
    if save:
        trainer.save_checkpoint(save)
    return snapshot(model.net), masks_of(callbacks)


def assert_as_plain(results):
    reference, masks = plain()
    states, found = zip(*results, strict=True)
    assert_matches(reference, states)
    assert_identical(masks, *found)
    for name in (GMP, RIGL, STATIC):
        assert not states[0][name][~masks[f"net.{name}"]].any()
    off = ~masks[f"net.{SELECTED}"]
    assert torch.equal(states[0][SELECTED][off], Net().embedding.weight[off])


def new_rows(name, weight):
    return (torch.arange(len(weight)) >= 8)[:, None]
