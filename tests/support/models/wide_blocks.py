"""Blocks so wide that their weights outweigh all else that the ranks send or hold."""

import lightning as L
import torch
from torch import nn

WIDTH, BLOCKS = 48, 3


class Blocks(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(BLOCKS))

    def training_step(self, rows):
        for block in self.blocks:
            rows = block(rows)
        return rows.float().square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
