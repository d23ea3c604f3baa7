"""A later save removes what a killed one has left, under any name, and nothing of a job that is alive."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import fsspec
import pytest
import torch
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from stoke_lightning import StokeCheckpointIO
from stoke_lightning.checkpoint.storage import atomic
from stoke_lightning.checkpoint.storage.folder_writing import FolderSave
from tests.support import warm
from tests.support.runs.checkpoints import PLUGINS

DAYS_AGO = (1e9, 1e9)


class Elsewhere(DirFileSystem):
    """The disk, as a remote store that several processes share."""

    protocol = "elsewhere"

    def __init__(self):
        super().__init__("/", LocalFileSystem())


fsspec.register_implementation("elsewhere", Elsewhere, clobber=True)


def url(path, remote):
    return f"elsewhere://{str(path).lstrip('/')}" if remote else str(path)


def save(path, value, kind="asynchronous"):
    (plugin := PLUGINS[kind]()).save_checkpoint({"state_dict": {"weight": torch.full((9,), value)}}, path)
    plugin.wait()


def value_of(path):
    return StokeCheckpointIO().load_checkpoint(path)["state_dict"]["weight"][0].item()


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def save_and_die(path, moment):
    commit = FolderSave._commit
    FolderSave._commit = die if moment == "before the index" else lambda *args: die(commit(*args))
    save(path, 2)


def remove_and_die(path):
    atomic.remove = die
    StokeCheckpointIO().remove_checkpoint(path)


def killed(function, *args):
    (process := warm.CONTEXT.Process(target=function, args=args)).start()
    process.join(90)
    assert process.exitcode == -signal.SIGKILL


def contents(folder):
    """The size of each checkpoint's folder. A whole one holds its index and one data folder."""
    return {path.name: len(os.listdir(path)) for path in folder.iterdir() if path.is_dir()}


def age(folder):
    for path in folder.rglob("*"):
        os.utime(path, DAYS_AGO)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(
    ("is_new", "moment", "value"),
    [(True, "before the index", None), (False, "before the index", 1), (False, "after the index", 2)],
)
def test_a_save_under_another_name_removes_what_a_killed_one_left(tmp_path, remote, is_new, moment, value):
    path = url(tmp_path / "a.ckpt", remote)
    if not is_new:
        save(path, 1)
    killed(save_and_die, path, moment)
    whole = {} if is_new else {"a.ckpt": 2}
    assert (left := contents(tmp_path)) != whole
    if remote:  # where only its age tells that a job is dead
        save(url(tmp_path / "b.ckpt", remote), 3, "file")
        assert contents(tmp_path) == left
        age(tmp_path)
    save(url(tmp_path / "b.ckpt", remote), 3, "file")
    assert contents(tmp_path) == whole
    assert sorted(os.listdir(tmp_path)) == [*whole, "b.ckpt"]
    assert is_new or value_of(path) == value


def test_a_remote_removal_that_was_killed_is_finished(tmp_path):
    save(path := url(tmp_path / "a.ckpt", True), 1)
    killed(remove_and_die, path)
    assert [name[:5] for name in os.listdir(tmp_path / "a.ckpt")] == ["data-"]
    age(tmp_path)
    save(url(tmp_path / "b.ckpt", True), 3)
    assert os.listdir(tmp_path) == ["b.ckpt"]


@contextmanager
def save_in_progress(path, value):
    """It has written its data, and writes its index when the block ends."""
    reached, may_go, commit = threading.Event(), threading.Event(), FolderSave._commit

    def pause_once(*args):
        if not reached.is_set():
            reached.set()
            may_go.wait()
        commit(*args)

    with patch.object(FolderSave, "_commit", pause_once), ThreadPoolExecutor() as pool:
        saved = pool.submit(save, path, value)
        try:
            assert reached.wait(60)
            yield
        finally:
            may_go.set()
        saved.result()


@pytest.mark.parametrize("remote", [False, True])
def test_the_data_of_a_live_job_stays_even_under_the_same_name(tmp_path, remote):
    save(path := url(tmp_path / "last.ckpt", remote), 1)
    with save_in_progress(path, 2):
        if not remote:  # where its lock counts, however long it takes
            age(tmp_path)
        save(path, 3)
        save(url(tmp_path / "other.ckpt", remote), 4)
        assert value_of(path) == 3
    assert value_of(path) == 2
    assert contents(tmp_path) == {"last.ckpt": 2, "other.ckpt": 2}


def test_a_remote_save_that_was_taken_for_dead_fails_and_replaces_nothing(tmp_path):
    save(path := url(tmp_path / "last.ckpt", True), 1)
    with pytest.raises(OSError, match="was not saved"), save_in_progress(path, 2):
        age(tmp_path)
        save(url(tmp_path / "other.ckpt", True), 3)
    assert value_of(path) == 1


@pytest.mark.parametrize("remote", [False, True])
def test_data_stays_while_its_index_cannot_be_read(tmp_path, remote):
    save(path := url(tmp_path / "a.ckpt", remote), 1)
    killed(save_and_die, path, "before the index")
    index = tmp_path / "a.ckpt/.metadata"
    content = index.read_bytes()
    index.write_bytes(content[:50])
    age(tmp_path)
    save(url(tmp_path / "b.ckpt", remote), 3)
    index.write_bytes(content)
    assert value_of(path) == 1
