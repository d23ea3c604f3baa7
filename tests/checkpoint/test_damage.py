"""A checkpoint with a changed bit is refused by name, and ranks resume from one and the same."""

import os
import random
import shutil
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import lightning as L
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from torch import nn

import _stoke_command
from stoke_lightning import StokeCheckpointIO, export_safetensors, folder_to_file
from stoke_lightning.callbacks import Checkpoint
from stoke_lightning.checkpoint.storage import cache, reading, records
from stoke_lightning.checkpoint.storage.atomic import locate
from stoke_lightning.checkpoint.storage.reading import check_checkpoint, open_checkpoint, reusing_checks
from stoke_lightning.checkpoint.tree import tensors_in
from tests.support.oracle import snapshot
from tests.support.ranks import rank
from tests.support.runs.checkpoints import FIXTURES, resume
from tests.support.training import assert_identical, make_trainer, my_batches


class Wide(L.LightningModule):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.Sequential(nn.Linear(7, 601), nn.Linear(601, 401), nn.Linear(401, 503))

    def training_step(self, batch):
        return self.blocks(batch[1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), eps=1e-3)


def fit_wide(strategy, format, epochs, source=None, target=None, seed=0, callbacks=()):
    module, arguments = Wide(seed), {"callbacks": list(callbacks), "enable_checkpointing": bool(callbacks)}
    trainer = make_trainer(strategy, max_epochs=epochs, plugins=[StokeCheckpointIO(format)], **arguments)
    trainer.fit(module, my_batches(2), ckpt_path=source)
    if target is not None:
        trainer.save_checkpoint(target)
    return snapshot(module)


def flip(path, values, bits=b"\x01"):
    """Change the stored copy of these values, in whichever file has them."""
    wanted = values.contiguous().numpy().tobytes()
    (file,) = [its for its in [path, *path.rglob("*")] if its.is_file() and wanted in its.read_bytes()]
    content = bytearray(file.read_bytes())
    start = content.index(wanted)
    content[start : start + len(bits)] = bytes(a ^ b for a, b in zip(content[start:], bits, strict=False))
    file.write_bytes(content)


def in_memory(path):
    """On a remote store of this process."""
    MemoryFileSystem.store.clear()
    MemoryFileSystem.pseudo_dirs[:] = [""]
    MemoryFileSystem().put(str(path), f"/store/{path.name}", recursive=True)
    return f"memory://store/{path.name}"


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    for format in ("file", "folder"):
        ranks(2)(fit_wide, "stoke_fsdp", format, 1, target=folder / f"{format}.ckpt")
    return folder


def copy_of(source, folder):
    (shutil.copytree if source.is_dir() else shutil.copy)(source, target := folder / "copy.ckpt")
    return target


def refusal(strategy, path, remote):
    with pytest.raises(ValueError, match=r"copy\.ckpt is not a whole checkpoint") as caught:
        fit_wide(strategy, "file", 2, in_memory(path) if remote else path)
    return str(caught.value)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("format", ["file", "folder"])
@pytest.mark.parametrize(
    ("strategy", "size", "name"),
    [
        ("stoke_single", 1, "state_dict.blocks.1.weight"),
        ("stoke_fsdp", 3, "optimizer_states.0.state.2.exp_avg"),
        ("stoke_oss_sddp", 2, "optimizer_states.0.state.2.exp_avg"),
    ],
)
def test_one_changed_bit_is_an_error_on_every_rank(ranks, saved, strategy, size, name, format, remote, tmp_path):
    path = copy_of(saved / f"{format}.ckpt", tmp_path)
    content = torch.load(saved / "file.ckpt", weights_only=True)
    tensor = (
        content["state_dict"]["blocks.1.weight"]
        if "weight" in name
        else content["optimizer_states"][0]["state"][2]["exp_avg"]
    )
    flip(path, tensor.flatten()[-40:-20])
    for message in ranks(size)(refusal, strategy, path, remote):
        assert f"{name} " in message and "checksum" in message


