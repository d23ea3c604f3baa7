"""The callbacks give the numbers that they give in plain PyTorch, or are refused."""

import csv
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.loggers import CSVLogger

from stoke_lightning import callbacks as c
from tests.support.logs import logged, printed
from tests.support.oracle import Net, Recipe, global_batches, loss_of, snapshot, train
from tests.support.runs.xla import xla_trainer
from tests.support.training import Model, assert_matches, make_trainer

RECIPE = Recipe(batches=3)


def _reporting(devices, folder):
    ema, count, status = c.WeightEMA(0.9), c.ParameterCount(), c.StatusReport()
    six = [c.SyncedLoss(), c.EMALoss(), ema, c.CheckpointExtras({"data": 3}), count, status]
    module, path, extras = Model(RECIPE), folder / f"{devices}.ckpt", c.CheckpointExtras({})
    trainer = xla_trainer(devices, None, RECIPE, callbacks=six, logger=CSVLogger(folder, str(devices)))
    trainer.log_every_n_steps = 1
    with printed():
        trainer.fit(module)
    trainer.save_checkpoint(path)
    loading = xla_trainer(devices, callbacks=[c.WeightEMA(0.9), extras])
    (validated,) = loading.validate(Model(seed=5), ckpt_path=path, verbose=False)
    averaged = {key.removeprefix("net."): value for key, value in ema.averaged_state_dict(module).items()}
    found = {"live": snapshot(module.net), "averaged": averaged, "total": count.total, "extras": extras.loaded}
    return found | {"logs": trainer.log_dir} | status.status | validated


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`.*EMALoss")
def test_the_six_reporting_callbacks(xla, tmp_path):
    reference, net = train(RECIPE), Net()
    running, average = [reference.losses[0]], reference.weights[0]
    for loss, weights in zip(reference.losses[1:], reference.weights[1:], strict=True):
        running.append(0.1 * loss + 0.9 * running[-1])
        average = {key: 0.9 * value + 0.1 * weights[key] for key, value in average.items()}
    net.load_state_dict(average)
    val_loss = pytest.approx(loss_of(net, global_batches(1)[0]).item(), rel=1e-5)
    for found in xla(_reporting, tmp_path):
        assert_matches(reference, [found["live"]])
        torch.testing.assert_close(found["averaged"], average)
        assert found["val_loss"] == val_loss
        assert logged(found["logs"], "val_loss")[5] == val_loss
        assert list(logged(found["logs"], "synced_loss").values()) == pytest.approx(reference.losses, rel=1e-5)
        assert list(logged(found["logs"], "ema_loss").values()) == pytest.approx(running, rel=1e-5)
        assert found["total"] == sum(param.numel() for param in net.parameters())
        assert found["extras"] == {"data": 3}
        status = {"strategy": "stoke_xla", "device": "xla", "effective_batch_size": 12, "optimizer_steps": 6}
        assert {key: found[key] for key in status} == status


def _watching(devices, folder):
    """On `stoke_single` for `devices=0`."""
    folder, recipe, rate = folder / str(devices), Recipe(batches=3, epochs=1), c.RateProfiler(warmup_batches=1)
    callbacks = [
        *(c.CheckLoss(), c.ComputeNorm(), c.Listener("net.head"), c.LogOptimizerParamGroup("lr"), rate),
        *(c.Sparsity(0.5, params="net.hidden.0.weight"), c.LogSparsity(), c.SelectiveGrad("net.hidden.2.weight")),
        c.Checkpoint(folder / "saved"),
    ]
    arguments = {"logger": CSVLogger(folder), "log_every_n_steps": 1, "limit_val_batches": 0}
    arguments |= {"callbacks": callbacks, "enable_checkpointing": True}
    module = Model(recipe)
    trainer = (xla_trainer if devices else make_trainer)(devices or "stoke_single", None, recipe, **arguments)
    with printed():
        trainer.fit(module)
    rows = csv.DictReader(Path(trainer.log_dir, "metrics.csv").read_text().splitlines())
    logs = {(row["step"], key): float(value) for row in rows for key, value in row.items() if value}
    return snapshot(module.net), logs


def test_watching_and_masking_callbacks_agree_with_stoke_single(xla, tmp_path):
    wanted_state, wanted = _watching(0, tmp_path)
    ((state, logs),) = xla(_watching, tmp_path, devices=[2])
    torch.testing.assert_close(state, wanted_state)
    rates = {key for key in wanted if "sec" in key[1] or "rate" in key[1]}
    assert rates and all(logs[key] > 0 for key in rates)
    assert {key: logs[key] for key in wanted.keys() - rates} == pytest.approx(
        {key: wanted[key] for key in wanted.keys() - rates}, rel=1e-4, abs=1e-6
    )


def _refusals(devices):
    for callback, nearest in [
        (c.WeightCompression(), "stoke_ddp"),
        (c.FlopUtilization(), "RateProfiler"),
        (c.OpProfiler(), "XLAProfiler"),
        (WeightAveraging(), "WeightEMA"),
        (StochasticWeightAveraging(0.1), "WeightEMA"),
    ]:
        with pytest.raises(ValueError, match=f"{type(callback).__name__} cannot run under 'stoke_xla'.*{nearest}"):
            xla_trainer(devices, callbacks=[callback]).fit(Model())
    with pytest.raises(ValueError, match="WeightCompression cannot run under 'stoke_xla'"):
        xla_trainer(devices, callbacks=[c.WeightCompression()]).validate(Model())


def test_refused_callbacks(xla):
    xla(_refusals)
