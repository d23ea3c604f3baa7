"""Code that reads or writes parameters and gradients gives the weights and values of one plain process."""

import pytest
import torch
from lightning.pytorch import callbacks

from stoke_lightning import StokeCheckpointIO
from stoke_lightning.sharding import ledger
from tests.support.training import SHARDED, SHARDED_WEIGHTS, make_trainer
from tests.support.users.code import (
    USERS,
    AddsAPlainBackward,
    AssignsGradients,
    AveragesInACopy,
    AveragesInADict,
    CheckpointsABlockTwice,
    ClipsBeforeTheStep,
    ClipsWhileAccumulating,
    HooksItsGradients,
    KeepsTheLastGradient,
    LeavesParametersOut,
    ReadsOnOneRank,
    RenormalisesAnEmbedding,
    TriesOtherWeightsOnOneRank,
    in_one_process,
)
from tests.support.users.modules import PROBE, User, assert_as_in_one_process, fit_user


@pytest.mark.filterwarnings("ignore:.* parameters were unfrozen")
@pytest.mark.parametrize("kind", USERS)
@pytest.mark.parametrize("strategy", SHARDED)
def test_as_in_one_process(run, strategy, kind):
    assert_as_in_one_process(run(fit_user, strategy, kind), in_one_process(kind))


@pytest.mark.parametrize(
    "kind",
    [
        *(ClipsWhileAccumulating, AssignsGradients, AddsAPlainBackward, HooksItsGradients, RenormalisesAnEmbedding),
        *(LeavesParametersOut, CheckpointsABlockTwice, KeepsTheLastGradient),
    ],
)
@pytest.mark.parametrize("strategy", ["stoke_ddp", "stoke_horovod", "stoke_deepspeed"])
def test_where_every_rank_has_whole_gradients(run, strategy, kind):
    assert_as_in_one_process(run(fit_user, strategy, kind), in_one_process(kind))


def stop_and_resume(strategy, form, folder):
    saves = callbacks.ModelCheckpoint(folder, "first", save_on_train_epoch_end=True)
    plugins = [StokeCheckpointIO(form, asynchronous=form == "folder")]
    fit_user(strategy, AveragesInADict, max_epochs=1, callbacks=[saves], enable_checkpointing=True, plugins=plugins)
    return fit_user(strategy, AveragesInADict, ckpt_path=folder / "first.ckpt")


@pytest.mark.parametrize("form", ["file", "folder"])
def test_sharded_tensors_of_the_users_are_saved_whole(ranks, form, tmp_path):
    start, end, seen = in_one_process(AveragesInADict)
    average = {key: value for key, value in seen.items() if key[0] == "average"}
    results = [
        (*weights, {key: its[key] for key in average})
        for *weights, its in ranks(2)(stop_and_resume, "stoke_fsdp", form, tmp_path)
    ]
    assert_as_in_one_process(results, (start, end, average))


def keeping_nothing(strategy, kind):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ledger, "_MOST_KEPT_BYTES", 0)
        return fit_user(strategy, kind)


@pytest.mark.parametrize("kind", [ReadsOnOneRank, AveragesInACopy, TriesOtherWeightsOnOneRank])
def test_writes_too_large_to_keep_the_old_shards(ranks, kind):
    assert_as_in_one_process(ranks(2)(keeping_nothing, "stoke_fsdp", kind), in_one_process(kind))


@pytest.mark.parametrize("kind", [ClipsBeforeTheStep, ReadsOnOneRank])
def test_under_hybrid_sharding(ranks, kind):
    results = ranks(4)(fit_user, "stoke_fsdp", kind, settings={"shard_group_size": 2})
    assert_as_in_one_process(results, in_one_process(kind))


class Fails(AveragesInADict):
    def training_step(self, rows):
        loss = self.loss(rows)
        return loss if self.global_step < 3 else 1 / 0


def average_after_a_failure(strategy):
    with pytest.raises(ZeroDivisionError):
        make_trainer(strategy, num_sanity_val_steps=0).fit(module := Fails())
    return module.shadow


def test_what_the_user_has_kept_is_whole_after_an_error_on_all_ranks(ranks):
    torch.testing.assert_close(ranks(2)(average_after_a_failure, "stoke_fsdp"), [average_after_a_failure("auto")] * 2)


class HoldsBackARareGradient(LeavesParametersOut):
    arguments = {}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, rows):
        with self.optimizers().toggle_model(sync_grad=False):
            self.manual_backward(super().training_step(rows))
        self.optimizers().step()
        self.zero_grad()


@pytest.mark.parametrize("strategy", ["stoke_ddp", "stoke_fsdp"])
def test_a_gradient_that_only_the_step_reduces_and_only_some_ranks_have(run, strategy):
    kind = HoldsBackARareGradient
    assert_as_in_one_process(run(fit_user, strategy, kind, settings={"no_sync": True}), in_one_process(kind))


class UsesForwardMode(User):
    """Not among `USERS`, which also run on the simulated device. That has no forward mode."""

    def training_step(self, rows):
        return self.loss(rows) + torch.func.jvp(self.net, (PROBE,), (PROBE,))[1].square().mean() / 10


@pytest.mark.parametrize("strategy", SHARDED_WEIGHTS)
def test_forward_mode(run, strategy):
    assert_as_in_one_process(run(fit_user, strategy, UsesForwardMode), in_one_process(UsesForwardMode))
