"""`Checkpoint`, `KeepNCheckpoints`, `SaveCheckpointState` and `LoadCheckpointStates`."""

import os
from dataclasses import replace

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from stoke_lightning import StokeCheckpointIO
from stoke_lightning.callbacks import (
    Checkpoint,
    CheckpointExtras,
    KeepNCheckpoints,
    LoadCheckpointStates,
    SaveCheckpointState,
    WeightEMA,
)
from tests.support.oracle import Net, Recipe, snapshot, train
from tests.support.runs.checkpoints import net_state
from tests.support.training import Model, assert_identical, assert_matches, make_trainer

RECIPE = Recipe("AdamW")


def fit(*callbacks, strategy="stoke_single", model=None, ckpt_path=None, **arguments):
    trainer = make_trainer(strategy, callbacks=list(callbacks), enable_checkpointing=True, **arguments)
    trainer.fit(model or Model(RECIPE), ckpt_path=ckpt_path)
    return trainer


def names(folder):
    return sorted(name.removesuffix(".ckpt") for name in os.listdir(folder))


def restart_until_done(strategy, format, folder):
    for number, steps in enumerate((5, 10, 12)):
        model = Model(RECIPE, seed=number)
        callbacks = Checkpoint(folder, every_n_steps=2), KeepNCheckpoints(1), SaveCheckpointState(3)
        plugins = [StokeCheckpointIO(format, asynchronous=format == "folder")]
        fit(*callbacks, strategy=strategy, model=model, max_steps=steps, plugins=plugins)
    return snapshot(model.net)


@pytest.mark.parametrize("format", ["file", "folder"])
@pytest.mark.parametrize("strategy", ["stoke_single", "stoke_oss_sddp", "stoke_fsdp"])
def test_a_restarted_job_goes_on_and_prunes_only_its_own(run, strategy, format, tmp_path):
    assert_matches(train(RECIPE), run(restart_until_done, strategy, format, tmp_path))
    kept = ["checkpoint_10", "checkpoint_12", "checkpoint_5"]
    assert names(tmp_path) == [*kept, "model_of_checkpoint_10", "model_of_checkpoint_5"]
    part = StokeCheckpointIO().load_checkpoint(tmp_path / "model_of_checkpoint_5.ckpt")
    assert set(part) == {"state_dict", "stoke", "callbacks", "pytorch-lightning_version"}
    torch.testing.assert_close(net_state(part), train(RECIPE).weights[4], atol=1e-4, rtol=0)


def two_jobs(strategy, folder):
    for epochs in (1, 2):
        fit(Checkpoint(folder), strategy=strategy, model=(model := Model(RECIPE, seed=epochs - 1)), max_epochs=epochs)
    return snapshot(model.net)


@pytest.mark.parametrize("strategy", ["auto", "ddp"])
def test_it_works_under_lightnings_own_strategies(run, strategy, tmp_path):
    assert_matches(train(RECIPE), run(two_jobs, strategy, tmp_path))
    assert names(tmp_path) == ["checkpoint_12", "checkpoint_6"]


def test_names_step_zero_and_never_overwriting(tmp_path):
    def saver():
        return Checkpoint(tmp_path, every_n_steps="4", filename="a+{epoch}_{step:03d}", save_initial=True, resume=False)

    fit(saver(), accumulate_grad_batches=2)
    first = (tmp_path / "a+1_004.ckpt").read_bytes()
    fit(second := saver(), accumulate_grad_batches=2, max_steps=4)
    expected = ["a+0_000", "a+0_000-v1", "a+1_004", "a+1_004-v1", "a+2_006"]
    assert second.all_checkpoints() == [str(tmp_path / f"{name}.ckpt") for name in expected]
    assert second.latest_checkpoint() == str(tmp_path / "a+2_006.ckpt")
    assert (tmp_path / "a+1_004.ckpt").read_bytes() == first
    assert_identical(net_state(torch.load(tmp_path / "a+0_000.ckpt")), snapshot(Net()))


def test_the_default_folder_is_the_same_for_each_start(tmp_path):
    for epochs in (1, 2):
        trainer = fit(Checkpoint(), default_root_dir=tmp_path, logger=CSVLogger(tmp_path), max_epochs=epochs)
    assert trainer.ckpt_path == str(tmp_path / "checkpoints/checkpoint_6.ckpt")


