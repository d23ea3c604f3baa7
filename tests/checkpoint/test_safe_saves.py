"""Whatever happens during a save, the last checkpoint is whole."""

import os
import pickle
import resource
import shutil
import signal
import sys
import tempfile
import threading
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO

from stoke_lightning import StokeCheckpointIO, folder_to_file
from stoke_lightning.callbacks import Checkpoint, KeepNCheckpoints
from stoke_lightning.checkpoint.storage import atomic
from tests.support.oracle import Recipe, snapshot, train
from tests.support.ranks import RankGroup, rank
from tests.support.runs.checkpoints import FIXTURES, PLUGINS, RECIPE, net_state, resume
from tests.support.training import Model, assert_identical, assert_matches, make_trainer

LONG = Recipe("AdamW", batches=50, epochs=1)
KILLS = 20


def trainer_for(kind, strategy="stoke_single", **arguments):
    saves = any(isinstance(callback, ModelCheckpoint) for callback in arguments.get("callbacks", ()))
    arguments = {"limit_val_batches": 0, "enable_checkpointing": saves} | arguments
    return make_trainer(strategy, plugins=[PLUGINS[kind]()], **arguments)


def load(path):
    return StokeCheckpointIO().load_checkpoint(path)


def one_more_step(kind, source, target, victim=None, last_moment=None):
    """Follows the code that writes, and dies at one moment: a line, and how often this rank has come to it."""
    moments, visits = [], Counter()

    def trace(frame, event, _):
        if frame.f_code.co_filename != atomic.__file__:
            return None
        if event == "line":
            visits[frame.f_lineno] += 1
            moments.append((frame.f_lineno, visits[frame.f_lineno]))
            if (rank(), moments[-1]) == (victim, last_moment):
                os.kill(os.getpid(), signal.SIGKILL)
        return trace

    def save(trainer, *_):
        sys.settrace(trace), threading.settrace(trace)
        trainer.save_checkpoint(target)
        trainer.strategy.checkpoint_io.wait()
        sys.settrace(None), threading.settrace(None)

    step = 0 if source is None else load(source)["global_step"]
    trainer = trainer_for(kind, "stoke_oss", max_steps=step + 1, callbacks=[LambdaCallback(on_train_batch_end=save)])
    trainer.fit(Model(LONG), ckpt_path=source)
    # When it first and last ran each line, since most of the time goes round the same few.
    return [(line, visit) for line, visit in moments if visit in (1, visits[line])]


