"""Checkpoints on a real S3 server, from two ranks."""

import os
import signal
import threading
import uuid
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import fsspec
import lightning as L
import psutil
import pytest
import torch
from safetensors.torch import load
from torch import nn

from stoke_lightning import StokeCheckpointIO, export_safetensors, folder_to_file
from stoke_lightning.callbacks import Checkpoint, KeepNCheckpoints
from stoke_lightning.checkpoint.storage import atomic
from stoke_lightning.checkpoint.storage.folder_writing import FolderSave
from stoke_lightning.checkpoint.storage.reading import check_checkpoint
from tests.support.cluster.s3 import BUCKET, SeaweedFS, traffic
from tests.support.oracle import Recipe, snapshot, train
from tests.support.ranks import RankGroup, rank
from tests.support.runs.checkpoints import PLUGINS, net_state
from tests.support.snippets import run_page
from tests.support.training import Model, assert_identical, assert_matches, make_trainer, my_batches

MIB = 2**20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = SeaweedFS(tmp_path_factory.mktemp("seaweedfs"))
    with patch.dict(os.environ, server.environment):
        try:
            server.start()
            yield server
        finally:
            server.daemon.kill()


@pytest.fixture(scope="module")
def two(server):
    """Ranks that start with the server's address in their environment."""
    yield (group := RankGroup(2))
    group.close()


@pytest.fixture
def url(server):
    if server.daemon.process.poll() is not None:
        server.start()
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


def fit(strategy, kind, url, epochs, keep=9):
    model, callbacks = Model(), [Checkpoint(url, every_n_steps=2), KeepNCheckpoints(keep)]
    trainer = make_trainer(
        strategy, max_epochs=epochs, plugins=[PLUGINS[kind]()], callbacks=callbacks, enable_checkpointing=True
    )
    trainer.fit(model)
    return trainer.ckpt_path, snapshot(model.net)


@pytest.mark.parametrize("kind", PLUGINS)
@pytest.mark.parametrize("strategy", ["stoke_ddp", "stoke_fsdp"])
def test_a_run_saves_prunes_resumes_and_exports(server, two, url, strategy, kind):
    two(fit, strategy, kind, url, 1, keep=2)
    assert server.names(url) == ["checkpoint_4.ckpt", "checkpoint_6.ckpt"]
    sources, weights = zip(*two(fit, strategy, kind, url, 2, keep=1), strict=True)
    assert set(sources) == {f"{url}/checkpoint_6.ckpt"}
    assert server.names(url) == ["checkpoint_12.ckpt", "checkpoint_4.ckpt", "checkpoint_6.ckpt"]
    assert_matches(train(Recipe()), weights)
    assert_identical(weights[0], two(fit, strategy, kind, f"{url}/unbroken", 2)[0][1])

    export_safetensors(f"{url}/checkpoint_12.ckpt", f"{url}/model.safetensors", prefix="net")
    assert_identical(weights[0], load(server.client().cat_file(f"{url}/model.safetensors")))
    folder_to_file(f"{url}/checkpoint_12.ckpt", f"{url}/single.ckpt")
    with server.client().open(f"{url}/single.ckpt") as file:
        assert_identical(weights[0], net_state(torch.load(file)))


@pytest.mark.parametrize("kind", ["file", "folder"])
@pytest.mark.parametrize("damage", ["overwritten", "truncated"])
def test_auto_resume_passes_over_a_damaged_checkpoint(server, two, url, kind, damage):
    _, whole = two(fit, "stoke_fsdp", kind, url, 2)[0]
    client = server.client()
    key = max(client.find(f"{url}/checkpoint_12.ckpt"), key=client.size)
    content = client.cat_file(key)
    third = len(content) // 3
    client.pipe_file(key, content[:third] + (b"" if damage == "truncated" else bytes(third) + content[2 * third :]))
    with pytest.warns(UserWarning, match=r"checkpoint_12\.ckpt is not a whole checkpoint: .*An earlier one is taken"):
        results = two(fit, "stoke_fsdp", kind, url, 2)
    for source, weights in results:
        assert source == f"{url}/checkpoint_10.ckpt"
        assert_identical(whole, weights)


def test_the_snippet_of_the_manual(server):
    names = {"L": SimpleNamespace(Trainer=partial(L.Trainer, max_epochs=2, accelerator="cpu", logger=False))}
    run_page("docs/cluster.md", Checkpoint=Checkpoint, KeepNCheckpoints=KeepNCheckpoints, model=Model(), **names)
    assert server.names("s3://runs/a") == ["checkpoint_12.ckpt"]


