"""A program that imports our names before its Lightning: `one_lightning.py PACKAGE OTHER`."""

import importlib
import inspect
import json
import pickle
import sys

import torch

import stoke_lightning
from stoke_lightning import StokeApexPrecision, StokeFSDPStrategy, weight_norm
from stoke_lightning.callbacks import StokeCallback, ValidationCallback, WeightEMA
from tests.support.oracle import Net, Recipe, global_batches, loss_of, snapshot, train


class Steps(StokeCallback):
    def __init__(self, start: int = 0):
        super().__init__()
        self.count = start

    def on_after_optimizer_step(self, trainer, pl_module, optimizer, skipped):
        self.count += 1
        self.norm = weight_norm(pl_module).item()


class Unfinished(ValidationCallback):
    pass


PACKAGE, OTHER = sys.argv[1:3]
del sys.argv[1:]
assert not {"lightning", "pytorch_lightning"} & sys.modules.keys()
pl = importlib.import_module(PACKAGE)
LightningCLI = importlib.import_module(f"{PACKAGE}.cli").LightningCLI


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        return loss_of(self.net, batch)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(global_batches(6), batch_size=None)

    def configure_optimizers(self):
        return Recipe().make_optimizer(self.net)


QUIET = {"accelerator": "cpu", "devices": 1, "max_epochs": 2, "logger": False, "enable_checkpointing": False}
QUIET |= {"use_distributed_sampler": False, "enable_progress_bar": False, "enable_model_summary": False}
config = {
    "strategy": {"class_path": "stoke_lightning.StokeFSDPStrategy", "init_args": {"units": "Linear", "timeout": 60}},
    "precision": "stoke_apex_o0",
    "callbacks": [{"class_path": "__main__.Steps"}, {"class_path": "WeightEMA"}],
}
trainers = [
    pl.Trainer(strategy="stoke_oss_sddp", precision="stoke_apex_o0", callbacks=Steps(), **QUIET),
    pl.Trainer(strategy=StokeFSDPStrategy(), plugins=StokeApexPrecision("O0"), callbacks=[Steps()], **QUIET),
    LightningCLI(
        Model, run=False, save_config_callback=None, args=["--config", json.dumps({"trainer": config | QUIET})]
    ).trainer,
]
reference = train(Recipe())
for trainer in trainers:
    trainer.fit(model := Model())
    assert reference.error(snapshot(model.net)) < 1e-4
    steps = trainer.callbacks[0]
    assert steps.count == 12 and abs(steps.norm - weight_norm(model).item()) < 1e-4

assert isinstance(pl.Trainer(strategy="stoke_fsdp", **QUIET).strategy, StokeFSDPStrategy)
assert not isinstance(trainers[0].strategy, StokeFSDPStrategy)
assert issubclass(WeightEMA, pl.Callback) and isinstance(stoke_lightning.callbacks.WeightEMA(), WeightEMA)
assert "decay" in inspect.signature(WeightEMA).parameters and "Averages" in WeightEMA.__doc__
assert "norm_type" in inspect.signature(weight_norm).parameters
assert inspect.isabstract(Unfinished) and not inspect.isabstract(Steps)
assert all(isinstance(pickle.loads(pickle.dumps(cls())), cls) for cls in (WeightEMA, Steps))
assert OTHER not in sys.modules

# The other one may still come later.
late = importlib.import_module("lightning.pytorch" if OTHER == "lightning" else OTHER)
trainer = late.Trainer(strategy=StokeFSDPStrategy(), precision="stoke_bf16", callbacks=[Steps(3), WeightEMA()], **QUIET)
assert isinstance(trainer.strategy, late.strategies.Strategy) and isinstance(trainer.strategy, StokeFSDPStrategy)
assert all(isinstance(callback, late.Callback) for callback in trainer.callbacks)
print("all is well")
