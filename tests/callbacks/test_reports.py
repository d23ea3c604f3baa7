"""ParameterCount and StatusReport."""

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

from stoke_lightning.callbacks import ParameterCount, StatusReport
from tests.support.logs import logged, printed
from tests.support.oracle import Recipe
from tests.support.training import STRATEGIES, Model, make_trainer


class Line(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 2)
        self.layer.bias.requires_grad_(False)

    def training_step(self, batch):
        return self.layer(batch).mean()

    def train_dataloader(self):
        return DataLoader(torch.ones(4, 32), 4)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def count(strategy, model, callback, precision=None, **arguments):
    with printed() as lines:
        make_trainer(strategy, precision, max_steps=1, callbacks=[callback], **arguments).fit(model())
    return callback.total, callback.trainable, lines


@pytest.mark.parametrize("strategy", ["ddp", *STRATEGIES])
def test_counts_describe_the_whole_model(run, strategy):
    first, *others = run(count, strategy, Line, ParameterCount())
    assert first == (66, 64, ["Parameters: 66 in all, 64 trainable"])
    assert all(other == (66, 64, []) for other in others)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_tied_weight_counts_once(run, strategy):
    total = 11 * 13 + (7 * 13 + 13) + 2 * 13 + (13 * 17 + 17) + (17 * 13 + 13) + 11
    assert run(count, strategy, Model, ParameterCount(), "stoke_apex_o2")[0][:2] == (total, total - 17)


@pytest.mark.parametrize(
    ("unit", "text"),
    [("Thousands", "0.066 thousand"), ("million", "6.6e-05 million"), ("trillion", "6.6e-11 trillion")],
)
def test_units(unit, text):
    assert count("stoke_single", Line, ParameterCount(unit))[2][0].startswith(f"Parameters: {text} in all")


def test_the_table_and_the_log(tmp_path):
    logger = CSVLogger(tmp_path)
    assert count("stoke_single", Line, ParameterCount(table=True), "stoke_apex_o2", logger=logger)[2][:3] == [
        "Name          Shape    Device  Type     Trainable",
        "layer.weight  (2, 32)  cpu     float16  yes",
        "layer.bias    (2,)     cpu     float32  no",  # a frozen weight keeps its type
    ]
    assert [logged(logger.log_dir, f"parameters/{key}") for key in ("total", "trainable")] == [{0: 66}, {0: 64}]


def status(strategy, precision, folder):
    recipe, logger = Recipe(batches=7, accumulate=3, clip=0.5), CSVLogger(folder, version=0)
    callback = StatusReport()
    with printed() as lines:
        make_trainer(strategy, precision, recipe, callbacks=[callback], logger=logger).fit(Model(recipe))
    return callback.status, lines, logger.log_dir


def test_status_report(run, tmp_path):
    (found, lines, folder), (other, silent, _) = run(status, "stoke_oss_sddp", "stoke_apex", tmp_path)
    assert (other, silent) == (found, [])
    assert [" ".join(line.split()) for line in lines] == [
        *("Run status", "strategy stoke_oss_sddp", "backend gloo", "device cpu", "precision stoke_apex_o1"),
        *("wrap order cast, optimizer, model", "world size 2", "batch size 6", "accumulation 3"),
        *("effective batch size 36", "clipping 2-norm at 0.5"),
        *("Training ended", "backward steps 14", "optimizer steps 6", "skipped steps 0"),
    ]
    assert logged(folder, "status/effective_batch_size") == {0: 36}
    assert logged(folder, "status/optimizer_steps") == {5: 6}


def test_status_report_without_any_stoke_name(tmp_path):
    found, _, _ = status("auto", None, tmp_path)
    assert (found["effective_batch_size"], found["backward_steps"], found["optimizer_steps"]) == (36, 14, 6)
