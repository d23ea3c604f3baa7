import math

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

from stoke_lightning.callbacks import EMALoss, SyncedLoss
from tests.support.logs import logged, printed
from tests.support.operations import CountsOperations
from tests.support.oracle import Recipe, train
from tests.support.ranks import rank
from tests.support.training import DISTRIBUTED, STRATEGIES, Model, fit, make_trainer, pairs, tolerance


class Scripted(L.LightningModule):
    """Its loss is the batch."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        return {"loss": batch + 0 * self.weight, "aux": 10 * batch, "plain": 2.5}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class ScriptedManually(Scripted):
    automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(batch + 0 * self.weight)
        if index % 2:
            self.optimizers().step()


def report(strategy, callback, losses, precision=None, model=Scripted, **arguments):
    """`losses` has a list for each rank. Returns the printed lines and the callback's values."""
    trainer = make_trainer(strategy, precision, callbacks=[callback], **{"max_epochs": 1, **arguments})
    with printed() as lines:
        trainer.fit(model(), DataLoader(torch.tensor(losses[rank()], dtype=torch.float32), batch_size=None))
    return lines, callback.values


@pytest.mark.parametrize("precision", [None, "stoke_apex", "stoke_apex_o2"])
@pytest.mark.parametrize("strategy", ["ddp", *DISTRIBUTED])
def test_a_windows_loss_is_the_mean_over_ranks_and_is_printed_once(run, strategy, precision):
    results = run(report, strategy, SyncedLoss(), [[1, 3], [5, 7]], precision, accumulate_grad_batches=2)
    assert results == [(["Synced (step 1): loss = 4.0000"], {"loss": 4}), ([], {"loss": 4})]


def test_a_short_last_window_is_the_mean_of_its_batches():
    lines, _ = report("stoke_single", SyncedLoss(every_n=1), [[1, 3, 8]], accumulate_grad_batches=2)
    assert lines == ["Synced (step 1): loss = 2.0000", "Synced (step 2): loss = 8.0000"]


def test_batches_names_prefix_lines_and_ranks(run):
    callback = SyncedLoss(per="batch", every_n=1, names=["loss", "aux"], prefix="Mine", single_line=False, ranks=[1])
    first, second = run(report, "stoke_oss_sddp", callback, [[1, 3], [5, 7]], accumulate_grad_batches=2)
    assert first[0] == []
    assert second[0] == [
        f"[rank 1] Mine (batch {batch}): {name} = {value}.0000"
        for batch, name, value in [(1, "loss", 3), (1, "aux", 30), (2, "loss", 5), (2, "aux", 50)]
    ]


def test_one_line_on_all_ranks(run):
    results = run(report, "stoke_ddp", SyncedLoss(names=["aux", "plain"], ranks="ALL"), [[1], [2]])
    assert [lines for lines, _ in results] == [
        [f"[rank {index}] Synced (step 1): aux = 15.0000, plain = 2.5000"] for index in range(2)
    ]


def test_manual_optimization_reports_what_went_to_backward(run):
    results = run(report, "stoke_oss_sddp", SyncedLoss(), [[1, 3], [5, 7]], "stoke_amp", ScriptedManually)
    assert results[0][0] == ["Synced (step 1): loss = 4.0000"]


def test_a_missing_name_or_rank_is_an_error():
    with pytest.raises(KeyError, match=r"'typo'.*\['loss', 'aux', 'plain'\]"):
        report("stoke_single", SyncedLoss(names="typo"), [[1]])
    with pytest.raises(ValueError, match=r"ranks=\[3\]"):
        report("stoke_single", SyncedLoss(ranks=3), [[1]])


@pytest.mark.parametrize(
    ("callback", "losses", "expected"),
    [
        (EMALoss(every_n=1), [[2, 6, 0], [4, 20, 0]], [3, 4, 3.6]),
        (EMALoss(0.5, per="window", every_n=1), [[1, 3, 5, 7], [3, 5, 7, 9]], [3, 5]),
        (EMALoss(0.5, every_n=1), [[1, math.inf, 3, 5], [1, 1, 5, 5]], [1, math.inf, 3, 4]),
    ],
)
def test_the_running_average(run, callback, losses, expected):
    lines, _ = run(report, "stoke_oss_sddp", callback, losses, accumulate_grad_batches=2)[0]
    assert [float(line.split()[-1]) for line in lines] == expected


