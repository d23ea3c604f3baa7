"""A resumed run also logs, decides and loads its data as the run that was never stopped."""

import os
import shutil

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MaxMetric, MeanMetric, MetricCollection, SumMetric
from torchmetrics.classification import BinaryPrecision, BinaryRecall

from stoke_lightning.callbacks import ValidationCallback
from tests.support.oracle import snapshot
from tests.support.ranks import rank, world_size
from tests.support.training import assert_identical, make_trainer

SAMPLES, GLOBAL_BATCH = 24, 6


class Rows(L.pytorch.loggers.logger.DummyLogger):
    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, metrics))


class Everything(L.LightningModule):
    def __init__(self, seed, noisy=True):
        super().__init__()
        L.seed_everything(seed, verbose=False)
        noise = [nn.BatchNorm1d(5), nn.Dropout(0.2)] if noisy else []
        self.net, self.teacher = nn.Sequential(nn.Linear(3, 5), *noise, nn.Linear(5, 1)), nn.Buffer(torch.zeros(()))
        self.count, self.seen, self.val_mean, self.worst, self.by_hand = (
            SumMetric(),
            CatMetric(),
            MeanMetric(),
            MaxMetric(),
            SumMetric(),
        )
        self.scores = MetricCollection([BinaryPrecision(), BinaryRecall()])

    def train_dataloader(self):
        rows = torch.randn(SAMPLES, 3, generator=torch.Generator().manual_seed(self.current_epoch))
        return DataLoader(rows, GLOBAL_BATCH // world_size(), shuffle=True)

    def val_dataloader(self):
        return DataLoader(torch.arange(5.0) + self.current_epoch, 2)

    def on_train_start(self):
        self.worst.reset()  # of the sanity check
        self.by_hand.reset()

    def on_train_epoch_start(self):
        self.log("started", float(self.current_epoch), sync_dist=True)

    def training_step(self, batch):
        output = self.net(batch)[:, 0]
        loss = (output - batch.sum(1)).square().mean()
        self.count.update(len(batch))
        self.seen.update(batch[:, 0])
        self.scores.update(output > 0, batch[:, 0] > 0)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log("rows", float(len(batch)), on_step=False, on_epoch=True, reduce_fx="sum", sync_dist=True)
        self.log("largest", batch.max(), on_step=False, on_epoch=True, reduce_fx="max", sync_dist=True)
        self.log_dict({"count": self.count, **dict(self.scores.items(copy_state=False))}, on_step=False, on_epoch=True)
        return loss

    def on_train_batch_end(self, *_):
        if not self.trainer.fit_loop._should_accumulate():
            self.teacher += 1

    def validation_step(self, batch):
        self.val_mean.update(batch + (self.global_step - 3) ** 2)
        self.by_hand.update(batch.sum())
        self.log("val", self.val_mean)
        self.log("val_batch", batch.mean(), on_step=True, on_epoch=False)

    def on_validation_epoch_end(self):
        self.worst.update(self.val_mean.compute())
        self.log_dict({"worst": self.worst.compute(), "by_hand": self.by_hand.compute()}, sync_dist=True)

    def on_validation_end(self):
        self.by_hand.reset()

    def on_train_epoch_end(self):
        self.log("seen", self.seen.compute().sort()[0].sum(), sync_dist=True)
        self.seen.reset()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.4)
        return [optimizer], [{"scheduler": plateau, "monitor": "loss_epoch"}]


class Saves(ModelCheckpoint):
    """In every hook in which Lightning's own may, and before `ModelCheckpoint` has had its turn."""

    def __init__(self, folder):
        super().__init__(folder / "stops")
        self.folder, self.paths = folder, []

    def save(self, trainer, *_):
        if not trainer.sanity_checking:
            self.paths.append(path := self.folder / "stops" / str(len(self.paths)))
            trainer.save_checkpoint(path / "a.ckpt")
            if rank() == 0 and (self.folder / "best").exists():
                shutil.copytree(self.folder / "best", path / "best")

    on_train_batch_end = on_validation_end = on_train_epoch_end = save


SCHEDULES = {
    "by epoch": {},
    "within windows": {"accumulate_grad_batches": 2, "val_check_interval": 3, "check_val_every_n_epoch": None},
}


