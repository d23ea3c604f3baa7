"""The file is what one plain fp32 process would have saved, and anything resumes from it."""

import random
import sys
from dataclasses import replace

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from stoke_lightning import StokeCheckpointIO, folder_to_file
from stoke_lightning.callbacks import StatusReport
from tests.support import scripts
from tests.support.oracle import Recipe, global_batches, snapshot, train
from tests.support.ranks import rank
from tests.support.runs.checkpoints import FIXTURES, RECIPE, all_callbacks, net_state, resume
from tests.support.training import (
    SHARDED,
    STRATEGIES,
    Model,
    assert_identical,
    assert_matches,
    make_trainer,
    my_batches,
    pairs,
    tolerance,
)


def save_first_epoch(strategy, precision, folder, model=Model, format="file"):
    """Trains for two epochs. `epoch=0.ckpt` is written on the way, and `after.ckpt` when the module is plain again."""
    checkpoint = ModelCheckpoint(folder, filename="{epoch}", save_top_k=-1)
    arguments = {"callbacks": [*all_callbacks(), checkpoint], "enable_checkpointing": True}
    plugins = [StokeCheckpointIO("folder", asynchronous=True)] if format == "folder" else None
    trainer = make_trainer(strategy, precision, RECIPE, plugins=plugins, **arguments)
    module = model(RECIPE)
    trainer.fit(module)
    trainer.validate(module, verbose=False)
    trainer.save_checkpoint(folder / "after.ckpt")
    return snapshot(module.net)


@pytest.mark.parametrize(
    ("strategy", "precision"), pairs(STRATEGIES, [None, "stoke_apex_o2", "stoke_apex_o3"], also=["stoke_apex"])
)
def test_the_file_is_a_plain_fp32_checkpoint(run, strategy, precision, tmp_path):
    final = run(save_first_epoch, strategy, precision, tmp_path)[0]
    during, after = (torch.load(tmp_path / name, weights_only=True) for name in ("epoch=1.ckpt", "after.ckpt"))
    reference = train(RECIPE)
    assert_identical(final, net_state(during), net_state(after))
    assert_identical(during["optimizer_states"][0]["state"], after["optimizer_states"][0]["state"])
    assert_matches(reference, [final], precision)

    state, weights = during["optimizer_states"][0], during["state_dict"]
    assert state["param_groups"] == reference.optimizer["param_groups"]
    assert list(state["state"]) == sorted(reference.optimizer["state"])
    for index, name in enumerate(during["stoke"]["optimizer_parameters"][0]):
        found, expected = state["state"][index], reference.optimizer["state"][index]
        assert (found["step"], found["exp_avg"].dtype, found["exp_avg"].shape) == (
            6,
            torch.float32,
            weights[name].shape,
        )
        assert (found["exp_avg"] - expected["exp_avg"]).norm() < tolerance(precision) * expected["exp_avg"].norm()

    assert weights["net.head.weight"].data_ptr() == weights["net.embedding.weight"].data_ptr()
    assert all(value.untyped_storage().nbytes() == value.nbytes for value in weights.values())
    assert set(during) - {"stoke", "MixedPrecision"} == {
        *("epoch", "global_step", "pytorch-lightning_version", "state_dict", "loops"),
        *("callbacks", "optimizer_states", "lr_schedulers"),
    }


@pytest.mark.parametrize(
    ("strategy", "precision"), pairs(["ddp", *STRATEGIES], [None, "stoke_apex_o2"], also=["stoke_apex"])
)
def test_a_resumed_run_ends_bit_for_bit_as_the_uninterrupted_one(run, strategy, precision, tmp_path):
    whole = run(save_first_epoch, strategy, precision, tmp_path)
    assert_identical(*whole, *run(resume, strategy, precision, tmp_path / "epoch=0.ckpt"))


