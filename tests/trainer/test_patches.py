"""Every change to Lightning stands in one table, is checked, and ends with its run."""

import ast
import pickle
from contextlib import ExitStack
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.loops import _FitLoop
from typing_extensions import override

import stoke_lightning
from stoke_lightning import callbacks
from stoke_lightning.trainer import patches
from stoke_lightning.trainer.patches import Patch
from tests.support.training import Model, make_trainer, my_batches

ROOT = Path(stoke_lightning.__file__).parent
SOURCES = {path.relative_to(ROOT).as_posix(): path.read_text() for path in ROOT.rglob("*.py")}


@pytest.mark.parametrize("patch", [Patch.RUN_STAGE, Patch.READ_LOGS, Patch.GATHER_METRIC])
def test_a_target_that_is_gone_fails_the_import(patch, monkeypatch):
    monkeypatch.delattr(patch.owner, patch.target)
    with pytest.raises(ImportError, match=rf"\.{patch.target}` \({patch.value[2][:10]}.*Lightning {L.__version__}"):
        exec(SOURCES["trainer/patches.py"], {"__name__": "patches"})


def test_an_overridden_method_or_a_set_attribute_that_is_gone_is_an_error():
    with pytest.raises(ImportError, match=r"_FitLoop\.on_epoch"):

        @patches.checked_subclass
        class Loop(_FitLoop):
            @override
            def on_epoch(self): ...

    with pytest.raises(ImportError, match=r"Callback\.patience"):
        patches.setting(L.Callback(), patience=3)


def test_the_table_is_short_and_all_of_it_is_used():
    assert len(Patch.__members__) == len(Patch) <= 43
    assert [name for name in Patch.__members__ if not any(f"Patch.{name}" in text for text in SOURCES.values())] == []


def test_nothing_else_patches_lightning():
    def patching(text):
        imports = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom)]
        names = {alias.name for node in imports if node.module.endswith("utils.overrides") for alias in node.names}
        return names & {"wrap", "overriding_class"}

    assert {name for name, text in SOURCES.items() if patching(text)} == {
        "trainer/patches.py",
        "trainer/parts.py",  # the user's metrics
        "cli/config.py",  # jsonargparse
        "engines/oss/sharded_ddp.py",  # FairScale
        "engines/xla/normalising.py",  # torch
    }


def test_no_folder_is_crowded():
    folders = [name.rpartition("/")[0] for name in SOURCES]
    assert max(map(folders.count, folders)) <= 16


def test_wrappers_come_off_in_any_order():
    strategy, first, second = make_trainer("auto").strategy, ExitStack(), ExitStack()
    strategy.remove_checkpoint = own = lambda path: path
    Patch.REMOVE_CHECKPOINT.on(strategy, lambda original, path: original(path + "1"), first)
    Patch.REMOVE_CHECKPOINT.on(strategy, lambda original, path: original(path + "2"), second)
    assert strategy.remove_checkpoint("") == "21"
    first.close()
    assert strategy.remove_checkpoint("") == "2"
    second.close()
    assert strategy.remove_checkpoint is own


def outline(trainer):
    """The class of each of the Trainer's parts, and the methods that it has of its own."""
    epoch = trainer.fit_loop.epoch_loop
    parts = [trainer, trainer.strategy, trainer.precision_plugin, trainer._signal_connector, trainer._data_connector]
    parts += [trainer.fit_loop, epoch, epoch.val_loop, epoch.automatic_optimization, epoch.manual_optimization]
    parts += [trainer.validate_loop, trainer.test_loop, trainer.predict_loop, epoch._results, *trainer.callbacks]
    return [
        (type(part), sorted(name for name in vars(part) if callable(getattr(type(part), name, 0)))) for part in parts
    ]


class Fails(Model):
    def on_train_epoch_end(self):
        raise KeyError("stop")


def is_restored(strategy, precision, fails):
    trainer = make_trainer(strategy, precision, callbacks=[callbacks.RateProfiler()])
    before = outline(trainer)
    with pytest.raises(KeyError) if fails else ExitStack():
        trainer.fit(Fails() if fails else Model())
    return outline(trainer) == before


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize(("strategy", "precision"), [("auto", None), ("auto", "stoke_apex_o2"), ("stoke_ddp", None)])
def test_a_run_leaves_the_trainer_as_it_was(run, strategy, precision, fails):
    assert all(run(is_restored, strategy, precision, fails))


def test_a_trainer_without_a_stoke_name_runs_lightnings_own_classes():
    trainer, model, seen = make_trainer("auto"), Model(), []
    model.on_train_batch_end = lambda *_: seen.append(outline(trainer))
    before = outline(trainer)
    trainer.fit(model)
    assert seen == [before] * 12


class Data(L.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.rows = 3

    def train_dataloader(self):
        return my_batches(2)


@pytest.mark.parametrize("strategy", ["auto", "stoke_single"])
def test_a_data_module_is_pickled_without_the_run(strategy):
    model, copies = Model(), []
    model.on_train_start = lambda: copies.append(pickle.loads(pickle.dumps(model.trainer.datamodule)))
    make_trainer(strategy, limit_val_batches=0, callbacks=[callbacks.StokeCallback()]).fit(model, datamodule=Data())
    assert (copies[0].trainer, copies[0].rows) == (None, 3)


def test_the_next_run_undoes_one_that_missed_its_teardown():
    def fail(*_):
        raise OSError("in on_exception")

    trainer = make_trainer("stoke_single", callbacks=[L.pytorch.callbacks.LambdaCallback(on_exception=fail)])
    before = outline(trainer)
    with pytest.raises(OSError, match="in on_exception"):
        trainer.fit(Fails())
    trainer.fit(Model())
    assert outline(trainer) == before


def test_trainers_that_share_a_precision_save_their_own_fit(tmp_path):
    precision = stoke_lightning.StokeBF16Precision()
    first, second, third = (make_trainer(name, precision) for name in ("stoke_single", "stoke_single", "auto"))
    first.fit(Model())
    second.validate(Model(), verbose=False)
    first.save_checkpoint(tmp_path / "first.ckpt")
    third.fit(Model())
    third.save_checkpoint(tmp_path / "third.ckpt")
    saved = [torch.load(tmp_path / f"{name}.ckpt", weights_only=True)["stoke"] for name in ("first", "third")]
    assert [("position" in its, len(its["optimizer_parameters"])) for its in saved] == [(True, 1), (False, 1)]
