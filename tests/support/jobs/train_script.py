"""A user's `train.py`: `train_script.py OUT STRATEGY PRECISION SETTINGS_AS_JSON`."""

import json
import os
import sys

import psutil
import torch

from stoke_lightning.callbacks import ParameterCount, SyncedLoss, WeightEMA
from tests.support.oracle import snapshot
from tests.support.training import OSS, Model, make_trainer


class Reports(Model):
    def setup(self, stage):
        os.environ["TEST_RANK"] = str(self.global_rank)

    def on_train_start(self):
        if self.trainer.is_global_zero:
            torch.save(type(self.trainer.strategy.cluster_environment).__name__, f"{sys.argv[1]}/cluster.pt")
        sockets = psutil.Process().net_connections("tcp")
        listening = [tuple(socket.laddr) for socket in sockets if socket.status == psutil.CONN_LISTEN]
        torch.save(listening, f"{sys.argv[1]}/listening{self.global_rank}.pt")


if __name__ == "__main__":
    os.environ["TEST_RANKS"] = "2"
    out, strategy, precision, settings = sys.argv[1:5]
    model, average, loss, count = Reports(), WeightEMA(0.5), SyncedLoss(), ParameterCount()
    nodes = int(os.environ.get("TEST_NODES", 1))
    arguments = {"callbacks": [average, loss, count], "num_nodes": nodes, "devices": 2 // nodes}
    trainer = make_trainer(strategy, precision, settings=json.loads(settings), **arguments)
    trainer.fit(model)
    if trainer.is_global_zero:
        torch.save(snapshot(model.net), f"{out}/weights.pt")
        torch.save((average.averaged_state_dict(model), loss.values, count.total), f"{out}/callbacks.pt")
    if "start_method" in settings and strategy in OSS:
        torch.save(trainer.validate(model, verbose=False), f"{out}/validated.pt")