RING = [
    (2, "stoke_oss_sddp", "stoke_apex_o2"),
    (3, "stoke_oss", None),
    (1, "stoke_single", None),
    (2, "ddp", None),
    (3, "stoke_oss_sddp", None),
    (1, "auto", None),
    (2, "stoke_ddp", "stoke_amp"),
    (3, "stoke_fsdp", None),
    (2, "stoke_deepspeed_zero2", None),
    (3, "stoke_deepspeed_zero3", "stoke_deepspeed"),
    (2, "stoke_horovod", None),
    (3, "stoke_fairscale_fsdp", None),
    (1, "stoke_deepspeed_zero1", None),
    (2, "stoke_deepspeed", None),
]


@pytest.mark.parametrize("format", ["file", "folder"])
@pytest.mark.parametrize(("writer", "reader"), list(zip(RING, RING[1:] + RING[:1], strict=True)), ids=str)
def test_resuming_under_another_strategy_precision_and_world_size(ranks, writer, reader, format, tmp_path):
    ranks(writer[0])(save_first_epoch, *writer[1:], tmp_path, format=format)
    path = tmp_path / "epoch=0.ckpt"
    if format == "folder" and not reader[1].startswith("stoke"):
        folder_to_file(path, path := tmp_path / "file.ckpt")
    states = ranks(reader[0])(resume, *reader[1:], path)
    assert_matches(train(RECIPE), states, writer[2] or reader[2])


def resume_and_overwrite(strategy, path):
    def overwrite(trainer, *_):
        if trainer.is_global_zero:
            path.write_bytes(bytes(path.stat().st_size))
        trainer.strategy.barrier()

    model = Model(RECIPE, seed=5)
    callbacks = [*all_callbacks(), LambdaCallback(on_train_batch_end=overwrite)]
    make_trainer(strategy, None, RECIPE, callbacks=callbacks).fit(model, ckpt_path=path)
    return snapshot(model.net), callbacks[2].loaded["mask"].tolist()


def test_a_run_does_not_depend_on_the_file_that_it_resumed_from(run, tmp_path):
    whole = run(save_first_epoch, "stoke_fsdp", None, tmp_path)[0]
    for state, mask in run(resume_and_overwrite, "stoke_fsdp", tmp_path / "epoch=0.ckpt"):
        assert_identical(whole, state)
        assert mask == [1, 1]


class Noisy(Model):
    def __init__(self, recipe, seed=0):
        super().__init__(recipe, seed)
        self.net.hidden.append(nn.Dropout(0.3))
        for seed_with in (torch.manual_seed, random.seed, np.random.seed):
            seed_with(seed + rank())

    def training_step(self, batch):
        return super().training_step(batch) * random.random() * np.random.rand()

    def configure_optimizers(self):
        return self.recipe.make_optimizer(self.net)


def test_each_rank_resumes_its_own_random_state(run, tmp_path):
    whole = run(save_first_epoch, "stoke_oss_sddp", None, tmp_path, Noisy)
    assert_identical(*whole, *run(resume, "stoke_oss_sddp", None, tmp_path / "epoch=0.ckpt", Noisy))


class Reordered(Model):
    def configure_optimizers(self):
        configured = super().configure_optimizers()
        for group in configured["optimizer"].param_groups:
            group["params"].reverse()
        return configured


def test_moments_follow_parameter_names(run, tmp_path):
    run(save_first_epoch, "stoke_single", None, tmp_path)
    assert_matches(train(RECIPE), run(resume, "stoke_oss", None, tmp_path / "epoch=0.ckpt", Reordered))


class TrainsLess(Model):
    def configure_optimizers(self):
        self.net.head.bias.requires_grad_(False)
        return super().configure_optimizers()


def test_other_parameter_groups_are_refused_by_name(tmp_path):
    save_first_epoch("stoke_single", None, tmp_path)
    with pytest.raises(ValueError, match=r"group 0 differs.*only there: \['net.head.bias'\]"):
        resume("stoke_single", None, tmp_path / "epoch=0.ckpt", TrainsLess)


