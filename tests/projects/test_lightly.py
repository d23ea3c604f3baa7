"""lightly's own modules, losses and heads. It ships a whole model only for SimCLR; the others are made of its parts."""

import copy
import os

import pytest
import pytorch_lightning as pl
import torch
from lightly.cli._cli_simclr import _SimCLR
from lightly.embedding import SelfSupervisedEmbedding
from lightly.loss import DINOLoss, NTXentLoss
from lightly.models import ResNetGenerator, utils
from lightly.models.modules import DINOProjectionHead, MoCoProjectionHead
from lightly.utils.benchmarking import BenchmarkModule
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader

from tests.support.oracle import between, snapshot
from tests.support.ranks import rank, world_size
from tests.support.training import assert_matches

STRATEGIES = ["stoke_ddp", "stoke_oss_sddp", "stoke_fsdp"]
WIDTH = 32


def backbone():
    torch.manual_seed(0)
    layers = list(ResNetGenerator("resnet-9", width=WIDTH / 512).children())[:-1]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1))


def batches(sizes, whole=False):
    """Three global batches of 8 images, with a view for each size, or with no list of views if there is one."""
    generator, mine = torch.Generator().manual_seed(1), slice(None) if whole else slice(rank(), None, world_size())
    made = []
    for _ in range(3):
        images, labels = torch.randn(8, 3, 16, 16, generator=generator), torch.arange(8) % 3
        views = [(images + torch.randn(images.shape, generator=generator) / 3)[mine, :, :n, :n] for n in sizes]
        made.append((views if len(views) > 1 else views[0], labels[mine], ["image.png"] * len(views[0])))
    return DataLoader(made, batch_size=None)


def trainer_config(strategy, precision=None):
    settings = {"strategy": strategy, "precision": precision, "accelerator": "cpu", "devices": world_size()}
    settings |= {"max_epochs": 2, "sync_batchnorm": world_size() > 1, "use_distributed_sampler": False}
    return settings | {"logger": False, "enable_progress_bar": False}


class MoCo(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Sequential(backbone(), nn.Flatten(), MoCoProjectionHead(WIDTH, WIDTH, 16))
        self.key = copy.deepcopy(self.query)
        utils.deactivate_requires_grad(self.key)

    def forward(self, first, second):
        utils.update_momentum(self.query, self.key, m=0.9)
        second, order = utils.batch_shuffle(second, distributed=world_size() > 1)
        return self.query(first), utils.batch_unshuffle(self.key(second), order, distributed=world_size() > 1)


def embed(strategy, method, folder, precision=None):
    """By `train_embedding`, which the command `lightly-ssl-train` calls."""
    model = _SimCLR(backbone(), WIDTH, 16) if method == "simclr" else MoCo()
    loss = NTXentLoss(memory_bank_size=0 if method == "simclr" else (32, 16), gather_distributed=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3)
    module = SelfSupervisedEmbedding(model, loss, optimizer, batches([16, 16]), scheduler)
    start = snapshot(module)
    saving = OmegaConf.create({"save_last": True, "save_top_k": 1, "monitor": None, "dirpath": str(folder / strategy)})
    module.train_embedding(
        OmegaConf.create(trainer_config(strategy, precision)), saving, OmegaConf.create({"max_depth": 2})
    )
    saved = torch.load(os.path.join(folder, strategy, "last.ckpt"), weights_only=True)["state_dict"]
    torch.testing.assert_close(saved, snapshot(module), rtol=0, atol=0)
    return start, snapshot(module)


@pytest.mark.parametrize("method", ["simclr", "moco"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_train_embedding(run, strategy, method, tmp_path):
    reference = between(*embed("auto", method, tmp_path))
    assert_matches(reference, [end for _, end in run(embed, strategy, method, tmp_path)])


class DINO(BenchmarkModule):
    """Its base validates by nearest neighbours: it calls the backbone in a hook, and gathers the predictions."""

    def __init__(self):
        super().__init__(batches([16], whole=True), num_classes=3, knn_k=3)
        self.backbone, self.teacher = backbone(), backbone()
        self.head, self.teacher_head = (DINOProjectionHead(WIDTH, 24, 8, 20, freeze_last_layer=1) for _ in range(2))
        for module in (self.teacher, self.teacher_head):
            utils.deactivate_requires_grad(module)
        self.loss = DINOLoss(20, warmup_teacher_temp=0.2, teacher_temp=0.3, warmup_teacher_temp_epochs=2)

    def training_step(self, batch):
        utils.update_momentum(self.backbone, self.teacher, m=0.9)
        utils.update_momentum(self.head, self.teacher_head, m=0.9)
        targets = [self.teacher_head(self.teacher(view).flatten(1)) for view in batch[0][:2]]
        return self.loss(
            targets, [self.head(self.backbone(view).flatten(1)) for view in batch[0]], epoch=self.current_epoch
        )

    def on_after_backward(self):
        self.head.cancel_last_layer_gradients(self.current_epoch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4, momentum=0.9, weight_decay=1e-2)


def distil(strategy, precision=None):
    module = DINO()
    start = snapshot(module)
    trainer = pl.Trainer(**trainer_config(strategy, precision), enable_checkpointing=False)
    trainer.fit(module, batches([16, 16, 12]), batches([16]))
    return start, snapshot(module), trainer.callback_metrics["kNN_accuracy"].item()


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_dino(run, strategy):
    start, end, accuracy = distil("auto")
    results = run(distil, strategy)
    assert_matches(between(start, end), [result[1] for result in results])
    assert [result[2] for result in results] == pytest.approx([accuracy] * 2)
