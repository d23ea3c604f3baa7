"""The oracle's model, each time with one thing that engines find hard."""

import math

import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.support.oracle import Net, Recipe, between, global_batches, loss_of, snapshot
from tests.support.ranks import rank, world_size
from tests.support.training import (
    Model,
)


def unfreeze(net, optimizer, batch):
    if batch == 4:
        net.hidden[0].bias.requires_grad_(True)
        optimizer.add_param_group({"params": [net.hidden[0].bias], "lr": 0.3})
    if batch == 8:
        net.features.weight.requires_grad_(False)


class Unfreezes(Model):
    def on_train_batch_start(self, batch, batch_idx):
        unfreeze(self.net, self.trainer.optimizers[0], self.current_epoch * self.recipe.batches + batch_idx)


def differs_by_rank(recipe):
    return Model(recipe, seed=rank())


class ChannelsLast(Model):
    def __init__(self, recipe=None):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Tanh(), nn.Conv2d(5, 2, 3)).to(
            memory_format=torch.channels_last
        )

    def training_step(self, images):
        assert self.net[0].weight.is_contiguous(memory_format=torch.channels_last)
        return self.net(images).square().mean()

    def train_dataloader(self):
        images = torch.randn(4, 6, 3, 7, 7, generator=torch.Generator().manual_seed(0))
        return DataLoader(images[:, rank() :: world_size()], batch_size=None)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-3, fused=True)


class Sparse(Model):
    def __init__(self, recipe):
        super().__init__(recipe)
        untie_and_make_sparse(self.net)

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.1)


def untie_and_make_sparse(net):
    net.head.weight = nn.Parameter(net.head.weight.detach().clone())
    net.embedding.sparse = True


def plain_sparse_loop():
    model = Sparse(Recipe())
    reference, optimizer = between(snapshot(Net()), {}), model.configure_optimizers()
    for batch in global_batches(6) * 2:
        optimizer.zero_grad()
        loss_of(model.net, batch).backward()
        optimizer.step()
    reference.end = snapshot(model.net)
    return reference


class Overflows(Model):
    """In its third step, on the last rank."""

    def training_step(self, batch):
        loss = super().training_step(batch)
        if self.global_step == 2 and rank() == world_size() - 1:
            loss.register_hook(lambda grad: grad * math.inf)
        return loss