def save(url, kind, value):
    PLUGINS[kind]().save_checkpoint({"state_dict": {"weight": torch.full((9,), value)}}, url)


def value_of(url):
    return StokeCheckpointIO().load_checkpoint(url)["state_dict"]["weight"][0].item()


@pytest.mark.parametrize("kind", ["file", "folder"])
def test_what_another_job_saves_is_seen_in_spite_of_a_cached_listing(two, url, kind):
    save(f"{url}/checkpoint_1.ckpt", kind, 1)
    fsspec.filesystem("s3").ls(url.rpartition("/")[0])
    fsspec.filesystem("s3").ls(url)
    two(fit, "stoke_ddp", kind, f"{url}/theirs", 1)
    assert Checkpoint(f"{url}/theirs").latest_checkpoint() == f"{url}/theirs/checkpoint_6.ckpt"


@pytest.mark.parametrize("kind", ["file", "folder"])
def test_a_name_is_not_a_pattern_and_can_be_saved_over(server, url, kind):
    for name, value in [("a1.ckpt", 1), ("a[1].ckpt", 2), ("a[1].ckpt", 3)]:
        save(f"{url}/{name}", kind, value)
    assert (value_of(f"{url}/a1.ckpt"), value_of(f"{url}/a[1].ckpt")) == (1, 3)
    assert len(server.client().find(url)) == (2 if kind == "file" else 4)
    StokeCheckpointIO().remove_checkpoint(f"{url}/a[1].ckpt")
    assert server.names(url) == ["a1.ckpt"]


@pytest.mark.parametrize("size", [10, 60 * MIB])
def test_an_upload_that_is_interrupted_is_aborted(server, url, size):
    save(f"{url}/a.ckpt", "file", 1)
    for writing in (atomic.replacing, atomic.durable):
        with pytest.raises(KeyboardInterrupt), writing(*atomic.locate(f"{url}/a.ckpt")) as stream:
            stream.write(bytes(size))
            raise KeyboardInterrupt
        assert (server.names(url), value_of(f"{url}/a.ckpt")) == (["a.ckpt"], 1)
        assert not [its for its in server.client().list_multipart_uploads(BUCKET) if url[-32:] in its["Key"]]


def save_and_die(url):
    FolderSave._commit = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    save(url, "folder", 2)


def test_a_later_save_removes_what_killed_ones_left(server, url, monkeypatch):
    save(f"{url}/old.ckpt", "folder", 1)
    whole = server.client().find(url)
    for name in ("old.ckpt", "new.ckpt"):
        with pytest.raises((EOFError, ConnectionError)):
            RankGroup(1)(save_and_die, f"{url}/{name}")
    save(f"{url}/later.ckpt", "file", 3)
    assert "new.ckpt" in server.names(url), "its job could still be alive"
    monkeypatch.setattr(atomic, "ABANDONED_SECONDS", 0)
    save(f"{url}/later.ckpt", "file", 3)
    assert server.names(url) == ["later.ckpt", "old.ckpt"]
    assert server.client().find(f"{url}/old.ckpt") == whole


def test_wrong_keys_are_an_error_and_not_an_empty_folder(url):
    save(f"{url}/checkpoint_1.ckpt", "file", 1)
    with patch.dict(fsspec.config.conf, s3={"key": "test", "secret": "mistyped"}), pytest.raises(PermissionError):
        Checkpoint(url).latest_checkpoint()