@pytest.mark.parametrize("format", ["file", "folder"])
def test_the_tools_refuse_it_too(saved, format, tmp_path, capsys):
    path = copy_of(saved / f"{format}.ckpt", tmp_path)
    assert _stoke_command.main(["inspect", str(path)]) == 0
    flip(path, torch.load(saved / "file.ckpt", weights_only=True)["state_dict"]["blocks.2.weight"][3], b"\xff" * 4096)
    assert _stoke_command.main(["inspect", str(path)]) != 0
    assert "state_dict.blocks.2.weight" in capsys.readouterr().err
    for convert in (export_safetensors, folder_to_file):
        with pytest.raises(ValueError, match=r"blocks\.2\.weight.* is damaged"):
            convert(path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def values_of(path):
    content = open_checkpoint(path).content
    return repr(content.keys()), content["global_step"], [tensor.clone() for tensor in tensors_in(content)]


@pytest.mark.parametrize("name", ["version1.ckpt", "version2.ckpt", "version2-folder.ckpt", "new folder"])
def test_damage_anywhere_is_refused_or_changes_nothing(name, tmp_path):
    """Padding and the zip format's spare fields are never loaded."""
    if name == "new folder":
        content = open_checkpoint(FIXTURES / "version2.ckpt").content
        StokeCheckpointIO("folder").save_checkpoint(content, path := tmp_path / "copy.ckpt")
    else:
        path = copy_of(FIXTURES / name, tmp_path)
    expected, draw, refused = values_of(path), random.Random(0), 0
    for file in sorted(its for its in [path, *path.rglob("*")] if its.is_file()):
        whole = file.read_bytes()
        for place in draw.sample(range(len(whole)), 25):
            file.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << draw.randrange(8)]) + whole[place + 1 :])
            try:
                found = values_of(path)
            except ValueError as error:
                refused += 1
                assert "copy.ckpt is not a whole checkpoint" in str(error)
            else:
                assert found[:2] == expected[:2]
                assert_identical(expected[2], found[2])
        file.write_bytes(whole)
    assert refused > 12