def test_a_damaged_checkpoint_is_passed_over_with_a_warning(tmp_path):
    fit(Checkpoint(tmp_path, every_n_steps=2), max_steps=4)
    (tmp_path / "checkpoint_4.ckpt").write_bytes((tmp_path / "checkpoint_4.ckpt").read_bytes()[:999])
    with pytest.warns(UserWarning, match="checkpoint_4.ckpt is not a whole checkpoint: it is truncated"):
        trainer = fit(Checkpoint(tmp_path, every_n_steps=2), model=(model := Model(RECIPE, seed=5)))
    assert trainer.ckpt_path == str(tmp_path / "checkpoint_2.ckpt")
    assert_matches(train(RECIPE), [snapshot(model.net)])


@pytest.mark.filterwarnings("ignore:.*not a whole checkpoint")
def test_it_does_not_start_anew_when_all_are_damaged(tmp_path):
    (tmp_path / "checkpoint_4.ckpt").touch()
    with pytest.raises(ValueError, match=r"checkpoint_4.ckpt.*pass resume=False"):
        fit(Checkpoint(tmp_path))


def test_loading_loosely(tmp_path):
    def grown():
        model = Model(RECIPE)
        model.net.hidden.append(torch.nn.Linear(13, 13))
        return model

    fit(Checkpoint(tmp_path), max_epochs=1)
    with pytest.raises(RuntimeError, match="Missing key"):
        fit(Checkpoint(tmp_path), model=grown())
    with pytest.warns(UserWarning, match="is loaded in part"):
        trainer = fit(Checkpoint(tmp_path, strict=False), model=(model := grown()))
    state = trainer.optimizers[0].state
    assert [int(state[layer.weight]["step"]) for layer in (model.net.features, model.net.hidden[-1])] == [12, 6]
    assert model.strict_loading


def test_only_chosen_parts_are_loaded(tmp_path):
    fit(Checkpoint(tmp_path / "old"), WeightEMA(), CheckpointExtras({"a": 1}), SaveCheckpointState(2, "Model, extras"))
    start, expected = Net(), replace(RECIPE, epochs=1)
    start.load_state_dict(train(RECIPE).end)
    expected = train(expected, net=start)
    for name in ("checkpoint_12.ckpt", "model-extras_of_checkpoint_12.ckpt"):
        model, average, extras = Model(RECIPE, seed=5), WeightEMA(), CheckpointExtras({})
        callbacks = LoadCheckpointStates(["model", "extras"]), average, extras, ModelCheckpoint(save_top_k=0)
        trainer = fit(*callbacks, model=model, ckpt_path=tmp_path / "old" / name, max_epochs=1)
        assert (trainer.global_step, average.updates, extras.loaded) == (6, 6, {"a": 1})
        assert_matches(expected, [snapshot(model.net)])
    with pytest.raises(ValueError, match=r"has no \['optimizer'\]. Its parts are \['model', 'extras'\]"):
        fit(LoadCheckpointStates("optimizer"), Checkpoint(tmp_path), ckpt_path=tmp_path / "old" / name)


def test_the_optimizer_alone_leaves_the_weights(tmp_path):
    fit(Checkpoint(tmp_path / "old"))
    callbacks = LoadCheckpointStates("optimizer"), Checkpoint(tmp_path / "new", save_initial=True)
    fit(*callbacks, model=Model(RECIPE, seed=5), ckpt_path=tmp_path / "old/checkpoint_12.ckpt", max_steps=1)
    first = torch.load(tmp_path / "new/checkpoint_0.ckpt")
    assert_identical(net_state(first), snapshot(Net(seed=5)))
    assert first["optimizer_states"][0]["state"][0]["step"] == 12


def test_a_checkpoint_that_was_found_is_loaded_whole(tmp_path):
    for epochs in (1, 2):
        fit(LoadCheckpointStates(), Checkpoint(tmp_path), model=(model := Model(RECIPE)), max_epochs=epochs)
    assert_matches(train(RECIPE), [snapshot(model.net)])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        *[(lambda name=name: Checkpoint(filename=name), "{step}") for name in ("a", "{step", "a/{step}", "{step:x}")],
        (lambda: Checkpoint(filename="{epoch}{step}"), "between the fields"),
        (lambda: Checkpoint(every_n_steps=0), "every_n_steps=0"),
        (lambda: KeepNCheckpoints(0), "n=0"),
        (lambda: SaveCheckpointState(states="weights"), "'model', 'optimizer'"),
        (lambda: LoadCheckpointStates("data"), "Add 'progress'"),
        (lambda: fit(KeepNCheckpoints(), ModelCheckpoint(save_top_k=0)), "Add that callback"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(ValueError, match=message):
        make()
