"""What a user's config names. It is imported from the config's folder, as `models`."""

import os
import signal
import time

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regression(L.LightningModule):
    def __init__(self, lr: float = 0.1, width: int = 7, fault: str = "", note: str = ""):
        super().__init__()
        self.save_hyperparameters()
        middle = {"dropout": nn.Dropout(0.5), "batchnorm": nn.BatchNorm1d(width)}.get(fault, nn.Identity())
        self.net = nn.Sequential(nn.Linear(5, width), middle, nn.Tanh(), nn.Linear(width, 1))

    def on_before_optimizer_step(self, optimizer):
        """As a fault in the package's half precision would."""
        if self.trainer.precision != "32-true":
            for param in {"scale": self.parameters(), "bias": [self.net[0].bias]}.get(self.hparams.fault, ()):
                param.grad.mul_(1.05)

    def training_step(self, batch):
        (x, y), fault, strategy = batch, self.hparams.fault, getattr(self.trainer.strategy, "strategy_name", "")
        if fault == "bug":
            raise ValueError("a bug of the user's")
        if fault == "by_strategy":
            if strategy == "stoke_oss":
                raise torch.OutOfMemoryError("CUDA out of memory.")
            if strategy == "stoke_dp":
                os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hang":
            time.sleep(100)
        errors = (self.net(x) - y) ** 2
        if fault == "weighted":
            counts = x[:, 0] > -1
            return {"loss": errors[counts].mean(), "loss_weight": counts.sum()}
        return errors.sum() / 8 if fault == "sum" else errors.mean()

    def validation_step(self, batch):
        self.log("error", nn.functional.mse_loss(self.net(batch[0]), batch[1]))

    test_step = validation_step

    def predict_step(self, batch):
        print("predicted", len(self.net(batch[0])))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.9)


class Points(L.LightningDataModule):
    def __init__(self, batch_size: int = 8):
        super().__init__()
        x = torch.randn(48, 5, generator=torch.Generator().manual_seed(0))
        self.points, self.batch_size = TensorDataset(x, x.sum(1, keepdim=True).sin()), batch_size

    def train_dataloader(self):
        return DataLoader(self.points, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.points, batch_size=48)

    test_dataloader = predict_dataloader = val_dataloader
