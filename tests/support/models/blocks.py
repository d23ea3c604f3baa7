"""A model of equal blocks with several kinds of matrices, and its plain loop under autocast."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.support.oracle import between, snapshot
from tests.support.ranks import rank

STEPS = 6


class Block(nn.Module):
    """Autocast casts a layer's weight, attention's, and a view of a bare parameter. It leaves `gate` in fp32."""

    def __init__(self, width, habit=None):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), nn.MultiheadAttention(width, 1)
        self.up, self.down = nn.Linear(width, width + 2), nn.Parameter(torch.randn(width, width + 2) / width)
        self.gate = nn.Parameter(torch.randn(width, width))
        self.habit, self.step, self.part = habit, 0, 0

    def forward(self, rows):
        normed = self.norm(rows)
        hidden = self.up(self.attention(normed, normed, rows)[0] + normed).tanh() @ self.down.T
        rows = rows + hidden * self.gate.mean(0).sigmoid()
        return rows if self.habit is None else self.habit(self, rows)


class Blocks(nn.Module):
    def __init__(self, depth=3, width=65, habit=None):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(3, width)
        self.blocks = nn.ModuleList(Block(width, habit) for _ in range(depth))

    def forward(self, rows):
        rows = self.first(rows).float()
        for block in self.blocks:
            rows = block(rows)
        return rows.square().mean()

    def set_place(self, step, part):
        for block in self.modules():
            if isinstance(block, Block):
                block.step, block.part = step, part


def rows_of(step, part):
    return torch.randn(2, 3, generator=torch.Generator().manual_seed(10 * step + part))


def optimizer_of(net):
    return torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)


def train_plainly(net, dtype=torch.bfloat16, parts=2, device="cpu"):
    """Each part of a batch is a pass of its own, as on a rank, so the rounding is the same."""
    start, optimizer = snapshot(net), optimizer_of(net.to(device))
    for step in range(STEPS):
        for part in range(parts):
            net.set_place(step, part)
            with torch.autocast(torch.device(device).type, dtype, cache_enabled=False):
                loss = net(rows_of(step, part).to(device))
            loss.backward()
        for param in net.parameters():
            if param.grad is not None:
                param.grad /= parts
        optimizer.step()
        optimizer.zero_grad()
    return between(start, snapshot(net))


class BlocksModel(L.LightningModule):
    def __init__(self, net=None):
        super().__init__()
        self.net = Blocks() if net is None else net

    def training_step(self, rows):
        self.net.set_place(self.global_step, rank())
        return self.net(rows)

    def validation_step(self, rows):
        self.log("loss", self.net(rows), batch_size=1)

    def train_dataloader(self):
        return DataLoader([rows_of(step, rank()) for step in range(STEPS)], batch_size=None)

    def val_dataloader(self):
        return DataLoader([rows_of(STEPS, rank())], batch_size=None)

    def configure_optimizers(self):
        return optimizer_of(self.net)
