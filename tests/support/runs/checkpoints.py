"""The run that wrote the kept checkpoints, and the ways to save one."""

import torch

from stoke_lightning import StokeCheckpointIO
from stoke_lightning.callbacks import CheckpointExtras, EMALoss, StatusReport, WeightEMA
from tests.support.oracle import Recipe, snapshot
from tests.support.scripts import ROOT
from tests.support.training import (
    Model,
    make_trainer,
)

RECIPE = Recipe("AdamW", batches=3, one_cycle=True)
FIXTURES = ROOT / "tests/checkpoint/fixtures"


def all_callbacks():
    extras = {"run": "a", "sizes": [1, 2.5, None, (True, {3})], "mask": torch.ones(2), "raw": b"\x00\xff"}
    return [WeightEMA(0.9), EMALoss(ranks=[]), CheckpointExtras(extras), StatusReport(ranks=[])]


def resume(strategy, precision, path, model=Model):
    module = model(RECIPE, seed=5)
    make_trainer(strategy, precision, RECIPE, callbacks=all_callbacks()).fit(module, ckpt_path=path)
    return snapshot(module.net)


def net_state(checkpoint):
    return {key.removeprefix("net."): value for key, value in checkpoint["state_dict"].items()}


PLUGINS = {
    "file": StokeCheckpointIO,
    "folder": lambda: StokeCheckpointIO("folder"),
    "asynchronous": lambda: StokeCheckpointIO("folder", asynchronous=True),
}