def test_a_file_that_was_saved_without_checksums_still_loads(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.load(FIXTURES / "version2.ckpt", weights_only=True), tmp_path / "a.ckpt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert {entry.CRC for entry in zipfile.ZipFile(tmp_path / "a.ckpt").infolist() if "/data/" in entry.filename} == {0}
    assert_identical(
        resume("stoke_single", None, tmp_path / "a.ckpt"), resume("stoke_single", None, FIXTURES / "version2.ckpt")
    )


def fit_with_checkpoints(strategy, format, folder, epochs):
    return fit_wide(strategy, format, epochs, callbacks=[Checkpoint(folder)])


@pytest.mark.parametrize("format", ["file", "folder"])
def test_auto_resume_takes_the_last_whole_checkpoint(run, format, tmp_path):
    whole = run(fit_with_checkpoints, "stoke_fsdp", format, tmp_path, 2)[0]
    _, last = map(type(tmp_path), Checkpoint(tmp_path).all_checkpoints())
    flip(
        last, open_checkpoint(last).content["optimizer_states"][0]["state"][2]["exp_avg_sq"].flatten()[-40:-20].clone()
    )
    with pytest.warns(
        UserWarning, match=rf"{last.name} is not a whole checkpoint: .*exp_avg_sq.*An earlier one is taken"
    ):
        assert_identical(whole, *run(fit_with_checkpoints, "stoke_fsdp", format, tmp_path, 2))


def resume_from_own(strategy, paths):
    with pytest.raises(RuntimeError, match="would start from different checkpoints") as caught:
        fit_wide(strategy, "file", 2, paths[rank()])
    return str(caught.value)


def resume_from_copies(strategy, paths):
    return fit_wide(strategy, "file", 2, paths[rank()])


@pytest.mark.parametrize("format", ["file", "folder"])
def test_ranks_that_find_different_checkpoints_do_not_train(run, saved, format, tmp_path):
    path = saved / f"{format}.ckpt"
    fit_wide("stoke_single", format, 1, target=tmp_path / "other.ckpt", seed=1)
    for message in run(resume_from_own, "stoke_ddp", [path, tmp_path / "other.ckpt"]):
        assert str(path) in message and "other.ckpt" in message
    assert "has none" in run(resume_from_own, "stoke_ddp", [path, None])[0]
    assert_identical(*run(resume_from_copies, "stoke_ddp", [path, copy_of(path, tmp_path)]))


@contextmanager
def fetches():
    counts, fetch = [], MemoryFileSystem.cat_file

    def counting(*args, **kwargs):
        counts.append(len(content := fetch(*args, **kwargs)))
        return content

    with patch.multiple(MemoryFileSystem, cat_file=counting, _open=None):
        yield counts


def bytes_fetched(strategy, path):
    url = in_memory(path)
    with fetches() as counts:
        return fit_wide(strategy, "file", 2, url), sum(counts)


@pytest.mark.parametrize("format", ["file", "folder"])
@pytest.mark.parametrize(("strategy", "size"), [("stoke_ddp", 2), ("stoke_fsdp", 2), ("stoke_fsdp", 3)])
def test_a_rank_fetches_little_more_than_it_needs(ranks, saved, strategy, size, format):
    path = saved / f"{format}.ckpt"
    weights = sum(tensor.nbytes for tensor in Wide(0).state_dict().values())
    needed = weights * (1 + 2 / (size if strategy == "stoke_fsdp" else 1))
    local = ranks(size)(fit_wide, strategy, "file", 2, path)[0]
    for state, count in ranks(size)(bytes_fetched, strategy, path):
        assert_identical(local, state)
        assert needed * 0.99 < count < needed * 1.2


class OnlyResumes(Checkpoint):
    def _save(self, trainer):
        pass


def as_latest(source, folder):
    folder.mkdir(exist_ok=True)
    return copy_of(source, folder).rename(folder / "checkpoint_2.ckpt")


def cache_files():
    """Those that this process holds open."""
    found = []
    for link in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            found.append(os.readlink(link))
    return [name for name in found if "stoke-cache-" in name]


class HoldsNoCache(L.Callback):
    def on_train_batch_start(self, *_):
        assert not cache_files()


def bytes_fetched_by_auto_resume(path, setting):
    in_memory(path)
    free = iter([2**40] if setting == "full disk" else [])
    settings = {
        "one machine": patch.object(cache, "machine", lambda: 0),
        "two machines": patch.object(cache, "machine", rank),
        "full disk": patch.object(shutil, "disk_usage", lambda _: SimpleNamespace(free=next(free, 2**39))),
    }
    with settings[setting], fetches() as counts:
        state = fit_wide("stoke_ddp", "file", 2, callbacks=[OnlyResumes("memory://store"), HoldsNoCache()])
    return state, sum(counts)


@pytest.mark.parametrize("format", ["file", "folder"])
@pytest.mark.parametrize(("setting", "copies"), [("one machine", 1), ("two machines", 2), ("full disk", 3)])
def test_auto_resume_fetches_again_only_what_its_machine_has_not_kept(run, saved, format, setting, copies, tmp_path):
    path = as_latest(saved / f"{format}.ckpt", tmp_path)
    size = 3 * sum(tensor.nbytes for tensor in Wide(0).state_dict().values())
    states, counts = zip(*run(bytes_fetched_by_auto_resume, path, setting), strict=True)
    assert_identical(run(fit_wide, "stoke_ddp", "file", 2, path)[0], *states)
    assert 0.99 < sum(counts) / (copies * size) < 1.1


def test_a_forked_worker_does_not_hold_the_cache(saved):
    url = in_memory(saved / "file.ckpt")
    with reusing_checks():
        check_checkpoint(url)
        if not (child := os.fork()):
            os._exit(len(cache_files()))
        assert (len(cache_files()), os.waitpid(child, 0)[1]) == (1, 0)


def bytes_checked(folder, by_itself, one_machine):
    counts, crc32 = [], records.crc32
    source, callbacks = (None, [OnlyResumes(folder)]) if by_itself else (folder / "checkpoint_2.ckpt", [])
    with (
        patch.object(records, "crc32", lambda block, crc: counts.append(len(block)) or crc32(block, crc)),
        patch("stoke_lightning.distributed.machines.machine", lambda: 0 if one_machine else rank()),
    ):
        fit_wide("stoke_fsdp", "file", 2, source, callbacks=callbacks)
    return sum(counts)


@pytest.mark.parametrize("by_itself", [False, True], ids=["ckpt_path", "auto-resume"])
@pytest.mark.parametrize("machines", [1, 2])
def test_each_machine_checks_a_local_file_once(run, saved, by_itself, machines, tmp_path):
    size = as_latest(saved / "file.ckpt", tmp_path).stat().st_size
    assert 0.99 < sum(run(bytes_checked, tmp_path, by_itself, machines == 1)) / (machines * size) < 1.01


def source_of_auto_resume(folders):
    """The ranks find their own copies at one path."""
    saver = OnlyResumes(folders[0])
    with patch.object(reading, "locate", lambda path: locate(folders[rank()] / Path(path).name)):
        trainer = make_trainer("stoke_ddp", max_epochs=1, callbacks=[saver], enable_checkpointing=True)
        trainer.fit(Wide(0), my_batches(2))
    return Path(trainer.ckpt_path).name


@pytest.mark.parametrize("layer", [1, 2])
def test_all_ranks_go_back_if_one_machines_copy_is_damaged(run, saved, layer, tmp_path):
    """Of ranks that share a check, each would read one of the two layers."""
    folders = [tmp_path / "a", tmp_path / "b"]
    for folder in folders:
        shutil.copy(last := as_latest(saved / "file.ckpt", folder), folder / "checkpoint_1.ckpt")
    flip(last, torch.load(last, weights_only=True)["state_dict"][f"blocks.{layer}.weight"][3])
    with pytest.warns(UserWarning, match=rf"blocks\.{layer}\.weight is damaged.*An earlier one is taken"):
        assert run(source_of_auto_resume, folders) == ["checkpoint_1.ckpt"] * 2


def test_a_file_that_is_replaced_after_its_check_is_checked_again(saved, tmp_path):
    path, other = copy_of(saved / "file.ckpt", tmp_path), as_latest(saved / "file.ckpt", tmp_path / "other")
    flip(other, torch.load(other, weights_only=True)["state_dict"]["blocks.1.weight"][3])
    with reusing_checks():
        check_checkpoint(path)
        other.replace(path)
        with pytest.raises(ValueError, match=r"blocks\.1\.weight is damaged"):
            open_checkpoint(path)
