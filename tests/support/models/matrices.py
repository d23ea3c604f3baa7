"""Matrices that are large enough for files, float8 and 8-bit state, and their plain loop."""

from contextlib import nullcontext

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.support.oracle import between, snapshot
from tests.support.ranks import rank, world_size

STEPS, WORDS = 4, 131


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden, bias=False), nn.Linear(hidden, width)

    def forward(self, rows):
        return rows + self.down(self.up(rows).tanh_())


class Net(nn.Module):
    """With a tied weight. No default side divides into blocks or by ranks."""

    def __init__(self, width=127, hiddens=(261, 261, 35), seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(WORDS, width)
        self.blocks = nn.Sequential(*(Block(width, hidden) for hidden in hiddens))
        self.head = nn.Linear(width, WORDS)
        self.head.weight = self.embedding.weight
        self.register_buffer("shift", torch.randn(width) / 7)
        nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, words):
        rows = self.blocks(self.embedding(words) + self.shift)
        return nn.functional.cross_entropy(self.head(rows).flatten(0, 1).float(), (3 * words % WORDS).flatten())


def batches(part=0, parts=1):
    return list(torch.randint(WORDS, (STEPS, 12, 3), generator=torch.Generator().manual_seed(1))[:, part::parts])


def sgd(net):
    return torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)


def train_plainly(net, make_optimizer=sgd, parts=1, epochs=1, context=nullcontext, after_step=None):
    """With `parts`, it rounds as that many ranks do. The reference's `optimizer` is the state dict."""
    start, optimizer = snapshot(net), make_optimizer(net)
    for words in epochs * batches():
        for part in range(parts):
            with context():
                loss = net(words[part::parts])
            loss.backward()
        for param in net.parameters():
            if param.grad is not None:
                param.grad /= parts
        optimizer.step()
        optimizer.zero_grad()
        if after_step:
            after_step(optimizer)
    reference = between(start, snapshot(net))
    reference.optimizer = optimizer.state_dict()
    return reference


class Model(L.LightningModule):
    def __init__(self, net, make_optimizer=sgd):
        super().__init__()
        self.net, self.make_optimizer = net, make_optimizer

    def training_step(self, words):
        return self.net(words)

    def test_step(self, words):
        self.log("loss", self.net(words), batch_size=len(words), sync_dist=True)

    def train_dataloader(self):
        return DataLoader(batches(rank(), world_size()), batch_size=None)

    test_dataloader = train_dataloader

    def configure_optimizers(self):
        return self.make_optimizer(self.net)