def test_the_loss_scale_and_counts_carry_over_to_another_precision(tmp_path):
    trainer = make_trainer("stoke_single", "stoke_amp", RECIPE, max_epochs=1)
    trainer.scaler.growth_interval = 2
    trainer.fit(Model(RECIPE))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    status = StatusReport(ranks=[])
    trainer = make_trainer("stoke_single", "stoke_apex_o2", RECIPE, callbacks=[status])
    trainer.fit(Model(replace(RECIPE, one_cycle=False)), ckpt_path=tmp_path / "a.ckpt")
    assert trainer.scaler.state_dict() == [{"scale": 2048, "clean_steps": 4}]
    assert (status.status["backward_steps"], status.status["optimizer_steps"]) == (6, 6)


def load_into_a_running_fit(strategy, path):
    def load(trainer, module):
        trainer.strategy.load_model_state_dict(torch.load(path))

    model = Model(RECIPE, seed=5)
    make_trainer(strategy, "stoke_apex_o2", RECIPE, callbacks=[LambdaCallback(on_train_end=load)]).fit(model)
    return snapshot(model.net)


@pytest.mark.parametrize("strategy", ["ddp", *STRATEGIES])
def test_loading_into_a_wrapped_module_refreshes_the_masters(run, strategy):
    path = FIXTURES / "version1.ckpt"
    assert_identical(net_state(torch.load(path)), *run(load_into_a_running_fit, strategy, path))


def test_it_loads_safely_without_this_package(run, tmp_path):
    run(save_first_epoch, "stoke_oss_sddp", "stoke_apex_o2", tmp_path)
    program = """
import random
import sys
sys.modules.update(stoke_lightning=None, lightning=None, fairscale=None)  # importing them now fails
import torch
section = torch.load("epoch=0.ckpt", weights_only=True)["stoke"]
print(sorted(section), section["version"], len(section["random_states"]), section["extras"]["sizes"])
"""
    assert scripts.run(sys.executable, "-c", program, cwd=tmp_path).stdout.strip() == (
        "['counts', 'ema_losses', 'extras', 'loss_scales', 'optimizer_parameters', 'position', 'random_states', "
        "'version', 'weight_ema'] 2 2 [1, 2.5, None, (True, {3})]"
    )
    loaded = Model.load_from_checkpoint(tmp_path / "after.ckpt", recipe=RECIPE, seed=5)
    assert_matches(train(RECIPE), [snapshot(loaded.net)], "stoke_apex_o2")


@pytest.mark.parametrize("name", ["version1.ckpt", "version2.ckpt", "version2-folder.ckpt"])
def test_each_format_version_resumes_whole(name):
    """`save_first_epoch("stoke_oss_sddp", "stoke_apex_o2", ...)` wrote them, on 2 ranks. Never write them again."""
    model, callbacks, seen = Model(RECIPE, seed=5), all_callbacks(), {}
    weights, loss, extras, status = callbacks

    def look(trainer, _):
        seen.update(updates=weights.updates, loss=loss.values["loss"], scaler=trainer.scaler.state_dict())

    trainer = make_trainer(
        "stoke_single", "stoke_amp", RECIPE, callbacks=[*callbacks, LambdaCallback(on_train_start=look)]
    )
    trainer.fit(model, ckpt_path=FIXTURES / name)
    reference = train(RECIPE)
    assert_matches(reference, [snapshot(model.net)], "stoke_apex_o2")
    first, second, third = reference.losses[:3]
    assert seen["loss"] == pytest.approx(0.81 * first + 0.09 * second + 0.1 * third, rel=1e-2)
    assert (seen["updates"], seen["scaler"]) == (3, [{"scale": 1024, "clean_steps": 3}])
    assert (extras.loaded["run"], status.status["optimizer_steps"]) == ("a", 6)