@pytest.mark.parametrize("format", ["file", pytest.param("folder", marks=pytest.mark.slow)])
def test_twenty_kills_in_the_middle_of_a_save_lose_nothing(ranks, format, tmp_path):
    """Each job resumes the latest checkpoint, and is killed as it saves over that one or under a new name."""
    reference, latest = train(LONG), tmp_path / "0.ckpt"
    new_lines = ranks(2)(one_more_step, format, None, latest)
    old_lines = ranks(2)(one_more_step, format, latest, latest)
    outcomes = set()
    for kill in range(KILLS):
        kind = "asynchronous" if format == "folder" and kill % 3 == 0 else format
        target, lines = (latest, old_lines) if kill % 2 else (tmp_path / f"{kill + 1}.ckpt", new_lines)
        victim = int(format == "folder" and kill % 5 == 2)
        moment = lines[victim][kill * (len(lines[victim]) - 1) // (KILLS - 1)]
        before = load(latest)["global_step"]
        with pytest.raises((EOFError, ConnectionError, pytest.fail.Exception)):
            RankGroup(2)(one_more_step, kind, latest, target, victim, moment)
        for path in tmp_path.glob("*.ckpt"):
            saved = load(path)
            torch.testing.assert_close(net_state(saved), reference.weights[saved["global_step"] - 1])
        latest = target if target.exists() else latest
        outcomes.add(load(latest)["global_step"] - before)
        assert len(list(tmp_path.glob(".stoke-draft-*/lock"))) <= 1
        assert len(list(latest.glob("data-*"))) <= 2
    assert outcomes == {0, 1}, "some kills came before the rename, and some after it"
    for draft in tmp_path.rglob(".stoke-*"):
        os.utime(draft, (0, 0))  # a temporary folder or a claim that has no lock yet is left for a while
    ranks(2)(one_more_step, format, latest, latest)
    assert not list(tmp_path.glob(".*"))
    assert len(list(latest.glob("*"))) == (2 if format == "folder" else 0)


@contextmanager
def full_disk(_):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def read_only(folder):
    folders, user = [folder, *filter(Path.is_dir, folder.iterdir())], os.geteuid()
    for path in folders:
        path.chmod(0o555)
    os.seteuid(user or 65534)  # root may write anywhere
    try:
        yield
    finally:
        os.seteuid(user)
        for path in folders:
            path.chmod(0o755)


def save_twice(strategy, kind, fault, on_rank, path):
    model, trainer = Model(), trainer_for(kind, strategy, max_steps=1)
    trainer.fit(model)
    trainer.save_checkpoint(path)
    weights = snapshot(model.net)
    model.net.head.bias.data += 1
    with fault(path.parent) if rank() == on_rank else nullcontext(), pytest.raises(OSError) as error:
        trainer.save_checkpoint(path)
    return weights, str(error.value)


@pytest.mark.parametrize(("fault", "cause"), [(full_disk, "File too large"), (read_only, "Permission denied")])
@pytest.mark.parametrize(("kind", "on_rank"), [("file", 0), ("folder", 0), ("folder", 1), ("asynchronous", 1)])
def test_a_failed_save_raises_on_every_rank_and_leaves_the_last_one(run, kind, on_rank, fault, cause, tmp_path):
    path = tmp_path / "a.ckpt"
    for weights, message in run(save_twice, "stoke_fsdp", kind, fault, on_rank, path):
        assert f"{path} was not saved" in message
        assert cause in message
        assert_identical(weights, net_state(load(path)))
    assert os.listdir(tmp_path) == ["a.ckpt"]
    assert len(list(path.glob("*"))) == (0 if kind == "file" else 2)


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs a second file system")
@pytest.mark.parametrize("kind", ["file", "folder"])
def test_the_temporary_folder_plays_no_part(kind, monkeypatch, tmp_path):
    trainer = trainer_for(kind, max_steps=1)
    trainer.fit(Model())
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
        trainer.save_checkpoint(f"{folder}/new/a.ckpt")
        assert load(f"{folder}/new/a.ckpt")["global_step"] == 1


def test_the_temporary_file_of_another_job_is_not_removed(tmp_path):
    with atomic.replacing(*atomic.locate(tmp_path / "theirs")) as stream:
        StokeCheckpointIO().save_checkpoint({"state_dict": {}}, tmp_path / "ours")
        stream.write(b"whole")
    assert (tmp_path / "theirs").read_bytes() == b"whole"


def test_a_name_can_change_its_format_and_a_folder_of_other_things_is_refused(tmp_path):
    path = tmp_path / "a [1] ü.ckpt"
    for step, kind in enumerate(["file", "folder", "folder", "file"], start=1):
        trainer = trainer_for(kind, max_steps=step)
        trainer.fit(Model())
        trainer.save_checkpoint(path)
        assert (load(path)["global_step"], path.is_dir(), os.listdir(tmp_path)) == (step, kind == "folder", [path.name])
        with pytest.raises(OSError, match="holds other things"):
            trainer.save_checkpoint(tmp_path)


def test_an_older_checkpoint_goes_only_when_the_asynchronous_one_is_whole(tmp_path):
    def block_the_third(trainer, *_):
        if trainer.global_step == 3:
            (tmp_path / "step=3.ckpt").mkdir()
            (tmp_path / "step=3.ckpt/notes.txt").touch()

    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, enable_version_counter=False)
    trainer = trainer_for("asynchronous", callbacks=[LambdaCallback(on_train_batch_end=block_the_third), saver])
    with pytest.raises(OSError, match=r"step=3.ckpt was not saved"):
        trainer.fit(Model(LONG))
    assert sorted(os.listdir(tmp_path)) == ["step=2.ckpt", "step=3.ckpt"]
    torch.testing.assert_close(net_state(load(tmp_path / "step=2.ckpt")), train(LONG).weights[1])


def test_settings_that_could_lose_a_checkpoint_are_refused(tmp_path):
    with pytest.raises(ValueError, match="needs format='folder'"):
        StokeCheckpointIO(asynchronous=True)
    with pytest.raises(ValueError, match="save_last='link'"):
        trainer_for("asynchronous", callbacks=[ModelCheckpoint(tmp_path, save_last="link")]).fit(Model())


@pytest.mark.parametrize("kind", PLUGINS)
def test_remote_paths(kind, tmp_path):
    url = f"memory://{tmp_path.name}/run"
    for epochs in (1, 2):
        model, callbacks = Model(), [Checkpoint(url, every_n_steps=2), KeepNCheckpoints(1)]
        trainer = trainer_for(kind, max_epochs=epochs, callbacks=callbacks)
        trainer.fit(model)
    assert trainer.ckpt_path == f"{url}/checkpoint_6.ckpt"
    assert_matches(train(Recipe()), [snapshot(model.net)])
    trainer.save_checkpoint(f"{url}/checkpoint_6.ckpt")
    folder_to_file(f"{url}/checkpoint_6.ckpt", tmp_path / "local.ckpt")
    assert_identical(snapshot(model.net), net_state(torch.load(tmp_path / "local.ckpt")))
    names = [name.rpartition("/")[2] for name in fsspec.filesystem("memory").ls(url, detail=False)]
    assert sorted(names) == ["checkpoint_12.ckpt", "checkpoint_6.ckpt"]


