"""What is Horovod's own: its settings, that gradients go through it during backward, and its build command."""

import os
import sys
from contextlib import closing

import lightning as L
import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader

from stoke_lightning import StokeHorovodStrategy
from stoke_lightning.distributed.shared_memory import collectives_so_far
from tests.support import scripts
from tests.support.models.variations import ChannelsLast
from tests.support.oracle import Recipe, snapshot, train
from tests.support.ranks import RankGroup, rank
from tests.support.runs.settings import WINDOWS, rounding
from tests.support.training import DISTRIBUTED, Model, assert_matches, fit, make_trainer

NAME = "stoke_horovod"


class Watched(Model):
    """Notes, when backward reaches the first layer, how many tensors Horovod has been given."""

    def on_train_start(self):
        from horovod.torch import mpi_ops

        self.in_flight, self.collectives = [], []
        self.net.features.weight.register_hook(lambda _: self.in_flight.append(len(mpi_ops._handle_map)))

    def backward(self, loss):
        before = collectives_so_far()
        super().backward(loss)
        self.collectives.append(collectives_so_far() - before)


def watch(strategy, settings):
    import horovod.torch as hvd

    model = Watched(WINDOWS)
    make_trainer(strategy, None, WINDOWS, settings).fit(model)
    assert not hvd.is_initialized(), "its thread would keep a core busy"
    return snapshot(model.net), model.in_flight[3:6], model.collectives


@pytest.mark.parametrize("no_sync", [True, False])
def test_gradients_are_reduced_through_horovod_while_backward_runs(run, no_sync):
    states, in_flight, collectives = zip(*run(watch, NAME, {"no_sync": no_sync}), strict=True)
    assert_matches(train(WINDOWS), states)
    assert [count >= 5 for count in in_flight[0]] == [not no_sync, not no_sync, True]
    assert not any(collectives[0]), "none through torch"


def test_compression_sends_fp16(run):
    states, seen = zip(*run(rounding, NAME, {"compression": True}), strict=True)
    assert seen[0] == {"weights": False, "grads": True}
    assert_matches(train(Recipe()), states, "stoke_amp")


class Halved(Model):
    def training_step(self, batch):
        return super().training_step(batch) / 2


@pytest.mark.parametrize("no_sync", [True, False])
def test_sum_adds_the_ranks_gradients(run, no_sync):
    settings = {"op": "sum", "no_sync": no_sync}
    assert_matches(train(WINDOWS), run(fit, NAME, None, WINDOWS, model=Halved, settings=settings))


class Large(L.LightningModule):
    """Its fp16 gradient is 40,000 on each rank, so their sum overflows and their mean does not."""

    def __init__(self, recipe):
        super().__init__()
        self.net = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(self.net.weight)

    def training_step(self, batch):
        return 40_000 * self.net.weight.float().sum()

    def train_dataloader(self):
        return DataLoader([0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


def test_the_predivide_factor_decides_what_is_added_up(run):
    results = {
        factor: run(fit, NAME, "16-true", model=Large, settings={"gradient_predivide_factor": factor}, max_epochs=1)
        for factor in (None, 4, 1)
    }
    assert [states[0]["weight"].item() for states in results.values()] == [-4, -4, -torch.inf]


def test_a_second_fit_after_both_tuned_values_were_fixed():
    """Horovod crashes a process in which it starts again then, so these ranks are not shared with other tests."""
    os.environ.update(HOROVOD_CYCLE_TIME="2", HOROVOD_FUSION_THRESHOLD=str(2**20))
    with closing(RankGroup(2)) as group:
        for _ in range(2):
            assert_matches(train(Recipe()), group(fit, NAME))


def test_a_channels_last_gradient(run):
    expected = fit("stoke_single", model=ChannelsLast, limit_val_batches=0)
    for state in run(fit, NAME, model=ChannelsLast, limit_val_batches=0):
        torch.testing.assert_close(state, expected)


def test_loader_workers_start_from_a_fork_server():
    for wanted in (True, False):
        loader = StokeHorovodStrategy(use_fork_server=wanted).process_dataloader(DataLoader(range(4), num_workers=1))
        assert (
            (loader.multiprocessing_context.get_start_method() == "forkserver")
            if wanted
            else (loader.multiprocessing_context is None)
        )
        assert [int(row) for row in loader] == [0, 1, 2, 3]


class Counts(Model):
    def __init__(self):
        super().__init__()
        self.total = torchmetrics.SumMetric()

    def validation_step(self, batch):
        self.total.update(rank() + 1.0)
        self.log("total", self.total)
        self.log("mean", rank() + 1.0, sync_dist=True)


def metrics(strategy):
    trainer = make_trainer(strategy, "stoke_apex_o2", max_epochs=1)
    trainer.fit(Counts())
    return {name: float(value) for name, value in trainer.callback_metrics.items()}


@pytest.mark.parametrize("strategy", DISTRIBUTED)
def test_torchmetrics_and_sync_dist_cover_all_ranks(run, strategy):
    assert run(metrics, strategy) == [{"total": 3, "mean": 1.5}] * 2


def test_devices_must_match_what_horovodrun_started():
    sizes = {"RANK": 0, "SIZE": 4, "LOCAL_RANK": 0, "LOCAL_SIZE": 2, "CROSS_RANK": 0}
    os.environ.update({f"HOROVOD_{name}": str(value) for name, value in sizes.items()})
    os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"] = "127.0.0.1"
    with pytest.raises(ValueError, match=r"horovodrun started 4 ranks.*Pass devices=2, num_nodes=2"):
        make_trainer(NAME).fit(Model())


def test_the_build_command_names_what_is_missing(tmp_path):
    command = [sys.executable, "-m", "stoke_lightning.build_horovod", "--cache", tmp_path]
    done = scripts.run(*command, env={"CXX": "no-such-compiler"}, succeeds=False)
    assert done.stderr.strip().endswith("'no-such-compiler' was not found. Install g++ 10 or newer, or set CXX.")
    assert not list(tmp_path.iterdir())
