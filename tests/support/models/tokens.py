"""A mean over different numbers of tokens on each rank, and the plain loop that takes one mean over all."""

import torch
from torch import nn
from torch.utils.data import DataLoader

import stoke_lightning as stoke
from tests.support.oracle import Net, Recipe, Reference, global_batches, snapshot
from tests.support.ranks import rank, world_size
from tests.support.training import Model

# For each batch, the tokens that count in its even and in its odd rows. With two batches in a window, the second
# window has none, the third has none on one rank, and the last is short.
TOKENS = [(1, 3), (6, 5), (0, 0), (0, 0), (0, 2), (0, 6), (4, 1)]
RECIPE = Recipe(accumulate=2, batches=len(TOKENS), one_cycle=True)


def masked_batches():
    for (tokens, features, labels), counts in zip(global_batches(len(TOKENS)), TOKENS, strict=True):
        yield tokens, features, labels, torch.tensor([row // 2 < counts[row % 2] for row in range(len(labels))])


def masked_mean(net, tokens, features, labels, mask):
    """NaN if no token counts, and so is its gradient."""
    losses = nn.functional.cross_entropy(net(tokens, features).float(), labels, reduction="none")
    return (losses * mask / mask.sum()).sum()


def plain(recipe):
    net, batches = Net(), list(masked_batches())
    optimizer = recipe.make_optimizer(net)
    starts = range(0, len(batches), recipe.accumulate)
    scheduler = recipe.make_scheduler(optimizer, len(starts) * recipe.epochs)
    result = Reference(snapshot(net), {}, {}, [], [], [], [])
    for start in [*starts] * recipe.epochs:
        window = [torch.cat(column) for column in zip(*batches[start : start + recipe.accumulate], strict=True)]
        if window[-1].any():
            optimizer.zero_grad()
            (loss := masked_mean(net, *window)).backward()
            result.losses.append(loss.item())
            result.gradients.append(float(nn.utils.clip_grad_norm_(net.parameters(), recipe.clip or torch.inf)))
            optimizer.step()
            scheduler.step()
    result.end = snapshot(net)
    return result


class Tokens(Model):
    def on_fit_start(self):
        self.norms = []

    def train_dataloader(self):
        return DataLoader([[column[rank() :: world_size()] for column in batch] for batch in masked_batches()], None)

    def training_step(self, batch):
        return {"loss": masked_mean(self.net, *batch), "loss_weight": batch[-1].sum()}

    def on_before_optimizer_step(self, optimizer):
        self.norms.append(float(stoke.grad_norm(self)))