class Large(L.LightningModule):
    """With AdamW's state, a checkpoint of 160 MiB."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.Sequential(nn.Linear(7, 1080), *(nn.Linear(1080, 1080) for _ in range(12)))

    def training_step(self, batch):
        return self.blocks(batch[1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit_large(strategy, kind, steps, source=None, callbacks=(), seed=0):
    arguments = {"callbacks": list(callbacks), "enable_checkpointing": bool(callbacks)}
    trainer = make_trainer(strategy, max_steps=steps, plugins=[PLUGINS[kind]()], **arguments)
    trainer.fit(Large(seed), my_batches(4), ckpt_path=source)
    return trainer


def sums(state):
    return {key: value.double().sum().item() for key, value in state.items()}


def save_large(kind, path):
    (trainer := fit_large("stoke_fsdp", kind, 1)).save_checkpoint(path)
    return sums(trainer.lightning_module.state_dict())


@pytest.fixture(scope="module")
def large(two):
    folder = f"s3://{BUCKET}/large"
    return folder, {kind: two(save_large, kind, f"{folder}/{kind}/checkpoint_1.ckpt")[0] for kind in ("file", "folder")}


@contextmanager
def memory_peak():
    """How far resident memory rises, in a list of one."""
    process, peak, done = psutil.Process(), [0], threading.Event()
    start = process.memory_info().rss

    def watch():
        while not done.wait(0.002):
            peak[0] = max(peak[0], process.memory_info().rss - start)

    (thread := threading.Thread(target=watch)).start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()


def resume_large(strategy, folder, by_itself):
    source, callbacks = (None, [Checkpoint(folder)]) if by_itself else (f"{folder}/checkpoint_1.ckpt", [])
    return fit_large(strategy, "file", 1, source, callbacks, seed=1)


def load_large(strategy, folder, by_itself):
    with traffic() as count:
        trainer = resume_large(strategy, folder, by_itself)
    return sums(trainer.lightning_module.state_dict()), count


@pytest.mark.parametrize("by_itself", [False, True], ids=["ckpt_path", "auto-resume"])
@pytest.mark.parametrize("kind", ["file", "folder"])
@pytest.mark.parametrize("strategy", ["stoke_ddp", "stoke_fsdp"])
def test_a_rank_fetches_little_more_than_it_needs(two, large, strategy, kind, by_itself):
    """In auto-resume, each rank fetches half for the check, and the load finds both halves on the machine's disk."""
    folder, saved = large
    weights = sum(tensor.nbytes for tensor in Large().state_dict().values())
    needed = weights * (2 if strategy == "stoke_fsdp" else 3)
    found, counts = zip(*two(load_large, strategy, f"{folder}/{kind}", by_itself), strict=True)
    fetched = [f"{count.bytes / MIB:.1f} MiB in {count.requests} requests" for count in counts]
    print(f"\n{strategy}, {kind}, {by_itself=}: needs {needed / MIB:.1f} MiB, fetches {fetched}")
    assert found == (saved[kind], saved[kind])
    for count in counts:
        assert 0.99 * (3 * weights / 2 if by_itself else needed) < count.bytes < 1.2 * needed


def rise_while_loading(folder, by_itself):
    atomic.locate(folder)[0].exists(folder)  # the client's start is not a part of it
    with memory_peak() as peak:
        resume_large("stoke_fsdp", folder, by_itself)
    return peak[0]


@pytest.mark.parametrize("by_itself", [False, True], ids=["ckpt_path", "auto-resume"])
@pytest.mark.parametrize("kind", ["file", "folder"])
def test_a_load_does_not_hold_the_checkpoint_in_memory(large, kind, by_itself):
    """A rank's shards take 80 MiB, so with the checkpoint beside them it would be 240."""
    group = RankGroup(2)
    try:
        group(fit, "stoke_fsdp", kind, f"{large[0]}/{kind}-{by_itself}-imports", 1)
        rises = group(rise_while_loading, f"{large[0]}/{kind}", by_itself)
    finally:
        group.close()
    print(f"\n{kind}, {by_itself=}: resident memory rises by {[round(rise / MIB) for rise in rises]} MiB")
    assert all(80 * MIB < rise < 220 * MIB for rise in rises)


def save_as_the_server_dies(kind, paths, server):
    """It is killed when the second part of an upload is about to be sent."""

    def kill(request):
        if rank() == 0 and "partNumber=2" in request.url:
            os.kill(server, signal.SIGKILL)

    first = save_large(kind, paths[0])
    trainer = fit_large("stoke_fsdp", kind, 2)
    with traffic(kill), pytest.raises(OSError, match="was not saved"):
        trainer.save_checkpoint(paths[1])
    return first


@pytest.mark.parametrize(("kind", "target"), [("file", 1), ("folder", 1), ("asynchronous", 2)])
def test_when_the_server_dies_every_rank_raises_and_the_last_checkpoint_is_whole(server, two, url, kind, target):
    paths = [f"{url}/checkpoint_{step}.ckpt" for step in (1, target)]
    saved, _ = two(save_as_the_server_dies, kind, paths, server.daemon.process.pid)
    server.daemon.process.wait(10)
    for read in (Checkpoint(url).latest_checkpoint, lambda: check_checkpoint(paths[0])):
        with pytest.raises(OSError) as error:
            read()
        assert not isinstance(error.value, FileNotFoundError)
    server.start()
    assert Checkpoint(url).latest_checkpoint() == paths[0]
    assert two(load_large, "stoke_fsdp", url, True)[0][0] == saved
