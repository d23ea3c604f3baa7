"""Residual LayerNorm and MLP blocks, trained with AdamW on random rows."""

from typing import NamedTuple

import lightning as L
import torch
from torch import nn


class Workload(NamedTuple):
    width: int
    blocks: int
    rows: int  # on each rank
    steps: int  # timed, in each round
    rounds: int


WORKLOADS = {
    "tiny": Workload(width=32, blocks=2, rows=8, steps=40, rounds=12),
    "mid": Workload(width=512, blocks=4, rows=128, steps=6, rounds=6),
    "large": Workload(width=1024, blocks=12, rows=8, steps=3, rounds=3),
}


class Blocks(L.LightningModule):
    def __init__(self, workload):
        super().__init__()
        self.workload = workload
        width = workload.width
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(workload.blocks)
        )

    def forward(self, rows):
        for block in self.blocks:
            rows = rows + block(rows)
        return rows

    def training_step(self, rows):
        return self(rows).float().square().mean()

    def batches(self, count):
        return list(torch.randn(count, self.workload.rows, self.workload.width))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)
