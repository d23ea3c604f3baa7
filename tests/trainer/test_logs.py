"""`self.log` on ranks that do not log alike."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torchmetrics import MeanMetric

from tests.support.logs import logged
from tests.support.operations import CountsOperations
from tests.support.oracle import Recipe
from tests.support.ranks import rank
from tests.support.training import DISTRIBUTED, Model, fit, make_trainer

HOOKS = ("on_train_batch_start", "on_before_backward", "on_train_batch_end", "on_train_epoch_start")
HOOKS += ("on_train_epoch_end", "on_validation_batch_end", "on_validation_epoch_end")
# What each rank logs, in order, and the right results.
CASES = {
    "another order": ([{"a": 1, "b": 10}, {"b": 30, "a": 3}], {"a": 2, "b": 20}),
    "one key less": ([{"a": 1, "b": 10}, {"b": 30}], {"a": 1, "b": 20}),
    "rank 0 alone": ([{"a": 1}, {}], {"a": 1}),
    "rank 1 alone": ([{}, {"a": 3}], {"a": 3}),
}


def log_in_every_hook(strategy, case):
    def hook(name):
        def log(self, trainer, module, *_):
            for key, value in CASES[case][0][rank()].items():
                per_batch = {"on_step": True, "on_epoch": True} if "epoch" not in name else {}
                module.log(f"{name}/{key}", float(value), sync_dist=True, **per_batch)

        return log

    logs = type("Logs", (L.Callback,), {name: hook(name) for name in HOOKS})()
    trainer = make_trainer(strategy, None, Recipe(batches=2), callbacks=[logs])
    trainer.fit(Model(Recipe(batches=2)))
    return {name: float(value) for name, value in trainer.callback_metrics.items() if "/" in name}


@pytest.mark.parametrize(
    ("strategy", "case"), [*(("stoke_ddp", case) for case in CASES), *((s, "one key less") for s in DISTRIBUTED[1:])]
)
def test_each_key_is_reduced_over_the_ranks_that_logged_it(run, strategy, case):
    right = CASES[case][1]
    for metrics in run(log_in_every_hook, strategy, case):
        assert {f"{hook}/{key}" for hook in HOOKS for key in right} <= metrics.keys()
        assert metrics == {name: right[name.split("/")[1][0]] for name in metrics}


class Steps(Model):
    def training_step(self, batch):
        value = float(self.global_step * 10 + rank())
        for name in ("mean", "sum", "max", "min")[:: 1 - 2 * rank()]:
            self.log(name, torch.tensor(value, dtype=torch.float64), sync_dist=True, reduce_fx=name)
        self.log("own", value)
        if rank() == 0:
            self.log("first", value, sync_dist=True, rank_zero_only=True)
        if rank() == 1 and self.global_step % 2:
            self.log("rare", value, sync_dist=True)
        return super().training_step(batch)


def log_steps(strategy, folder):
    saver = ModelCheckpoint(folder, "{step}", monitor="rare", mode="max", every_n_train_steps=2)
    arguments = {"logger": CSVLogger(folder, "", ""), "log_every_n_steps": 1, "enable_checkpointing": True}
    fit(strategy, None, Recipe(batches=4, epochs=1), Steps, callbacks=[saver], **arguments)
    return float(saver.best_model_score)


def test_step_values_reach_the_logger_and_a_monitor(run, tmp_path):
    assert run(log_steps, "stoke_ddp", tmp_path) == [31, 31]
    for name, (first, stride) in {"mean": (0.5, 10), "sum": (1, 20), "max": (1, 10), "min": (0, 10)}.items():
        assert logged(tmp_path, name) == {step: first + stride * step for step in range(4)}
    assert logged(tmp_path, "own") == logged(tmp_path, "first") == logged(tmp_path, "min")
    assert logged(tmp_path, "rare").items() >= {(1, 11), (3, 31)}


class Monitored(Model):
    def __init__(self, recipe):
        super().__init__(recipe)
        self.metric = MeanMetric()

    def on_train_epoch_end(self):
        if rank() == 0:
            self.log("a", 1.0, sync_dist=True)
        self.log("b", [[10.0, 2.0], [1.0, 3.0]][rank()][self.current_epoch], sync_dist=True)
        self.metric.update(rank())
        self.log("m", self.metric.compute())

    def training_step(self, batch):
        if rank() == 1:
            self.log("lone", 100.0 - self.global_step, sync_dist=True)
        return super().training_step(batch)


def monitor(strategy, folder):
    savers = ModelCheckpoint(folder, "b", "b"), ModelCheckpoint(folder, "lone", "lone", every_n_train_steps=4)
    fit(strategy, None, None, Monitored, callbacks=[*savers], enable_checkpointing=True, limit_val_batches=0)
    return [float(saver.best_model_score) for saver in savers]


def test_a_rank_that_logs_less_monitors_the_values_of_all(run, tmp_path):
    assert run(monitor, "stoke_ddp", tmp_path) == [[2.5, 89], [2.5, 89]]


class ManyKeys(Model):
    def training_step(self, batch):
        loss = super().training_step(batch)
        self.log_dict({f"key{number}": loss for number in range(5)}, sync_dist=True, on_epoch=True)
        return loss


def operations(strategy, model):
    fit(strategy, None, Recipe(epochs=1), model, callbacks=[counter := CountsOperations()])
    return counter.per_batch[2:5]


def test_all_keys_of_a_step_share_one_collective_and_no_read(run):
    without, logging = (run(operations, "stoke_ddp", model)[0] for model in (Model, ManyKeys))
    assert (logging - without)[:, 0].tolist() == [1, 1, 1]
    assert logging[:, 1].tolist() == without[:, 1].tolist()
