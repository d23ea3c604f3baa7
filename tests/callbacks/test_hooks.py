"""The extra hooks, validation by a callback, and callbacks for every Trainer."""

import inspect
import pickle
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import lightning as L
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import AsyncCheckpointIO, MixedPrecision

from stoke_lightning import StokeCheckpointIO, callbacks
from stoke_lightning.callbacks import StokeCallback, ValidationCallback, WeightEMA, register_global_callback
from tests.support.logs import logged
from tests.support.models.two_optimizers import Gan
from tests.support.models.variations import Overflows
from tests.support.oracle import Net, Recipe, global_batches, loss_of, snapshot, train
from tests.support.ranks import rank
from tests.support.training import SHARDED, Model, assert_matches, fit, make_trainer, whole_snapshot

NOTED = [name for name in vars(StokeCallback) if name[0] != "_" and "enter" not in name]
NOTED += ["setup", "teardown", "on_train_start", "on_train_end", "on_validation_start", "on_validation_end"]
NOTED += ["on_before_optimizer_step", "on_before_zero_grad", "on_save_checkpoint", "on_load_checkpoint"]


class Notes(StokeCallback):
    def __init__(self):
        self.calls = []

    @contextmanager
    def scope(self, name):
        self.calls.append(f"enter {name}")
        try:
            yield
        except KeyError:
            self.calls.append(f"fail {name}")
            raise
        self.calls.append(f"leave {name}")


for hook in NOTED:
    setattr(Notes, hook, lambda self, *_, hook=hook, **__: self.calls.append(hook.removeprefix("on_")))
for scope in ("fit", "train", "validate"):
    setattr(Notes, f"on_enter_{scope}", lambda self, _, __, stack, scope=scope: stack.enter_context(self.scope(scope)))


def note(strategy, path):
    recipe = Recipe(batches=2, epochs=1, accumulate=2, one_cycle=True)
    trainer = make_trainer(strategy, None, recipe, callbacks=[notes := Notes()], num_sanity_val_steps=0)
    trainer.fit(Model(recipe))
    trainer.save_checkpoint(path)
    trainer.validate(Model(recipe), ckpt_path=path, verbose=False)
    return notes.calls


@pytest.mark.parametrize("strategy", ["auto", "ddp", "stoke_oss_sddp", "stoke_deepspeed_zero3"])
def test_the_order_of_the_hooks(run, strategy, tmp_path):
    forward = ["before_forward", "after_forward"]
    validate = ["enter validate", "validation_start", *forward, "validation_end", "leave validate"]
    expected = ["enter fit", "setup", "enter train", "train_start", *forward, "before_zero_grad", "after_zero_grad"]
    expected += [*forward, "before_optimizer_step", "after_optimizer_step"]
    expected += ["before_scheduler_step", "after_scheduler_step", *validate, "train_end", "leave train"]
    expected += ["teardown", "leave fit", "save_checkpoint", "postprocess_checkpoint", "after_save_checkpoint"]
    expected += ["setup", "before_load_checkpoint", "preprocess_checkpoint", "load_checkpoint", *validate, "teardown"]
    for calls in run(note, strategy, tmp_path / "a.ckpt"):
        assert calls == expected


class Fails(Model):
    def validation_step(self, batch):
        raise KeyError("stop")


def test_contexts_see_an_exception_and_nothing_stays_behind():
    from lightning.pytorch.trainer import call

    before, trainer = (
        dict(vars(call)),
        make_trainer("stoke_single", callbacks=[notes := Notes()], num_sanity_val_steps=0),
    )
    with pytest.raises(KeyError):
        trainer.fit(Fails())
    assert notes.calls[-3:] == ["fail validate", "fail train", "fail fit"]
    assert vars(call) == before and "run" not in vars(trainer.fit_loop)


def test_a_trainer_keeps_its_hooks_when_one_in_another_thread_ends():
    first_runs, second_runs = threading.Event(), threading.Event()
    first, second = Model(), Model()
    thread = threading.Thread(target=make_trainer("auto", callbacks=[Notes()], max_steps=1).fit, args=[first])
    first.on_train_start = lambda: (first_runs.set(), second_runs.wait(30))
    second.on_train_start = lambda: (second_runs.set(), thread.join(30))
    thread.start()
    first_runs.wait(30)
    make_trainer("auto", callbacks=[notes := Notes()], max_steps=1, limit_val_batches=0).fit(second)
    assert "before_forward" in notes.calls


