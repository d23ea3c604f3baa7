"""The models of the benchmarks. Each is an ordinary LightningModule, trained with AdamW on random data."""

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
    # These two make it a language model.
    tokens: int = 0
    vocabulary: int = 0

    def build(self):
        return (Transformer if self.tokens else Blocks)(self)


WORKLOADS = {
    "tiny": Workload(width=32, blocks=2, rows=8, steps=30, rounds=31),
    "mid": Workload(width=512, blocks=4, rows=128, steps=5, rounds=15),
    "large": Workload(width=1024, blocks=12, rows=8, steps=3, rounds=5),
    "transformer": Workload(width=256, blocks=4, rows=2, steps=6, rounds=15, tokens=64, vocabulary=8192),
    # For GPUs.
    "transformer-110m": Workload(width=768, blocks=12, rows=8, steps=10, rounds=5, tokens=256, vocabulary=32768),
}


class Trained(L.LightningModule):
    """`forward` gives the loss, so that a hand-written loop can call it through any wrapper."""

    def __init__(self, workload):
        super().__init__()
        self.workload = workload

    def training_step(self, batch):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


class Blocks(Trained):
    """Residual LayerNorm and MLP blocks."""

    def __init__(self, workload):
        super().__init__(workload)
        width = workload.width
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(workload.blocks)
        )

    def forward(self, rows):
        for block in self.blocks:
            rows = rows + block(rows)
        return rows.float().square().mean()

    def batches(self, count):
        return list(torch.randn(count, self.workload.rows, self.workload.width))


class Transformer(Trained):
    """A causal language model in GPT-2's layout, with tied embeddings."""

    def __init__(self, workload):
        super().__init__(workload)
        width = workload.width
        self.words, self.positions = nn.Embedding(workload.vocabulary, width), nn.Embedding(workload.tokens, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(workload.blocks)
        )
        self.norm = nn.LayerNorm(width)
        for embedding in (self.words, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, words):
        hidden = self.words(words[:, :-1]) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(hidden.shape[1], hidden.device, hidden.dtype)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        scores = nn.functional.linear(self.norm(hidden), self.words.weight)
        return nn.functional.cross_entropy(scores.flatten(0, 1).float(), words[:, 1:].flatten())

    def batches(self, count):
        return list(torch.randint(self.workload.vocabulary, (count, self.workload.rows, self.workload.tokens + 1)))