def test_a_newer_format_is_refused_with_the_files_name(tmp_path):
    checkpoint = torch.load(FIXTURES / "version1.ckpt")
    checkpoint["stoke"]["version"] = 99
    torch.save(checkpoint, tmp_path / "future.ckpt")
    with pytest.raises(ValueError, match=r"future.ckpt has format version 99.*Upgrade"):
        resume("stoke_single", None, tmp_path / "future.ckpt")


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_pickled_objects_load_only_when_the_user_opts_out(tmp_path):
    torch.save(torch.load(FIXTURES / "version1.ckpt") | {"object": Recipe()}, tmp_path / "a.ckpt")
    trainer = L.Trainer(strategy="stoke_single", accelerator="cpu", logger=False, enable_progress_bar=False)
    with pytest.raises(Exception, match="Weights only load failed"):
        trainer.validate(Model(), ckpt_path=tmp_path / "a.ckpt")
    assert trainer.validate(Model(), ckpt_path=tmp_path / "a.ckpt", weights_only=False)


class Renamed(Model):
    """The same network under another attribute, which adapts old checkpoints to itself."""

    def __init__(self, recipe, seed):
        super().__init__(recipe, seed)
        self.body = self._modules.pop("net")

    net = property(lambda self: self._modules["body"] if "body" in self._modules else self.__getattr__("net"))

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {f"body.{key}": value for key, value in net_state(checkpoint).items()}


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_renamed_parameters_take_the_state_in_order():
    model = Renamed(RECIPE, seed=5)
    with pytest.warns(UserWarning, match=r"state of \['net.*is loaded, in that order, for \['body"):
        make_trainer("stoke_single", recipe=RECIPE).fit(model, ckpt_path=FIXTURES / "version1.ckpt")
    assert_matches(train(RECIPE), [snapshot(model.body)], "stoke_apex_o2")


class ForgetsMoments(Model):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["optimizer_states"] = []


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_an_emptied_list_of_optimizer_states_gives_fresh_optimizers():
    trainer = make_trainer("stoke_single", recipe=RECIPE)
    trainer.fit(ForgetsMoments(RECIPE), ckpt_path=FIXTURES / "version1.ckpt")
    assert {int(entry["step"]) for entry in trainer.optimizers[0].state.values()} == {3}


def test_counts_go_on_from_a_stock_checkpoint(tmp_path):
    recipe, status = Recipe(accumulate=2), StatusReport(ranks=[])
    trainer = make_trainer("auto", recipe=recipe, max_epochs=1)
    trainer.fit(Model(recipe))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    for strategy in ("auto", "stoke_single"):
        make_trainer(strategy, recipe=recipe, callbacks=[status]).fit(Model(recipe), ckpt_path=tmp_path / "a.ckpt")
        assert (status.status["backward_steps"], status.status["optimizer_steps"]) == (12, 6)


def test_the_loss_scale_is_carried_to_and_from_lightnings_own_scaler(tmp_path):
    def stock():
        scaler = torch.amp.GradScaler("cpu", init_scale=64)
        return make_trainer("auto", plugins=[MixedPrecision("16-mixed", "cpu", scaler)], max_epochs=1)

    theirs, ours = stock(), make_trainer("stoke_single", "stoke_amp", max_epochs=2)
    theirs.fit(Model())
    theirs.save_checkpoint(tmp_path / "theirs.ckpt")
    ours.fit(Model(), ckpt_path=tmp_path / "theirs.ckpt")
    assert ours.scaler.state_dict() == [{"scale": 64, "clean_steps": 12}]
    ours.scaler.scale.fill_(32)
    ours.save_checkpoint(tmp_path / "ours.ckpt")
    theirs = stock()
    theirs.fit_loop.max_epochs = 3
    theirs.fit(Model(), ckpt_path=tmp_path / "ours.ckpt")
    assert (theirs.scaler.get_scale(), theirs.scaler.state_dict()["_growth_tracker"]) == (32, 18)