class SeesSteps(StokeCallback):
    def __init__(self):
        self.losses, self.skips, self.weights = [], [], []

    def on_after_forward(self, trainer, pl_module, outputs, batch):
        if trainer.training:
            self.losses.append(outputs.item())
            pl_module.log("seen", outputs)

    def on_after_optimizer_step(self, trainer, pl_module, optimizer, skipped):
        self.skips.append(bool(skipped))
        self.weights.append({key.removeprefix("net."): value for key, value in whole_snapshot(pl_module).items()})


def see_steps(strategy, optimizer):
    stock = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))
    arguments = {"plugins": [stock]} if strategy == "auto" else {"precision": "stoke_apex_o2"}
    recipe = Recipe(optimizer, batches=8, epochs=1, accumulate=2)
    fit(strategy, recipe=recipe, model=Overflows, callbacks=[seen := SeesSteps()], **arguments)
    return seen


@pytest.mark.parametrize(("strategy", "optimizer"), [("auto", "SGD"), ("stoke_oss", "SGD"), ("stoke_fsdp", "AdamW")])
def test_hooks_get_the_undivided_loss_the_skip_and_the_new_weights(run, strategy, optimizer):
    reference = train(Recipe(optimizer, batches=8, epochs=1, accumulate=2), skip=[2])
    results = run(see_steps, strategy, optimizer)
    assert [seen.skips for seen in results] == [[False, False, True, False]] * len(results)
    assert torch.tensor([seen.losses for seen in results]).mean(0).tolist() == pytest.approx(reference.losses, rel=1e-2)
    assert_matches(reference, [seen.weights[-1] for seen in results], "stoke_apex_o2")


class Renames(StokeCallback):
    def postprocess_checkpoint(self, trainer, pl_module, checkpoint):
        checkpoint["weights"] = checkpoint.pop("state_dict")

    def preprocess_checkpoint(self, trainer, pl_module, checkpoint):
        checkpoint["state_dict"] = checkpoint.pop("weights")

    def on_after_save_checkpoint(self, trainer, pl_module, path):
        self.saved = StokeCheckpointIO().load_checkpoint(path)["global_step"], Path(path).name


def edit_checkpoints(strategy, kind, folder):
    plugin = AsyncCheckpointIO() if kind == "stock" else StokeCheckpointIO("folder", asynchronous=True)
    saver, renames = L.pytorch.callbacks.ModelCheckpoint(folder, "a"), Renames()
    arguments = {"callbacks": [saver, renames], "enable_checkpointing": True, "plugins": [plugin], "max_epochs": 1}
    make_trainer(strategy, **arguments).fit(Model())
    make_trainer(strategy, callbacks=[Renames()]).fit(model := Model(seed=5), ckpt_path=folder / "a.ckpt")
    return renames.saved, snapshot(model.net)


@pytest.mark.parametrize("kind", ["stock", "ours"])
def test_checkpoints_are_edited_and_whole_after_an_asynchronous_save(run, kind, tmp_path):
    saves, states = zip(*run(edit_checkpoints, "stoke_fsdp", kind, tmp_path), strict=True)
    assert set(saves) == {(6, "a.ckpt")}
    assert_matches(train(Recipe()), states)


def test_hooks_that_manual_optimization_never_calls_are_named():
    with pytest.warns(UserWarning, match="on_after_zero_grad.*not called under manual"):
        make_trainer("auto", callbacks=[Notes()], max_epochs=1).fit(Gan())


class Downstream(ValidationCallback):
    def __init__(self):
        self.losses = {}

    def run_validation(self, trainer, pl_module):
        assert not pl_module.net.training and not torch.is_grad_enabled()
        for _ in range(1 + rank()):
            loss = loss_of(pl_module.net, global_batches(1)[0])
        self.losses[trainer.global_step] = float(loss)
        pl_module.log("downstream", loss)


class NoValidation(Model):
    validation_step = L.LightningModule.validation_step
    val_dataloader = L.LightningModule.val_dataloader


def validate(strategy, model, **arguments):
    recipe, downstream = Recipe(batches=3), Downstream()
    trainer = make_trainer(strategy, None, recipe, callbacks=[downstream, WeightEMA(0.5)], **arguments)
    trainer.fit(module := model(recipe))
    return downstream.losses, float(trainer.callback_metrics["downstream"]), snapshot(module.net)


