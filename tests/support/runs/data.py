"""A module that notes the samples that it is given, and runs of it."""

import random
import warnings

import lightning as L
import torch

from tests.support.training import make_trainer


class Notes(L.LightningModule):
    def __init__(self):
        super().__init__()
        random.seed(0)
        torch.manual_seed(0)
        self.layer, self.epochs, self.validated = torch.nn.Linear(1, 3), {}, []

    def training_step(self, batch):
        self.epochs.setdefault(self.current_epoch, []).append(batch.tolist())
        return self.layer(batch[:, None] / 50).square().mean()

    def validation_step(self, batch):
        self.validated += batch.tolist()

    def predict_step(self, batch):
        return batch.tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


def fit(strategy, make_loader, *, validate=False, source=None, save=None, **arguments):
    """The module after two epochs. A warning that a resume is inexact is an error."""
    module = Notes()
    trainer = make_trainer(strategy, **{"use_distributed_sampler": True, "num_sanity_val_steps": 0} | arguments)
    loader = make_loader()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(repeat or miss|shortest)")
        trainer.fit(module, loader, loader if validate else None, ckpt_path=source)
    if save is not None:
        trainer.save_checkpoint(save)
    return {"epochs": module.epochs, "validated": module.validated, "weights": module.layer.weight.tolist()}


def joined(shares):
    """The global batches, each sorted, from each rank's batches. The ranks must have equally many."""
    return [sorted(flat(parts)) for parts in zip(*shares, strict=True)]


def global_batches(results, epoch):
    return joined([result["epochs"].get(epoch, []) for result in results])


def flat(batches):
    return [sample for batch in batches for sample in batch]
