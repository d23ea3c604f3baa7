"""Modules for the strategies that split a batch within one process."""

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric, MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score

from tests.support.models import tokens as weights
from tests.support.oracle import global_batches
from tests.support.runs.one_process import SHORT
from tests.support.training import Model

ROWS = [7, 1, 12, 2, 5]


def uneven_batches():
    return [[column[:rows] for column in batch] for rows, batch in zip(ROWS, global_batches(len(ROWS)), strict=True)]


class Uneven(Model):
    def train_dataloader(self):
        return DataLoader(uneven_batches(), None)

    val_dataloader = predict_dataloader = train_dataloader


class Tokens(weights.Tokens):
    """The even rows first, so that in some batches only one half has tokens."""

    as_weight = staticmethod(lambda count: count)

    def train_dataloader(self):
        batches = weights.masked_batches()
        return DataLoader([[torch.cat([column[::2], column[1::2]]) for column in batch] for batch in batches], None)

    def training_step(self, batch):
        output = super().training_step(batch)
        return {**output, "loss_weight": self.as_weight(output["loss_weight"])}


class Reports(Uneven):
    def __init__(self):
        super().__init__(SHORT)
        self.f1, self.mean = MulticlassF1Score(11), MeanMetric()
        self.scores = MetricCollection({"accuracy": MulticlassAccuracy(11), "val_f1": MulticlassF1Score(11)})
        self.rows = []

    def report(self, batch, stage):
        logits = self.net(*batch[:2])
        loss, odd = nn.functional.cross_entropy(logits, batch[2]), batch[0] % 2 == 1
        self.log(f"{stage}_loss", loss, on_step=True, on_epoch=True)
        self.log(f"{stage}_odd", logits[odd].mean().nan_to_num(), batch_size=odd.sum(), on_step=False, on_epoch=True)
        self.log(f"{stage}_rows", float(len(logits)), reduce_fx="sum", on_step=True, on_epoch=True)
        self.log_dict({f"{stage}_most": logits.max()}, reduce_fx=torch.max, on_step=True, on_epoch=True)
        self.log(f"{stage}_least", logits.min(), reduce_fx="min", on_step=True, on_epoch=True)
        return logits, loss

    def training_step(self, batch):
        logits, loss = self.report(batch, "train")
        self.f1(logits, batch[2])
        self.mean(loss)
        self.log_dict({"f1": self.f1, "mean": self.mean}, on_step=True, on_epoch=True)
        return {"loss": loss, "logits": logits.detach(), "right": (logits.argmax(1) == batch[2]).sum()}

    def validation_step(self, batch):
        self.scores.update(self.report(batch, "val")[0], batch[2])
        self.log_dict(self.scores)

    def on_train_batch_end(self, outputs, *_):
        self.rows.append((outputs, dict(self.trainer.callback_metrics)))