def test_reset_starts_the_average_again():
    callback = EMALoss()
    report("stoke_single", callback, [[8]])
    assert report("stoke_single", callback, [[18]])[1] == {"loss": 9}
    callback.reset()
    assert report("stoke_single", callback, [[18]])[1] == {"loss": 18}


def average_after_resume(strategy, path):
    trainer = make_trainer(strategy, max_epochs=1, callbacks=[EMALoss(ranks=[])])
    trainer.fit(Model())
    trainer.save_checkpoint(path)
    callback = EMALoss(ranks=[])
    make_trainer(strategy, callbacks=[callback]).fit(Model(), ckpt_path=path)
    return callback.values["loss"]


@pytest.mark.parametrize("strategy", ["ddp", *STRATEGIES])
def test_the_average_survives_a_resume(run, strategy, tmp_path):
    expected, *losses = train(Recipe()).losses
    for loss in losses:
        expected = 0.1 * loss + 0.9 * expected
    for found in run(average_after_resume, strategy, tmp_path / "a.ckpt"):
        assert found == pytest.approx(expected, rel=1e-5)


def log_losses(strategy, precision, folder):
    recipe, logger = Recipe(accumulate=2), CSVLogger(folder, version=0)
    callbacks = [SyncedLoss(), EMALoss(ranks=[])]
    trainer = make_trainer(strategy, precision, recipe, callbacks=callbacks, logger=logger, log_every_n_steps=2)
    trainer.fit(Model(recipe))
    return logger.log_dir, dict(trainer.progress_bar_metrics), float(trainer.callback_metrics["ema_loss"])


@pytest.mark.parametrize("precision", [None, "stoke_apex"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_losses_reach_loggers_the_bar_and_monitors(run, strategy, precision, tmp_path):
    folder, bar, monitored = run(log_losses, strategy, precision, tmp_path)[0]
    windows = torch.tensor(train(Recipe(accumulate=2)).losses).view(-1, 2).mean(1)
    # Every second step, and the end of each epoch.
    expected = {step: float(windows[step]) for step in (1, 2, 3, 5)}
    assert logged(folder, "synced_loss") == pytest.approx(expected, rel=tolerance(precision))
    assert bar == {"ema_loss": monitored} == {"ema_loss": logged(folder, "ema_loss")[5]}


def added_operations(strategy, precision):
    counts = []
    for callbacks in ([], [SyncedLoss(every_n=10), EMALoss(every_n=10)]):
        counter = CountsOperations()
        with printed():
            recipe = Recipe(batches=20, epochs=1)
            fit(strategy, precision, recipe, callbacks=[*callbacks, counter], enable_progress_bar=True)
        counts.append(counter.per_batch)
    return counts[1] - counts[0]


@pytest.mark.parametrize(("strategy", "precision"), pairs(DISTRIBUTED, ["stoke_apex"], also=[None]))
def test_no_collective_or_host_read_between_prints(run, strategy, precision):
    for added in run(added_operations, strategy, precision):
        for column in added.T:
            assert column.nonzero().flatten().tolist() == [9, 19]


@pytest.mark.parametrize("arguments", [{}, {"val_check_interval": 0.5}, {"check_val_every_n_epoch": 2}])
def test_a_monitor_sees_the_current_average(arguments, tmp_path):
    files, callback = ModelCheckpoint(tmp_path, monitor="ema_loss", save_top_k=-1), EMALoss(1, ranks=[])
    make_trainer("stoke_single", callbacks=[callback, files], enable_checkpointing=True, **arguments).fit(Model())
    losses = train(Recipe()).losses
    for path, score in files.best_k_models.items():
        assert float(score) == pytest.approx(losses[torch.load(path)["global_step"] - 1], rel=1e-4)
    assert files.best_k_models


class StepsUnevenly(ScriptedManually):
    def training_step(self, batch, index):
        self.manual_backward(batch + 0 * self.weight)
        for _ in range(1 if index == 0 else 2):
            self.optimizers().step()


def test_windows_are_counted_once_however_many_optimizers_step():
    lines, _ = report("stoke_single", SyncedLoss(every_n=2), [[1, 2, 3, 4]], model=StepsUnevenly)
    assert lines == ["Synced (step 3): loss = 2.0000", "Synced (step 7): loss = 4.0000"]


def test_lightnings_own_loss_scale_is_taken_out():
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=8))
    assert report("auto", SyncedLoss(), [[1, 3]], model=ScriptedManually, plugins=[plugin])[1] == {"loss": 2}