@pytest.mark.parametrize(
    ("strategy", "model", "arguments", "steps"),
    [
        *((strategy, NoValidation, {}, [3, 6]) for strategy in ["ddp", *SHARDED]),
        ("stoke_fsdp", Model, {"val_check_interval": 2}, [2, 5]),
        ("stoke_single", NoValidation, {"val_check_interval": 2}, [2, 5]),
        ("stoke_single", NoValidation, {"val_check_interval": 2, "check_val_every_n_epoch": None}, [2, 4, 6]),
        ("auto", NoValidation, {"check_val_every_n_epoch": 2}, [6]),
    ],
)
def test_a_callback_validates_on_the_average_when_it_is_due(run, strategy, model, arguments, steps):
    reference, net, expected = train(Recipe(batches=3)), Net(), {}
    average = reference.weights[0]
    for step, weights in enumerate(reference.weights, start=1):
        net.load_state_dict(average := {key: (average[key] + weights[key]) / 2 for key in weights})
        expected[step] = loss_of(net, global_batches(1)[0]).item()
    for losses, last, state in run(validate, strategy, model, **arguments):
        assert losses == pytest.approx({step: expected[step] for step in steps}, rel=1e-5)
        assert last == losses[steps[-1]]
        assert_matches(reference, [state])


class SeesFlags(ValidationCallback):
    def run_validation(self, trainer, pl_module):
        assert torch.backends.cudnn.benchmark and not torch.backends.cudnn.deterministic
        pl_module.log("steps", float(trainer.global_step))


def test_a_callback_alone_logs_each_validation_once_and_has_the_flags_of_one(tmp_path):
    flags = [
        callbacks.ScopedValidateFlags({"cudnn.benchmark": True}),
        callbacks.ScopedTrainFlags({"cudnn.deterministic": True}),
    ]
    arguments = {"val_check_interval": 3, "log_every_n_steps": 2, "logger": CSVLogger(tmp_path, "", "")}
    make_trainer("stoke_single", callbacks=[SeesFlags(), *flags], max_epochs=1, **arguments).fit(NoValidation())
    assert logged(tmp_path, "steps") == {2: 3, 5: 6}


def test_a_callback_alone_cannot_validate_by_shares_of_an_epoch():
    with pytest.raises(ValueError, match="number of batches"):
        validate("auto", NoValidation, val_check_interval=0.5)


def test_a_global_callback_joins_every_trainer_until_it_is_removed():
    notes, own = Notes(), [WeightEMA()]
    with register_global_callback(notes), register_global_callback(notes) as second:
        fit("auto", recipe=Recipe(batches=1, epochs=1))
        second.remove()
        assert make_trainer("stoke_single", callbacks=own).callbacks == [own[0], notes]
        assert make_trainer("auto", callbacks=notes).callbacks == [notes]
    assert notes.calls.count("after_optimizer_step") == 1
    assert make_trainer("auto").callbacks == []
    with pytest.raises(TypeError, match="instance of a Callback"):
        register_global_callback(Notes)


def test_every_callback_comes_from_yaml_and_pickles(monkeypatch, tmp_path):
    classes = [getattr(callbacks, name) for name in callbacks.__all__]
    classes = [c for c in classes if inspect.isclass(c) and issubclass(c, L.Callback) and not inspect.isabstract(c)]
    (tmp_path / "flags.yaml").write_text("cudnn.benchmark: true")
    flags = {"flags": {"cudnn.benchmark": True}}
    given = {
        **dict.fromkeys(("GlobalFlags", "ScopedTrainFlags", "ScopedValidateFlags"), flags),
        "CheckpointExtras": {"extras": {"version": 1}},
        "DebugArgsPath": {"debug_args_path": str(tmp_path / "flags.yaml")},
        "Sparsity": {"sparsity": "9e-1", "algorithm": "RigL", "params": ["*.weight"], "update_every": "10"},
        "SelectiveGrad": {"mask": "tests.support.callbacks.masks.new_rows"},
        "ComputeNorm": {"norm_type": "inf", "layers": "*"},
    }
    entries = [
        {"class_path": f"{callbacks.__name__}.{c.__name__}", "init_args": given.get(c.__name__, {})} for c in classes
    ]
    (tmp_path / "a.yaml").write_text(yaml.safe_dump({"trainer": {"callbacks": entries, "accelerator": "cpu"}}))
    monkeypatch.setattr(sys, "argv", ["train.py", "--config", str(tmp_path / "a.yaml")])
    made = pickle.loads(
        pickle.dumps(LightningCLI(BoringModel, run=False, seed_everything_default=False).trainer.callbacks)
    )
    assert {type(callback) for callback in made} >= set(classes)
    assert next(c for c in made if isinstance(c, callbacks.Sparsity))._plan.sparsity == 0.9
