"""The small language models under tensor and context parallelism."""

from typing import NamedTuple

import lightning as L
from torch.utils.data import DataLoader

from tests.support.models.decoders import GLOBAL_BATCH, PLANS, token_losses
from tests.support.oracle import snapshot
from tests.support.training import make_trainer


class Grid(NamedTuple):
    data: int = 1
    context: int = 1
    tensor: int = 1

    @property
    def size(self):
        return self.data * self.context * self.tensor

    def __str__(self):
        return "x".join(map(str, self))

    def settings(self, case):
        plan = {"tensor_plan": PLANS[case.net]} if case.net in PLANS and self.tensor > 1 else {}
        return (
            {"tensor_parallel": self.tensor, "context_parallel": self.context, **plan} if self.size > self.data else {}
        )


TENSOR, CONTEXT, BOTH = Grid(tensor=2), Grid(context=2), Grid(context=2, tensor=2)
DATA_TENSOR, DATA_CONTEXT = Grid(data=2, tensor=2), Grid(data=2, context=2)
MESHED = ["stoke_ddp", "stoke_fsdp"]


class LanguageModel(L.LightningModule):
    def __init__(self, case, grid):
        super().__init__()
        self.case, self.rows, self.net = case, GLOBAL_BATCH // grid.data, case.make_net()

    def training_step(self, batch):
        losses, count = token_losses(self.net, batch)
        return {"loss": losses.sum() / count, "loss_weight": count}

    def train_dataloader(self):
        return DataLoader(self.case.data(), self.rows)

    def configure_optimizers(self):
        return self.case.make_optimizer(self.net)


def trainer_on(strategy, grid, case, precision=None, settings=None, **arguments):
    defaults = {"max_epochs": 1, "accumulate_grad_batches": case.accumulate, "gradient_clip_val": case.clip}
    arguments = {**defaults, "use_distributed_sampler": True, **arguments}
    return make_trainer(strategy, precision, settings=grid.settings(case) | (settings or {}), **arguments)


def fit_on(strategy, grid, case, precision=None, settings=None, model=LanguageModel, ckpt_path=None, **arguments):
    module = model(case, grid)
    trainer_on(strategy, grid, case, precision, settings, **arguments).fit(module, ckpt_path=ckpt_path)
    return snapshot(module.net)
