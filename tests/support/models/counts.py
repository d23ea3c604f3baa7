"""A module that notes and logs what it evaluates."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MeanMetric


class Counts(L.LightningModule):
    """Its layers give back their input, as long as their weights are gathered rightly."""

    def __init__(self, sizes, rows=2):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(2)))
        for layer in self.layers:
            nn.init.eye_(layer.weight)
        self.means = nn.ModuleList(MeanMetric() for _ in sizes)
        self.values, self.sizes, self.rows = CatMetric(), sizes, rows

    def forward(self, values):
        return self.layers(values[:, None].expand(-1, 3)).mean(1)

    def training_step(self, batch):
        return self(batch).mean()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        values = self(batch)
        self.means[dataloader_idx].update(values)
        self.values.update(values)
        self.log("metric", self.means[dataloader_idx])
        self.log("mean", values.mean(), sync_dist=True, on_step=True, on_epoch=True)
        self.log("plain", values.mean())
        self.log("count", float(len(values)), reduce_fx="sum", sync_dist=True)
        self.log("least", values.min(), reduce_fx="min", sync_dist=True)

    def on_validation_epoch_end(self):
        self.all_values = sorted(self.values.compute().reshape(-1).tolist())
        self.values.reset()
        self.log("total", float(len(self.all_values)), reduce_fx="sum")

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self(batch).tolist()

    def train_dataloader(self):
        return DataLoader(torch.ones(4), 1)

    def val_dataloader(self):
        return [DataLoader(torch.arange(size) + 10.0 * i, batch_size=self.rows) for i, size in enumerate(self.sizes)]

    test_dataloader = predict_dataloader = val_dataloader

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)