def fit_with_top_k(strategy, kind, folder):
    saver = ModelCheckpoint(folder, "{epoch}", monitor="val_loss", save_top_k=2, save_last=True)
    plugin = {**PLUGINS, "stock": TorchCheckpointIO, "stock, asynchronous": AsyncCheckpointIO}[kind]()
    trainer = make_trainer(strategy, max_epochs=4, plugins=[plugin], callbacks=[saver], enable_checkpointing=True)
    trainer.fit(model := Model())
    (result,) = trainer.validate(Model(seed=5), ckpt_path="best", verbose=False)
    assert result["val_loss"] == pytest.approx(float(saver.best_model_score))
    return snapshot(model.net), sorted(os.path.basename(path) for path in saver.best_k_models)


@pytest.mark.parametrize("kind", [*PLUGINS, "stock", "stock, asynchronous"])
def test_lightnings_model_checkpoint_keeps_its_top_k(run, kind, tmp_path):
    weights, best = run(fit_with_top_k, "stoke_fsdp", kind, tmp_path)[0]
    assert sorted(os.listdir(tmp_path)) == [*best, "last.ckpt"]
    assert len(best) == 2
    assert_identical(weights, net_state(load(tmp_path / "last.ckpt")))


def save_after_fit(strategy, path):
    trainer = make_trainer(strategy, plugins=[TorchCheckpointIO()])
    trainer.fit(Model())
    trainer.save_checkpoint(path)


@pytest.mark.parametrize("strategy", ["stoke_oss_sddp", "stoke_fsdp"])
def test_another_plugin_saves_the_optimizer_after_the_run(run, strategy, tmp_path):
    run(save_after_fit, strategy, tmp_path / "end.ckpt")
    saved = torch.load(tmp_path / "end.ckpt", weights_only=True)["optimizer_states"][0]["state"]
    torch.testing.assert_close(saved, train(Recipe()).optimizer["state"])


class Evil:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def cut_off(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("version2.ckpt", cut_off, r"truncated after \d+ bytes"),
        ("version2.ckpt", lambda path: path.write_bytes(b""), "it is empty"),
        ("version2.ckpt", lambda path: path.write_text("epoch: 3"), "`torch.save` did not write it"),
        ("version2.ckpt", lambda path: path.write_bytes(pickle.dumps([1], 2)), "`torch.save` did not write it"),
        ("version2.ckpt", lambda path: torch.save(Model().state_dict(), path), "no 'state_dict' entry"),
        ("version2-folder.ckpt", lambda path: cut_off(next(path.glob("*/__1_0.distcp"))), "__1_0.distcp is truncated"),
        ("version2-folder.ckpt", lambda path: next(path.glob("*/__1_0.distcp")).unlink(), "__1_0.distcp is missing"),
        ("version2-folder.ckpt", lambda path: cut_off(path / ".metadata"), ".metadata is damaged"),
        ("version2-folder.ckpt", lambda path: (path / ".metadata").unlink(), "without a .metadata"),
        ("version2-folder.ckpt", lambda p: (p / ".metadata").write_bytes(pickle.dumps(Evil(p / "ran"))), "it names"),
    ],
)
def test_a_damaged_or_foreign_checkpoint_is_named_with_the_cause(name, spoil, cause, tmp_path):
    path = tmp_path / "bad.ckpt"
    (shutil.copytree if (FIXTURES / name).is_dir() else shutil.copy)(FIXTURES / name, path)
    spoil(path)
    with pytest.raises(ValueError, match=f"bad.ckpt is not a whole checkpoint: .*{cause}"):
        resume("stoke_single", None, path)
    assert not list(tmp_path.rglob("ran"))


@pytest.mark.parametrize("name", ["version2.ckpt", "version2-folder.ckpt"])
def test_another_models_shapes_are_named_with_the_file(name):
    model = Model(RECIPE)
    model.net.features = torch.nn.Linear(8, 13)
    with pytest.raises(RuntimeError, match=rf"(?s){name} does not fit this run.*net.features.weight.*13, 7.*13, 8"):
        make_trainer("stoke_single", recipe=RECIPE).fit(model, ckpt_path=FIXTURES / name)
