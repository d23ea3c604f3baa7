"""A stack of blocks, the ways in which a step may use them, and its plain loop."""

import dataclasses

import lightning as L
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.oracle import Recipe, between, global_batches, snapshot
from tests.support.training import (
    make_trainer,
    my_batches,
)


def block():
    return nn.Sequential(nn.Linear(7, 9), nn.Tanh(), nn.Linear(9, 7))


# Ways to use blocks. Each is the loss of a plain module, and runs in a plain loop too.


@dataclasses.dataclass
class Result:
    rows: torch.Tensor
    label: str = "result"


class Wrapping(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.gain = block(), nn.Parameter(torch.tensor(0.7))

    def forward(self, rows, reentrant=None):
        hidden = self.inner(rows) if reentrant is None else checkpoint(self.inner, rows, use_reentrant=reentrant)
        self.side_loss = hidden.square().mean()
        return {"result": Result((hidden * self.gain).view(-1, 7)), "nothing": None}


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(3, 7))

    def forward(self):
        return self.table[1]


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(7, 7)
        self.blocks = nn.ModuleList(
            [block(), block().requires_grad_(False), block(), Wrapping(), block(), Positions(), nn.LSTM(7, 3)]
        )

    def forward(self, rows, **arguments):
        for layer in self.blocks[:3]:
            rows = layer(rows)
        return self.blocks[3](rows, **arguments)["result"].rows


def a_skipped_and_a_frozen_block(net, rows):
    return net(net.first(rows)).square().mean()


def outputs_changed_in_place(net, rows):
    return net(net.first(rows)).add_(1).relu_().mean() + net.blocks[3].side_loss


def blocks_called_twice(net, rows):
    return net(net(net.first(rows)) + rows).square().mean()


def a_call_without_gradients(net, rows):
    with torch.no_grad():
        target = net(rows)
    net(rows)
    return (net(net.first(rows)) - 2 * target).square().mean()


def checkpoints(net, rows, reentrant):
    hidden = checkpoint(net.first, rows.clone().requires_grad_(), use_reentrant=reentrant)
    hidden = checkpoint(net, hidden, use_reentrant=reentrant)
    hidden = checkpoint(net.blocks[0], hidden, use_reentrant=reentrant)
    return net(hidden, reentrant=reentrant).square().mean()


def reentrant_checkpoints(net, rows):
    return checkpoints(net, rows, True)


def other_checkpoints(net, rows):
    return checkpoints(net, rows, False)


def a_gradient_penalty(net, rows):
    rows = rows.clone().requires_grad_()
    score = net(net.first(rows))
    (slope,) = torch.autograd.grad(score.sum(), rows, create_graph=True)
    return score.square().mean() + 100 * slope.square().sum(1).mean()


def frozen_for_one_call(net, rows):
    net.requires_grad_(False)
    other = net(net.first(rows.clone().requires_grad_())).mean()
    for module in (net.first, *net.blocks[2:], net.blocks[0]):
        module.requires_grad_(True)
    return other + net(net.first(rows)).square().mean()


def a_block_that_returns_its_weight(net, rows):
    with torch.no_grad():
        constant = net.blocks[5]()
    return (net.first(rows) * net.blocks[5]() + constant).square().mean()


def a_momentum_update_before_the_forward(net, rows):
    for teacher, student in zip(net.blocks[1].parameters(), net.blocks[0].parameters(), strict=True):
        teacher.data = 0.5 * teacher.data + 0.5 * student.data
    for param in net.first.parameters():
        param.data.clamp_(-0.2, 0.2)
    return net(nn.functional.linear(rows, net.first.weight, net.first.bias)).square().mean()


def a_recurrent_block(net, rows):
    net.blocks[6].flatten_parameters()
    return net.blocks[6](net.first(rows).expand(2, -1, -1))[0].square().mean()


def plain_loop(loss):
    net = Stack()
    start, optimizer = snapshot(net), torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    for index, (_, rows, _) in enumerate(global_batches(6)):
        (loss(net, rows) / 2).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    return between(start, snapshot(net))


class Stacked(L.LightningModule):
    def __init__(self, loss):
        super().__init__()
        self.net, self.loss = Stack(), loss

    def training_step(self, batch):
        return self.loss(self.net, batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def fit_stack(strategy, loss, settings=None):
    model, trainer = Stacked(loss), make_trainer(strategy, None, Recipe(accumulate=2, epochs=1), settings)
    trainer.fit(model, my_batches(6))
    return snapshot(model.net)


WAYS_TO_USE_BLOCKS = [
    *(a_skipped_and_a_frozen_block, outputs_changed_in_place, blocks_called_twice, a_call_without_gradients),
    *(reentrant_checkpoints, other_checkpoints, a_gradient_penalty, frozen_for_one_call),
    *(a_block_that_returns_its_weight, a_momentum_update_before_the_forward, a_recurrent_block),
]
