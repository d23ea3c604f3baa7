"""Models whose FLOPs are known."""

import lightning as L
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

# Two FLOPs for each weight of a product: forward, its gradient, and the input's, which the first layer leaves out.
NET_FLOPS = 2 * (2 * 7 * 13 + 3 * (13 * 17 + 17 * 13 + 13 * 11))


class Layers(L.LightningModule):
    """Three products of 8 by 8 for each sample, run in one of several ways."""

    FLOPS = 2 * 64 * (2 + 3 + 3)

    def __init__(self, way):
        super().__init__()
        torch.manual_seed(0)
        self.way, self.automatic_optimization = way, not way.startswith("manual")
        self.first = nn.Linear(8, 8, bias=False)
        self.rest = nn.Sequential(nn.Dropout(), nn.Linear(8, 8, bias=False), nn.Tanh(), nn.Linear(8, 8, bias=False))
        self.compiled_calls = 0
        if way == "compiled":
            self.rest = torch.compile(self.rest, backend=self.backend)

    def backend(self, graph, inputs):
        def run(*args):
            self.compiled_calls += 1
            return graph(*args)

        return run

    def loss(self, batch):
        hidden = self.first(batch)
        if self.way in ("reentrant", "recomputed"):
            return checkpoint(self.rest, hidden, use_reentrant=self.way == "reentrant").square().mean()
        return self.rest(hidden).square().mean()

    def training_step(self, batch, index):
        if self.automatic_optimization:
            return None if self.way == "skips" and index == 0 else self.loss(batch)
        self.optimizers().zero_grad()
        self.optimizers().step(closure=lambda: self.manual_backward(self.loss(batch)))

    def train_dataloader(self):
        return DataLoader(torch.randn(12, 8, generator=torch.Generator().manual_seed(0)), 3)

    def configure_optimizers(self):
        return (torch.optim.Muon if "Muon" in self.way else torch.optim.SGD)(self.parameters(), lr=0.1)


class Attends(Layers):
    # For 4 heads of 5 positions and width 8: two products forward, and five in a backward that stores no scores.
    FLOPS = 2 * 2 * 64 + 7 * 2 * 4 * 5 * 5 * 8

    def loss(self, batch):
        query = self.first(batch)[:, None, None].repeat(1, 4, 5, 1)
        return nn.functional.scaled_dot_product_attention(query, query[:, :2], query[:, 2:], enable_gqa=True).mean()