def test_lightnings_own_strategy_saves_fp32_state_after_an_o3_fit(tmp_path):
    save_first_epoch("auto", "stoke_apex_o3", tmp_path)
    assert torch.load(tmp_path / "after.ckpt")["optimizer_states"][0]["state"][0]["exp_avg"].dtype == torch.float32


@pytest.mark.parametrize("format", ["file", "folder"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_strategy_writes_back_exactly_what_it_has_read(run, strategy, format, tmp_path):
    """With the same content in and out, any strategy resumes any other."""
    source = FIXTURES / ("version2.ckpt" if format == "file" else "version2-folder.ckpt")
    run(load_and_save, strategy, source, tmp_path / "copy.ckpt", format)
    folder_to_file(tmp_path / "copy.ckpt", tmp_path / "found.ckpt")
    found, expected = torch.load(tmp_path / "found.ckpt"), torch.load(FIXTURES / "version2.ckpt")
    assert_identical(tensors_by_name(expected), tensors_by_name(found))
    for key in ("global_step", "lr_schedulers", "MixedPrecision"):
        assert found[key] == expected[key]
    for key in ("counts", "loss_scales", "ema_losses"):
        assert found["stoke"][key] == expected["stoke"][key]
    assert found["optimizer_states"][0]["param_groups"] == expected["optimizer_states"][0]["param_groups"]


def load_and_save(strategy, source, target, format):
    def save_and_stop(trainer, _):
        trainer.save_checkpoint(target)
        trainer.should_stop = True

    callbacks = [*all_callbacks(), LambdaCallback(on_train_start=save_and_stop)]
    trainer = make_trainer(strategy, "stoke_apex_o2", RECIPE, callbacks=callbacks, plugins=[StokeCheckpointIO(format)])
    trainer.fit(Model(RECIPE, seed=5), ckpt_path=source)


def tensors_by_name(checkpoint):
    section, state = checkpoint["stoke"], checkpoint["optimizer_states"][0]["state"]
    moments = {name: state[index] for index, name in enumerate(section["optimizer_parameters"][0])}
    return [checkpoint["state_dict"], moments, section["weight_ema"]["weights"], section["extras"]["mask"]]


class Twins(L.LightningModule):
    """Equal shapes, so that only a name tells the parameters apart."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(nn.Linear(7, 7, bias=False) for _ in range(4)))
        self.layers[3].weight = self.layers[0].weight

    def training_step(self, batch):
        return self.layers(batch[1]).square().mean()

    def configure_optimizers(self):
        decays = {2: 0.5, 0: 0.0, 1: 0.1}
        groups = [{"params": [self.layers[i].weight], "weight_decay": decay} for i, decay in decays.items()]
        return torch.optim.AdamW(groups, lr=0.05, eps=1e-3)


def fit_twins(strategy, epochs, source, target):
    trainer = make_trainer(strategy, max_epochs=epochs, limit_val_batches=0)
    trainer.fit(Twins(), my_batches(3), ckpt_path=source)
    trainer.save_checkpoint(target)


@pytest.mark.parametrize("strategy", SHARDED)
def test_a_stock_files_moments_and_decays_land_on_their_own_parameters(run, strategy, tmp_path):
    plain = Twins()
    optimizer = plain.configure_optimizers()
    for batch in global_batches(3) * 2:
        optimizer.zero_grad()
        plain.training_step(batch).backward()
        optimizer.step()
    run(fit_twins, "ddp", 1, None, tmp_path / "stock.ckpt")
    run(fit_twins, strategy, 2, tmp_path / "stock.ckpt", tmp_path / "ours.ckpt")
    found, expected = torch.load(tmp_path / "ours.ckpt"), optimizer.state_dict()
    torch.testing.assert_close(found["state_dict"], plain.state_dict())
    torch.testing.assert_close(found["optimizer_states"][0]["state"], expected["state"], rtol=1e-4, atol=1e-9)
    assert found["optimizer_states"][0]["param_groups"] == expected["param_groups"]