def fit(strategy, schedule, folder, source=None, saves=True, steps=-1):
    module, logger, saver = Everything(0 if source is None else 7), Rows(), Saves(folder)
    if not saves:
        saver.on_train_batch_end = saver.on_validation_end = saver.on_train_epoch_end = lambda *_: None
    stopper, best = (
        EarlyStopping("val", patience=3, strict=False),
        ModelCheckpoint(folder / "best", "{step}", "val", save_top_k=2),
    )
    arguments = {"reload_dataloaders_every_n_epochs": 2, "use_distributed_sampler": True, **SCHEDULES[schedule]}
    arguments |= {
        "max_epochs": 9,
        "max_steps": steps,
        "logger": logger,
        "log_every_n_steps": 1,
        "enable_checkpointing": True,
    }
    trainer = make_trainer(strategy, callbacks=[stopper, saver, best], **arguments)
    trainer.fit(module, ckpt_path=source)
    if steps > 0:
        trainer.save_checkpoint(folder / "last.ckpt")
    scheduler = trainer.lr_scheduler_configs[0].scheduler
    ranking = {os.path.basename(path): float(score) for path, score in best.best_k_models.items()}
    facts = (
        trainer.global_step,
        scheduler.state_dict(),
        stopper.state_dict(),
        ranking,
        sorted(path.name for path in folder.glob("best/*")),
    )
    return snapshot(module), facts, logger.rows, saver.paths


def stop_everywhere(strategy, schedule, folder, every):
    weights, facts, rows, paths = fit(strategy, schedule, folder)
    assert facts[2]["stopping_reason"] and facts[1]["_last_lr"] < [0.05], "it should stop early, and cut the rate"
    for path in paths[::every]:
        torch.distributed.barrier() if world_size() > 1 else None
        if rank() == 0:  # as the job left it
            shutil.rmtree(folder / "best", ignore_errors=True)
            shutil.copytree(path / "best", folder / "best") if (path / "best").exists() else None
        its_weights, its_facts, its_rows, _ = fit(strategy, schedule, folder, path / "a.ckpt", saves=False)
        assert its_facts == facts, path
        assert its_rows == rows[len(rows) - len(its_rows) :], path
        assert_identical(weights, its_weights)
    return len(paths)


pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory .* exists and is not empty")


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("strategy", "every"), [("stoke_single", 1), ("stoke_fsdp", 5)])
def test_a_run_stopped_at_any_batch_is_the_unbroken_run(run, strategy, every, schedule, tmp_path):
    assert run(stop_everywhere, strategy, schedule, tmp_path, every)[0] > 20


@pytest.mark.filterwarnings("ignore:.*could not find the monitored key")
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_run_ended_by_max_steps_goes_on_as_the_unbroken_run(schedule, tmp_path):
    """Lightning ends the epoch there, which logs its values so far and gives `ModelCheckpoint` one more turn."""
    weights, facts, rows, _ = fit("stoke_single", schedule, tmp_path / "whole", saves=False)
    for steps in range(1, facts[0]):
        fit("stoke_single", schedule, folder := tmp_path / str(steps), saves=False, steps=steps)
        its_weights, its_facts, its_rows, _ = fit("stoke_single", schedule, folder, folder / "last.ckpt", saves=False)
        assert (its_facts[:3], its_rows) == (facts[:3], rows[len(rows) - len(its_rows) :]), steps
        assert_identical(weights, its_weights)


def epoch_values(steps, source=None, target=None):
    module, strategy = Everything(0, noisy=False), "stoke_ddp" if world_size() > 1 else "stoke_single"
    trainer = make_trainer(strategy, max_epochs=1, max_steps=steps, use_distributed_sampler=True, limit_val_batches=0)
    trainer.fit(module, ckpt_path=source)
    if target:
        trainer.save_checkpoint(target)
    names = ("loss_epoch", "rows", "largest", "count", "seen", "BinaryRecall", "BinaryPrecision")
    return {name: float(trainer.callback_metrics[name]) for name in names}


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 2), (2, 1), (1, 2)])
def test_counts_and_means_stay_right_at_another_world_size(ranks, before, after, tmp_path):
    expected = epoch_values(-1)
    assert expected["rows"] == expected["count"] == SAMPLES
    ranks(before)(epoch_values, 3, target=tmp_path / "a.ckpt")
    for found in ranks(after)(epoch_values, -1, tmp_path / "a.ckpt"):
        assert found == pytest.approx(expected, rel=1e-5)


class LogsOtherwise(Everything):
    def log(self, *args, **kwargs):
        super().log(*args, **kwargs | {"prog_bar": True})


def test_the_resumed_job_may_log_with_other_arguments(tmp_path):
    expected = epoch_values(-1)
    epoch_values(2, target=tmp_path / "a.ckpt")
    trainer = make_trainer("stoke_single", max_epochs=1, use_distributed_sampler=True, limit_val_batches=0)
    trainer.fit(LogsOtherwise(0, noisy=False), ckpt_path=tmp_path / "a.ckpt")
    assert trainer.progress_bar_metrics["loss_epoch"] == expected["loss_epoch"]


class Counts(ValidationCallback):
    runs = 0

    def run_validation(self, trainer, pl_module):
        self.runs += 1


@pytest.mark.filterwarnings("ignore:You passed in a `val_dataloader` but have no `validation_step`")
def test_a_callbacks_own_validation_runs_once_in_an_epoch():
    module = Everything(0)
    module.validation_step = None
    make_trainer("stoke_single", callbacks=[counts := Counts()]).fit(module)
    assert counts.runs == 2
