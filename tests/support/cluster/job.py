"""A user's script for a scheduler: `job.py STRATEGY KIND`. It works in the current folder.

In the step that a file `hold` names, each rank writes its process id, and waits until that file is gone.
After the step that a file `slow` names, a step takes three seconds.
"""

import os
import sys
import time
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from stoke_lightning.callbacks import Checkpoint
from tests.support.runs.checkpoints import PLUGINS


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 1))

    def on_train_start(self):
        if self.trainer.is_global_zero:
            with open("starts", "a") as file:
                print(self.global_step, file=file)

    def training_step(self, batch):
        if (hold := Path("hold")).exists() and self.global_step == int(hold.read_text()):
            Path(f"rank{self.global_rank}").write_text(str(os.getpid()))
            while hold.exists():
                time.sleep(0.05)
        if Path("slow").exists() and self.global_step > int(Path("slow").read_text()):
            time.sleep(3)
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


if __name__ == "__main__":
    L.seed_everything(0)
    model, loader = Model(), DataLoader(torch.randn(80, 8), 4, shuffle=True)
    trainer = L.Trainer(
        strategy=sys.argv[1],
        accelerator="cpu",
        num_nodes=2,
        devices=1,
        max_epochs=3,
        plugins=[PLUGINS[sys.argv[2]]()],
        callbacks=[Checkpoint("checkpoints", every_n_steps=7)],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, loader)
    torch.save(model.state_dict(), f"weights{trainer.global_rank}.pt")
