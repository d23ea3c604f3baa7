"""Train a classifier on scikit-learn's handwritten digits, on two ranks.

The 1,797 images ship with scikit-learn; they come from E. Alpaydin and C. Kaynak, through the UCI repository.
Try other backends with, say, `--strategy stoke_ddp --precision stoke_bf16`.
"""

import argparse
import time

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from stoke_lightning.callbacks import EMALoss, ParameterCount, StatusReport


class Digits(L.LightningDataModule):
    """1,437 images to train on, and 360 held out."""

    def __init__(self, batch_size: int = 32):
        super().__init__()
        self.batch_size = batch_size

    def setup(self, stage):
        images, labels = load_digits(return_X_y=True)
        images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
        train, held_out = train_test_split(range(len(labels)), test_size=360, stratify=labels, random_state=0)
        self.train_set = TensorDataset(images[train], labels[train])
        self.held_out_set = TensorDataset(images[held_out], labels[held_out])

    def train_dataloader(self):
        return DataLoader(self.train_set, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.held_out_set, self.batch_size)


class Classifier(L.LightningModule):
    """An ordinary LightningModule: nothing in it knows about Stoke."""

    def __init__(self, width: int = 128, lr: float = 1e-2):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Linear(64, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 10)
        )
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def forward(self, images):
        return self.net(images)

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self(images), labels)

    def validation_step(self, batch):
        images, labels = batch
        self.accuracy.update(self(images), labels)
        self.log("accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", default="stoke_oss_sddp")
    parser.add_argument("--precision", default="stoke_apex")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--accelerator", help="by default CUDA if there is a GPU for each rank, else the CPU")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--out", default="runs", help="folder for logs and the checkpoint")
    args = parser.parse_args()

    L.seed_everything(0, verbose=False)
    L.pytorch.disable_possible_user_warnings()  # advice on loader workers, which data of this size does not need
    checkpoint = ModelCheckpoint(filename="digits")
    trainer = L.Trainer(
        strategy=args.strategy,
        precision=args.precision,
        accelerator=args.accelerator or ("cuda" if torch.cuda.device_count() >= args.devices else "cpu"),
        devices=args.devices,
        max_epochs=args.epochs,
        gradient_clip_val=1.0,
        callbacks=[ParameterCount(), StatusReport(), EMALoss(), TQDMProgressBar(), checkpoint],
        logger=CSVLogger(args.out, name="digits"),
        log_every_n_steps=20,
        enable_model_summary=False,
    )
    started = time.perf_counter()
    trainer.fit(Classifier(), Digits())
    if trainer.is_global_zero:
        accuracy = trainer.callback_metrics["accuracy"]
        print(f"Held-out accuracy: {accuracy:.1%} after {time.perf_counter() - started:.0f} s")
        print(f"Checkpoint: {checkpoint.best_model_path}")


if __name__ == "__main__":
    main()
